"""Truncates the text of a conversation's messages, keeping the system message and each turn's template tokens."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlhf.data.readers.cells import LeftOut
from rlhf.types import Tokens, shifted

Side = Literal["left", "right", "none"]  # the side to truncate; "none" only drops entire exchanges
Mask = NDArray[np.bool_]


class Content(NamedTuple):
    """Where the text of a message lies, in characters or in tokens."""

    role: str
    start: int
    end: int
    message: int = -1  # its index in the conversation


class TooLong(LeftOut):
    """The conversation cannot be truncated to fit."""


def truncate(
    tokens: Tokens, contents: Sequence[Content], limit: int, side: Side, spare: int = 0
) -> tuple[Tokens, Mask]:
    """Returns the truncated tokens, and a mask of those that were kept.

    The prompt is cut as if the reply were `spare` tokens longer, so that ranked replies keep one prompt.
    """
    kept, trained = np.ones(len(tokens), bool), np.zeros(len(tokens), bool)
    trained[tokens.targets] = True
    ordered = sorted(contents, key=lambda content: content.start)
    if ordered and side == "right" and ordered[-1].role == "assistant":
        _cut_end(kept, trained, ordered, limit)
    elif ordered:
        last_exchange = _drop_exchanges(kept, ordered, len(kept) + spare - limit)
        if side != "none" and not _cut_exchange(kept, trained, last_exchange, limit, side, spare):
            raise _no_room(limit, tokens)
    if side == "none" and kept.sum() + spare > limit:
        raise TooLong(f"longer than {limit:,} tokens")
    if kept.sum() > limit or not any(kept[content.start : content.end].any() for content in contents):
        raise _no_room(limit, tokens)
    # No content covers an image, so one is kept or dropped as a whole.
    removed = np.cumsum(~kept).tolist() if tokens.images else []
    images = tuple(shifted([each], -removed[each.start])[0] for each in tokens.images if kept[each.start])
    targets = np.flatnonzero(trained[kept]).astype(np.int32)
    return Tokens(tokens.ids[kept], targets[targets > 0], images=images), kept


def _drop_exchanges(kept: Mask, contents: list[Content], excess: int) -> list[Content]:
    """Drops the oldest exchanges and returns the rest. User turns all have the same header, so the first is reused."""
    questions = [content for content in contents if content.role == "user"] or contents[:1]
    first = questions[0].start
    resume = next((question for question in questions if question.start - first >= excess), questions[-1]).start
    kept[first:resume] = False
    return [content for content in contents if content.start >= resume]


def _cut_exchange(kept: Mask, trained: Mask, contents: list[Content], limit: int, side: Side, spare: int) -> bool:
    """Truncates the question, down to half of the room at most, and then the end of what follows it.

    Returns False if too little of the question would be left.
    """
    if (excess := int(kept.sum()) + spare - limit) <= 0:
        return True
    question, *rest = contents if contents[0].role == "user" else [Content("user", 0, 0), *contents]
    length = question.end - question.start
    # The room is counted without what follows, which differs between ranked replies.
    fixed = int(kept[: rest[0].start].sum()) + len(kept) - rest[-1].end - length if rest else int(kept.sum()) - length
    keep = min(length, max(length - excess, (limit - fixed + 1) // 2))
    if keep < min(length, max(1, limit // 16)):
        return False
    start = question.start + keep if side == "right" else question.start
    kept[start : start + length - keep] = False
    if not rest or kept.sum() <= limit:
        return True
    if rest[-1].role == "assistant":
        _cut_end(kept, trained, rest, limit)
        return True
    for content in rest:  # a prompt that ends in the results of tools
        kept[max(content.start, content.end - max(0, int(kept.sum()) - limit)) : content.end] = False
    return True


def _cut_end(kept: Mask, trained: Mask, contents: list[Content], limit: int) -> None:
    """Truncates the last reply that starts within the limit, and closes it with the final reply's closing tokens."""
    last = contents[-1]
    room = limit - (len(kept) - last.end) + int((~kept).sum())
    if fitting := [content for content in contents if content.role == last.role and content.start < room]:
        kept[min(fitting[-1].end, room) : last.end] = False
        trained[last.end :] &= fitting[-1].end <= room  # stopping in mid-reply must not be taught
    else:
        raise TooLong(f"its last turn does not start within {limit} tokens")


def _no_room(limit: int, tokens: Tokens) -> TooLong:
    what = "images" if tokens.images else "system message"
    return TooLong(f"its {what} and turn markers leave no room in {limit} tokens")
