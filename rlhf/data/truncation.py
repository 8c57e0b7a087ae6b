"""Shortens a conversation by the text of its messages, so that the system message and each turn's frame stay."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlhf.data.cells import LeftOut
from rlhf.types import Tokens

Side = Literal["left", "right"]
Mask = NDArray[np.bool_]


class Content(NamedTuple):
    """Where the text of a message lies, in characters or in tokens."""

    role: str
    start: int
    end: int


def truncate(tokens: Tokens, contents: Sequence[Content], limit: int, side: Side, spare: int = 0) -> Tokens:
    """The prompt is cut as if the last reply were `spare` tokens longer, so that ranked replies keep one prompt."""
    kept, trained = np.ones(len(tokens), bool), np.zeros(len(tokens), bool)
    trained[tokens.targets] = True
    ordered = sorted(contents, key=lambda content: content.start)
    if ordered and side == "left":
        _cut_start(kept, trained, ordered, limit, spare)
    elif ordered:
        _cut_end(kept, trained, ordered, limit)
    if kept.sum() > limit or not any(kept[content.start : content.end].any() for content in contents):
        raise LeftOut(f"its system message and turn markers leave no room in {limit} tokens")
    targets = np.flatnonzero(trained[kept]).astype(np.int32)
    return Tokens(tokens.ids[kept], targets[targets > 0])


def _cut_start(kept: Mask, trained: Mask, contents: list[Content], limit: int, spare: int) -> None:
    """Whole exchanges go first. All user turns open alike, so the first one's opening serves the one that stays."""
    questions = [content for content in contents if content.role == "user"] or contents[:1]
    excess, first = len(kept) + spare - limit, questions[0].start
    resume = next((question for question in questions if question.start - first >= excess), questions[-1]).start
    kept[first:resume] = False
    for content in (content for content in contents if content.start >= resume):
        if (excess := int(kept.sum()) + spare * (content is not contents[-1]) - limit) > 0:
            stop = min(content.start + excess, content.end)
            kept[content.start : stop] = False
            trained[stop : stop + 1] = False  # a reply does not start or end like this


def _cut_end(kept: Mask, trained: Mask, contents: list[Content], limit: int) -> None:
    """The frame that closes the last message closes the last one of its role that still starts in time."""
    last = contents[-1]
    room = limit - (len(kept) - last.end)
    if fitting := [content for content in contents if content.role == last.role and content.start < room]:
        kept[min(fitting[-1].end, room) : last.end] = False
        trained[last.end :] &= fitting[-1].end <= room  # stopping in mid-reply must not be taught
    else:
        raise LeftOut(f"its last turn does not start within {limit} tokens")
