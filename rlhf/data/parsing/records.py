"""Recognises a data set's layout, and yields the records that suit a purpose. What is left out is counted."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rlhf.config.schema import Dataset
from rlhf.data.parsing import layouts, oasst
from rlhf.data.parsing.images import ImageColumns, is_media
from rlhf.data.parsing.labels import is_undesirable, without_class_labels
from rlhf.data.parsing.messages import as_tools
from rlhf.data.parsing.prompt_parts import join_prompt_parts, with_lettered_answers
from rlhf.data.parsing.thumbs import Thumbs
from rlhf.data.readers.cells import Fields, LeftOut, as_switch, is_empty, lower_keys, parsed
from rlhf.data.readers.rows import ROWS_TO_SNIFF, Row, Rows, check_message_count, numbered, within_limits
from rlhf.data.readers.sources import find_rows
from rlhf.errors import excerpt, suggest
from rlhf.types import Json, Message, Purpose, Record

log = logging.getLogger(__name__)

_TEMPLATE_COLUMNS = ("enable_thinking", "reasoning_effort")
_CELL_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!")
_WARN_FRACTION = 0.2
# The version of the rules for reading and splitting data. A resumed run keeps the version in its checkpoint, or it
# would train on different records, some of them held out. Version 1 is that of release 0.1.
RULES = 2


@dataclass
class Tally:
    """Counts what happened to the records of one data set."""

    path: str
    layout: str = "empty"
    records: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    columns: set[str] = field(default_factory=set)
    notes: Counter[str] = field(default_factory=Counter)  # each key completes a sentence that starts "3 records"
    encoded: int = 0  # the records that became examples
    too_long: int = 0  # the records that did not fit
    incomplete: int = 0  # the records that the chat format cannot represent
    prompt_parts: set[str] = field(default_factory=set)  # the columns that were added to the prompts

    def leave_out(self, reason: str, count: int = 1) -> None:
        """Moves records that were already counted to `dropped`."""
        self.records -= count
        self.dropped[reason] += count

    def add(self, later: "Tally") -> None:
        self.records, self.encoded, self.too_long = self.records + later.records, later.encoded, later.too_long
        self.incomplete = later.incomplete
        for counts, more in ((self.dropped, later.dropped), (self.cut, later.cut), (self.notes, later.notes)):
            counts.update(more)

    def is_many(self, count: int) -> bool:
        """Whether `count` is a large fraction of the records that we tried to encode."""
        return count > _WARN_FRACTION * (self.encoded + self.too_long + self.incomplete)

    def warn(self) -> None:
        for note, count in self.notes.items():
            log.warning("%s: %s records %s.", self.path, f"{count:,}", note)

    def report(self) -> None:
        many = self.cut.total() + self.dropped.total() > _WARN_FRACTION * (self.records + self.dropped.total())
        log.log(logging.WARNING if many else logging.INFO, "%s.", self)
        self.warn()

    def __str__(self) -> str:
        notes = [f"{count:,} left out ({reason})" for reason, count in self.dropped.items()]
        notes += [f"{count:,} cut ({reason})" for reason, count in self.cut.items()]
        notes += [f"`{name}` is part of the prompt" for name in sorted(self.prompt_parts)]
        return "; ".join([f"{self.path}: {self.records:,} records, layout {self.layout}", *notes])


def read_records(
    spec: Dataset, purpose: Purpose, tally: Tally, given: Iterable[Json] | None = None
) -> Iterator[Record]:
    return as_records(rows_of(spec, given).rows, spec, purpose, tally)


def rows_of(spec: Dataset, given: Iterable[Json] | None, rules: int = RULES) -> Rows:
    """`given` holds the rows if they come from memory instead of `spec.path`."""
    if given is not None:
        return Rows(map(within_limits, numbered(given, spec.path)), [None])
    names = layouts.KNOWN_NAMES | {name.strip().lower() for name in spec.columns.values() if name}
    return find_rows(spec, names, only_named=rules == 1)


def has_only_prompts(spec: Dataset, given: Iterable[Json] | None = None) -> bool:
    """Whether the first records have no reply, and are not documents either."""
    tally, rows = Tally(spec.path), itertools.islice(rows_of(spec, given).rows, ROWS_TO_SNIFF)
    named = ((layouts.with_named_sides(_fields(row, spec), "rl"), replace(row, checks_weights=False)) for row in rows)
    for record in _parse(named, spec, "rl", tally, RULES):
        if any(record.replies) or any(each["role"] == "assistant" for each in record.messages[-1:]):
            return False
    return tally.layout not in ("text", "empty") and not tally.layout.startswith("oasst")


def as_records(
    rows: Iterable[Row], spec: Dataset, purpose: Purpose, tally: Tally, rules: int = RULES
) -> Iterator[Record]:
    if purpose == "rl" or rules == 1:
        rows = (replace(row, checks_weights=False) for row in rows)
    named = ((layouts.with_named_sides(_fields(row, spec), purpose), row) for row in rows)
    for record in _parse(named, spec, purpose, tally, rules):
        try:
            fitted = _with_system(_for_purpose(record, purpose, tally), spec.system, purpose, tally)
        except LeftOut as reason:
            tally.dropped[str(reason)] += 1
            continue
        tally.records += 1
        tally.columns.update(fitted.columns)
        yield fitted


def _fields(row: Row, spec: Dataset) -> Fields:
    if isinstance(row.value, Record):
        return {"prompt": None}
    if isinstance(row.value, str):
        return {"prompt": row.value}
    if isinstance(row.value, list):
        return {"messages": row.value}
    fields = lower_keys(row.value, row)
    renamed = {ours.lower(): theirs.strip().lower() for ours, theirs in spec.columns.items() if theirs}
    picked = {ours: _column(fields, theirs, row) for ours, theirs in renamed.items()}
    # The user's choice of a prompt column overrides any other column that looks like one.
    hidden = {*renamed.values(), *(layouts.CONTEXT_NAMES if renamed.keys() & {*layouts.CONTEXT_NAMES, "text"} else ())}
    hidden |= {ours.lower() for ours, theirs in spec.columns.items() if not theirs}
    kept = {name: value for name, value in fields.items() if name not in hidden}
    return kept | picked


def _column(fields: Fields, name: str, row: Row) -> Json:
    """Returns a column's value. A dotted name indexes into objects and lists."""
    if name in fields:
        return fields[name]
    value: Json = fields
    for depth, part in enumerate(parts := name.split(".")):
        value = parsed(value)
        inside = {str(n): item for n, item in enumerate(value)} if isinstance(value, list) else value
        inside = lower_keys(inside, row) if isinstance(inside, dict) else {}
        if part not in inside:
            known = [".".join([*parts[:depth], key]) for key in inside] or [".".join(parts[:depth])]
            raise row.error(f"`columns` names `{name}`, which this record lacks. {suggest(name, known)}")
        value = inside[part]
    return value


def _parse(
    rows: Iterator[tuple[Fields, Row]], spec: Dataset, purpose: Purpose, tally: Tally, rules: int
) -> Iterator[Record]:
    if not (first := next(rows, None)):
        return
    rows = itertools.chain([first], rows)
    if name := oasst.detect(first[0]):
        tally.layout = name
        yield from oasst.records(name, rows, spec, "rm" if purpose == "kto" else purpose, tally.dropped)
        return
    if not (layout := layouts.detect(first[0])):
        raise first[1].error(
            f"no known layout has the fields {list(first[0])}. Map them with `columns: {{prompt: YOUR_NAME}}`; "
            "docs/data.md lists the layouts."
        )
    tally.layout = layout.name
    others = [name for name, value in first[0].items() if name not in layout.needs and isinstance(value, str)]
    if purpose == "kto" and layout.name in ("prompts", "text"):
        raise first[1].error(
            f"KTO needs a prompt and a reply, and there are only {list(first[0])}. Name them, as in `columns: "
            "{prompt: YOUR_NAME, completion: YOUR_NAME}`."
        )
    if purpose == "sft" and layout.name == "prompts" and others:
        raise first[1].error(
            f"none of {others} is known as a reply. Name it, as in `columns: {{completion: {others[0]}}}`, or train on "
            f"the prompts as plain text with `columns: {{text: {layout.needs[0]}}}`."
        )
    mapped, reads_labels = {name.lower() for name in spec.columns}, purpose == "sft"
    if reads_labels and rules > 1 and "label" in first[0] and "label" not in mapped:
        rows = without_class_labels(rows)
    if rules > 1 and "answer" in first[0]:
        rows = with_lettered_answers(rows)
    consumed = set(layout.needs) & {*layouts.CONTEXT_NAMES, "text"} if purpose == "rl" else layout.needs
    thumbs = Thumbs() if purpose == "kto" and layout.name not in ("hh", "preferences", "ranked") else None
    images = ImageColumns(first[0], spec.columns, tally.notes)
    for fields, row in rows:
        if missing := [name for name in layout.needs if name not in fields]:
            raise row.error(f"`{missing[0]}` is missing, which the {layout.name} layout of the first record needs.")
        try:
            record = row.value if isinstance(row.value, Record) else layout.parse(fields, row)
            check_message_count(len(record.messages), row)
            if reads_labels and (record.replies or not record.plain) and is_undesirable(fields):
                raise LeftOut("`label` is false")
            if thumbs:
                record.labels = [thumbs.is_desirable(fields, row)]
            if rules == 1 and any(isinstance(reply, list) for reply in record.replies):
                raise LeftOut("the two sides differ before their last reply")
            if rules > 1 and isinstance(row.value, dict):
                _check_usable(fields, layout.needs, purpose)
                if others and layout.name == "preferences" and not record.messages and "prompt" not in mapped:
                    likeliest = max(others, key=lambda other: len(first[0][other]))
                    raise row.error(
                        f"the pair has no prompt under a known name. If `{likeliest}` is its prompt, set `columns: "
                        f"{{prompt: {likeliest}}}`. If the replies stand alone, set `columns: {{prompt: null}}`."
                    )
                if record.messages and (layout.name != "text" or purpose == "rl"):
                    tally.prompt_parts |= join_prompt_parts(record, fields, row)
            if rules == 1 and any("images" in message for message in record.messages):
                raise LeftOut("content other than text")
        except LeftOut as reason:
            tally.dropped[str(reason)] += 1
            continue
        record.where = row.where
        pictured = images.place(record, fields, row) if rules > 1 and not isinstance(row.value, Record) else set()
        if isinstance(row.value, dict):
            _read_template_inputs(record, fields, row, tally, rules)
            named = {str(name).strip(): value for name, value in row.value.items()}
            named |= {ours: fields[ours.lower()] for ours, theirs in spec.columns.items() if theirs}
            record.columns = {name: value for name, value in named.items() if name.lower() not in consumed}
            taken = (name for name in named if name not in record.columns)
            record.prompt_column = next((name for name in taken if name.lower() in layouts.PROMPT_NAMES), "")
            for name in [name for name in record.columns if name.lower() in pictured] if pictured else ():
                del record.columns[name]
        yield record


def _check_usable(fields: Fields, needed: Sequence[str], purpose: Purpose) -> None:
    if any(isinstance(cell := fields.get(name), str) and cell in _CELL_ERRORS for name in (*needed, "answer")):
        raise LeftOut("a spreadsheet's error, such as #N/A")
    if any(is_media(fields[name], name) for name in fields.keys() & {"audio", "video", "audios", "videos"}):
        raise LeftOut("audio or video")
    # `rlhf generate` marks truncated responses. Training on one would teach the model to stop there.
    if purpose == "sft" and str(fields.get("finished")).lower() == "false" and "completion" in fields:
        raise LeftOut("`finished` is false")


def _read_template_inputs(record: Record, fields: Fields, row: Row, tally: Tally, rules: int) -> None:
    tools = as_tools(fields.get("tools") or fields.get("functions"), row)
    if tools is None:
        tally.notes["have `tools` that are not function schemas, so the model does not see them"] += 1
    options = parsed(fields.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise row.error(f"`chat_template_kwargs` should be an object, not {excerpt(repr(options), 60)}.")
    beside = {name: fields[name] for name in _TEMPLATE_COLUMNS if not is_empty(fields.get(name))}
    if "enable_thinking" in beside and rules > 1:
        beside["enable_thinking"] = as_switch(beside["enable_thinking"], "enable_thinking", row)
    record.tools = tools or []
    record.options = beside | {name: value for name, value in options.items() if value is not None}


def _with_system(record: Record, system: str | None, purpose: Purpose, tally: Tally) -> Record:
    if system and purpose == "sft" and record.plain:
        tally.notes["are plain text, to which `system` does not apply"] += 1
    elif system and not any(message["role"] == "system" for message in record.messages):
        record.messages.insert(0, Message(role="system", content=system))
        record.plain, record.context = False, record.context + 1
    return record


def _for_purpose(record: Record, purpose: Purpose, tally: Tally) -> Record:
    # A classifier may learn from replies alone, such as a good and a bad review.
    if not (record.opening.strip() or record.images) and not (
        purpose in ("rm", "kto") and record.replies and not record.messages
    ):
        raise LeftOut("empty prompt")
    if record.labels:
        record = _with_last_reply_apart(record)
    elif purpose in ("rm", "kto"):
        if len(record.replies) < 2:
            raise LeftOut("fewer than two ranked replies")
        if all(reply == record.replies[0] for reply in record.replies):
            raise LeftOut("identical replies")
        if purpose == "kto":
            record.replies, record.labels = [record.replies[0], record.replies[-1]], [True, False]
    elif purpose == "rl":
        messages, record.replies = record.messages, []
        del messages[record.context or len(messages) :]
        while messages[-1]["role"] not in ("user", "tool" if record.context else "user"):
            messages.pop()
    elif record.replies or not record.plain or record.images or tally.layout == "prompt_completion":
        record = _for_sft(record, tally)
    return record


def _with_last_reply_apart(record: Record) -> Record:
    """A label is about what follows the last user message."""
    if not record.replies:
        start = max(layouts.after_last_question(record.messages), record.context)
        record.messages, turns = record.messages[:start], record.messages[start:]
        record.replies = [turns] if turns and turns[-1]["role"] == "assistant" else []
    if not record.replies:
        raise LeftOut("no reply")
    if len(record.replies) > 1:
        raise LeftOut("one label for several replies")
    return record


def _for_sft(record: Record, tally: Tally) -> Record:
    if record.replies:
        record = record.answered(record.replies[0])
    elif tally.layout == "prompts":  # then the prompt is all there is to learn from
        record = record.answered("") if record.prefill else record
        record.prefill, record.context = "", 0
    messages, record.plain = record.messages, False
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        is_nested = any(
            isinstance(v, list | dict) for k, v in record.columns.items() if k.lower() in layouts.COMPLETION_NAMES
        )
        raise LeftOut(
            "a reply that is a list or an object; a dotted name in `columns` picks its text"
            if is_nested
            else "no reply"
        )
    last = messages[answers[-1]]
    if not (last["content"].removeprefix(record.prefill).strip() or last.keys() & {"tool_calls", "reasoning_content"}):
        raise LeftOut("empty reply")
    if answers[-1] < len(messages) - 1:
        tally.cut["unanswered last message"] += 1
        del messages[answers[-1] + 1 :]
    return record
