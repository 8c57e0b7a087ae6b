"""Decides what a `label` column means: whether the reply is good or bad, or the class that the reply names."""

import itertools
import re
from collections.abc import Iterator, Sequence

from rlhf.data.parsing import layouts
from rlhf.data.readers.cells import Fields, is_empty
from rlhf.data.readers.rows import ROWS_TO_SNIFF, Row

_VERDICT = re.compile(r"\W*(?:(yes|true|1|positive)|no|false|0|negative)\b", re.IGNORECASE)


def is_undesirable(fields: Fields) -> bool:
    """Whether unpaired preference data marks the reply as bad. A 0 counts only beside a `completion` column."""
    label = _label(fields)
    return label == "false" or (label in ("0", "0.0") and "completion" in fields)


def without_class_labels(rows: Iterator[tuple[Fields, Row]]) -> Iterator[tuple[Fields, Row]]:
    """Hides `label` if it names classes. This is decided at the first negative label, since a file may be sorted."""
    first: list[tuple[Fields, Row]] = []
    for fields, row in rows:
        if is_undesirable(fields):
            ahead = [(fields, row), *itertools.islice(rows, ROWS_TO_SNIFF)]
            hidden: Fields = {"label": None} if _are_classes(first + ahead) else {}
            yield from ((later | hidden, later_row) for later, later_row in itertools.chain(ahead, rows))
            return
        if len(first) < ROWS_TO_SNIFF:
            first.append((fields, row))
        yield fields, row


def _are_classes(rows: Sequence[tuple[Fields, Row]]) -> bool:
    """Whether the labels name classes. Raises if the rows are ambiguous."""
    labelled = [(fields, row) for fields, row in rows if not is_empty(fields.get("label"))]
    negative = [(fields, row) for fields, row in labelled if is_undesirable(fields)]
    bad = [layouts.last_reply(fields, row) for fields, row in negative]
    good = [layouts.last_reply(fields, row) for fields, row in labelled if not is_undesirable(fields)]
    says_no = all((found := _VERDICT.match(reply)) and not found[1] for reply in bad)
    says_yes = all((found := _VERDICT.match(reply)) and found[1] for reply in good)
    few_names = len(set(good)) < len(good) / 2 or len(bad) > ROWS_TO_SNIFF
    one_name = len(bad) > 1 and len(set(bad)) == 1 and few_names and bad[0] not in good
    if (says_no and says_yes) or one_name:
        return True
    if _label(negative[0][0]) == "false":
        return False
    raise negative[0][1].error(
        "`label` is 0, which may be a class or may mark a bad reply. To train on every reply, set "
        "`columns: {label: null}`. To leave out those labelled 0, set `columns: {label: label}`."
    )


def _label(fields: Fields) -> str:
    return str(fields.get("label")).strip().lower()
