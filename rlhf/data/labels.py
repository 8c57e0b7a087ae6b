"""What a column `label` means beside a reply: that the reply is good or bad, or the class that the reply names."""

import re
from collections.abc import Sequence

from rlhf.data import layouts
from rlhf.data.cells import Fields, is_empty
from rlhf.data.rows import Row

_VERDICT = re.compile(r"\W*(?:(yes|true|1|positive)|no|false|0|negative)\b", re.IGNORECASE)


def is_undesirable(fields: Fields) -> bool:
    """In unpaired preference data. Beside a reply of another name than `completion`, a 0 is a class."""
    label = _label(fields)
    return label == "false" or (label in ("0", "0.0") and "completion" in fields)


def labels_are_classes(rows: Sequence[tuple[Fields, Row]]) -> bool:
    """Goes by the first rows of a data set, and refuses it if they leave a doubt."""
    labelled = [(fields, row) for fields, row in rows if not is_empty(fields.get("label"))]
    if not (negative := [(fields, row) for fields, row in labelled if is_undesirable(fields)]):
        return False
    bad = [layouts.last_reply(fields, row) for fields, row in negative]
    good = [layouts.last_reply(fields, row) for fields, row in labelled if not is_undesirable(fields)]
    says_no = all((found := _VERDICT.match(reply)) and not found[1] for reply in bad)
    says_yes = all((found := _VERDICT.match(reply)) and found[1] for reply in good)
    one_name = len(bad) > 1 and len(set(bad)) == 1 and len(set(good)) < len(good) / 2 and bad[0] not in good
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
