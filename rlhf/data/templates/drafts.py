"""A conversation as text with its trained spans, and the same once it is tokenized."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlhf.data.templates.template import Span
from rlhf.data.templates.truncation import Content, Side, truncate
from rlhf.types import Tokens


@dataclass
class Draft:
    """A conversation's text, before it is tokenized. All positions count characters."""

    text: str
    trained: list[Span]
    contents: Callable[[], list[Content]]  # needed only to truncate
    notes: set[str]  # what the user should know of this record
    escape: str = ""  # from a template: the character that breaks typed control tokens
    add_eos: bool = False
    reply: str | None = None  # for an encoder-decoder model, which takes it apart from the prompt


@dataclass
class Encoded:
    draft: Draft
    ids: list[int]
    end_of: Callable[[int], int]  # where in the text a token ends; few are asked for, and listing all is slow

    def tokens(self, limit: int | None = None, side: Side = "left", spare: int = 0) -> Tokens:
        whole = self._whole()
        if limit is None or len(whole) + spare * (side != "right") <= limit:
            return whole
        return truncate(whole, self._contents(), limit, side, spare)[0]

    def kept_ids(self, limit: int, side: Side) -> dict[int, list[int] | None]:
        """What truncation leaves of each message whose place is known, by its index. None is all of it."""
        whole, contents = self._whole(), self._contents()
        _, kept = truncate(whole, contents, limit, side)
        masks = {content: kept[content.start : content.end] for content in contents}
        return {
            c.message: None if mask.all() else whole.ids[c.start : c.end][mask].tolist() for c, mask in masks.items()
        }

    def _whole(self) -> Tokens:
        trained = np.zeros(len(self.ids), bool)
        for span in self.draft.trained:
            trained[slice(*self._covering(*span))] = True
        return Tokens(np.array(self.ids, np.int32), np.arange(1, len(trained), dtype=np.int32)[trained[1:]])

    def _contents(self) -> list[Content]:
        return [Content(role, *self._covering(start, end), index) for role, start, end, index in self.draft.contents()]

    def _covering(self, start: int, end: int) -> Span:
        first, last = (bisect.bisect(range(len(self.ids)), at, key=self.end_of) for at in (start, end))
        straddles = start < end and last < len(self.ids) and (last == 0 or self.end_of(last - 1) < end)
        return first, last + bool(straddles)
