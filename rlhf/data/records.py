"""Recognises a data set's layout, and yields the records that suit a purpose. What is left out is counted."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rlhf.config.schema import Dataset
from rlhf.data import layouts, oasst
from rlhf.data.cells import LeftOut, lower_keys
from rlhf.data.rows import Row
from rlhf.data.sources import numbered, read_rows
from rlhf.errors import suggest
from rlhf.types import Purpose, Record


@dataclass
class Tally:
    """What became of one data set."""

    path: str
    layout: str = "empty"
    records: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    columns: set[str] = field(default_factory=set)

    def leave_out(self, reason: str, count: int = 1) -> None:
        """For records that were already counted in."""
        self.records -= count
        self.dropped[reason] += count

    def __str__(self) -> str:
        notes = [f"{count:,} left out ({reason})" for reason, count in self.dropped.items()]
        notes += [f"{count:,} cut ({reason})" for reason, count in self.cut.items()]
        return "; ".join([f"{self.path}: {self.records:,} records, layout {self.layout}", *notes])


def read_records(spec: Dataset, purpose: Purpose, tally: Tally, given: Iterable[Any] | None = None) -> Iterator[Record]:
    """`given` holds the rows if they come from memory instead of `spec.path`."""
    known_names = layouts.KNOWN_NAMES | {name.strip().lower() for name in spec.columns.values()}
    rows = read_rows(spec, known_names) if given is None else numbered(given, spec.path)
    for record in _parse(((_fields(row, spec), row) for row in rows), spec, purpose, tally):
        try:
            fitted = _fit(record, purpose, tally)
        except LeftOut as reason:
            tally.dropped[str(reason)] += 1
            continue
        tally.records += 1
        tally.columns.update(fitted.columns)
        yield fitted


def _fields(row: Row, spec: Dataset) -> dict[str, Any]:
    if isinstance(row.value, Record):
        return {"prompt": None}
    if isinstance(row.value, str):
        return {"prompt": row.value}
    if isinstance(row.value, list):
        return {"messages": row.value}
    fields = lower_keys(row.value, row)
    renamed = {ours.lower(): theirs.strip().lower() for ours, theirs in spec.columns.items()}
    for theirs in renamed.values():
        if theirs not in fields:
            raise row.error(f"`columns` names `{theirs}`, which this record lacks. {suggest(theirs, fields)}")
    # The user's choice of a prompt outranks any other column that looks like one.
    hidden = {*renamed.values(), *(layouts.CONTEXT_NAMES if renamed.keys() & {*layouts.CONTEXT_NAMES, "text"} else ())}
    kept = {name: value for name, value in fields.items() if name not in hidden}
    return kept | {ours: fields[theirs] for ours, theirs in renamed.items()}


def _parse(
    rows: Iterator[tuple[dict[str, Any], Row]], spec: Dataset, purpose: Purpose, tally: Tally
) -> Iterator[Record]:
    if not (first := next(rows, None)):
        return
    rows = itertools.chain([first], rows)
    if name := oasst.detect(first[0]):
        tally.layout = name
        yield from oasst.records(name, rows, spec, purpose, tally.dropped)
        return
    if not (layout := layouts.detect(first[0])):
        raise first[1].error(
            f"no known layout has the fields {list(first[0])}. Map them with `columns: {{prompt: YOUR_NAME}}`; "
            "docs/data.md lists the layouts."
        )
    tally.layout = layout.name
    others = [name for name, value in first[0].items() if name not in layout.needs and isinstance(value, str)]
    if purpose == "sft" and layout.name == "prompts" and others:
        raise first[1].error(
            f"none of {others} is known as a reply. Name it, as in `columns: {{completion: {others[0]}}}`, or train on "
            f"the prompts as plain text with `columns: {{text: {layout.needs[0]}}}`."
        )
    consumed = set(layout.needs) & {*layouts.CONTEXT_NAMES, "text"} if purpose == "rl" else layout.needs
    for fields, row in rows:
        if missing := [name for name in layout.needs if name not in fields]:
            raise row.error(f"`{missing[0]}` is missing, which the {layout.name} layout of the first record needs.")
        try:
            record = row.value if isinstance(row.value, Record) else layout.parse(fields, row)
        except LeftOut as reason:
            tally.dropped[str(reason)] += 1
            continue
        if isinstance(row.value, dict):
            named = {str(name).strip(): value for name, value in row.value.items()}
            named |= {ours: fields[ours.lower()] for ours in spec.columns}
            record.columns = {name: value for name, value in named.items() if name.lower() not in consumed}
        yield record


def _fit(record: Record, purpose: Purpose, tally: Tally) -> Record:
    messages = record.messages
    # A classifier may learn from replies alone, such as a good and a bad review.
    if not record.opening.strip() and not (purpose == "rm" and record.replies and not messages):
        raise LeftOut("empty prompt")
    if purpose == "rm":
        if len(record.replies) < 2:
            raise LeftOut("fewer than two ranked replies")
        if len(set(record.replies)) < 2:
            raise LeftOut("identical replies")
    elif purpose == "rl":
        while messages[-1]["role"] != "user":
            messages.pop()
        record.replies = []
    elif record.replies or tally.layout not in ("prompts", "text"):
        messages += [{"role": "assistant", "content": reply} for reply in record.replies[:1]]
        record.replies, record.plain = [], False
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers or not messages[answers[-1]]["content"].strip():
            raise LeftOut("empty reply" if answers else "no reply")
        if answers[-1] < len(messages) - 1:
            tally.cut["unanswered last message"] += 1
            del messages[answers[-1] + 1 :]
    return record
