"""Reads the label of an unpaired preference record: whether its reply is desirable."""

import re
from contextlib import suppress

from rlhf.data.readers.cells import Fields, LeftOut, is_empty
from rlhf.data.readers.rows import Row
from rlhf.errors import excerpt

LABEL_NAMES = ("label", "kto_tag")

_UP = re.compile(r"1|true|yes|y|(thumbs?)?up|upvote|good|positive|liked?|desirable|chosen|accepted|👍")
_DOWN = re.compile(r"0|-1|false|no|n|(thumbs?)?down|downvote|bad|negative|disliked?|undesirable|rejected|👎")
_IGNORED = re.compile("[\\s_:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # also an emoji's style and skin tone


class Thumbs:
    """Reads the labels of one data set."""

    def __init__(self) -> None:
        self._has_read, self._negative_numbers = False, set[str]()

    def is_desirable(self, fields: Fields, row: Row) -> bool:
        if not (name := next((name for name in LABEL_NAMES if name in fields), None)):
            if self._has_read:
                raise LeftOut("no label")
            raise row.error(
                f"KTO needs a `label` that says whether the reply is good, and there are only {list(fields)}. Name "
                "yours, as in `columns: {label: YOUR_NAME}`."
            )
        self._has_read = True
        word = _IGNORED.sub("", str(fields[name]).lower())
        with suppress(ValueError):
            word = f"{float(word) + 0:.12g}"
        if is_empty(fields[name]) or word in ("nan", "n/a"):
            raise LeftOut("no label")
        if not (_UP.fullmatch(word) or _DOWN.fullmatch(word)):
            raise row.error(
                f"`{name}` is {excerpt(repr(fields[name]), 40)}, which is neither a thumbs up nor a thumbs down. Write "
                "true or false, and leave it empty to skip the record."
            )
        self._negative_numbers |= {word} & {"0", "-1"}
        if len(self._negative_numbers) > 1:
            raise row.error(f"`{name}` has both 0 and -1, so 0 may mean no rating. Write true or false, or nothing.")
        return bool(_UP.fullmatch(word))
