"""A conversation as text with its trained spans, and the same once it is tokenized."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.template import Span
from rlhf.data.templates.truncation import Content, Side, truncate
from rlhf.types import Image, Images, PlacedImage, Tokens


class Expansion(NamedTuple):
    """The text that stands for an image."""

    image: Image
    text: str
    slot_id: int  # the token that takes one of the image's embeddings
    slots: int
    grid: tuple[int, int] | None


@dataclass
class Draft:
    """A conversation's text, before it is tokenized. All positions count characters."""

    text: str
    trained: list[Span]
    contents: Callable[[], list[Content]]  # needed only to truncate
    notes: set[str]  # warnings about this record
    escape: str = ""  # set by templates: the character that breaks up control tokens typed in a message
    add_eos: bool = False
    reply: str | None = None  # for an encoder-decoder model, which takes the reply separately
    images: Sequence[Expansion] = ()


@dataclass
class Encoded:
    draft: Draft
    ids: list[int]
    end_of: Callable[[int], int]  # a token's end offset in the text; lazy, since listing all of them is slow

    def tokens(self, limit: int, side: Side = "left", spare: int = 0) -> Tokens:
        full = self._untruncated()
        if len(full) + (0 if side == "right" else spare) <= limit:
            return full
        return truncate(full, self._contents(), limit, side, spare)[0]

    def kept_ids(self, limit: int, side: Side) -> dict[int, list[int] | None]:
        """Maps each located message's index to the ids that survive truncation, or to None if all of them do."""
        full, contents = self._untruncated(), self._contents()
        _, kept = truncate(full, contents, limit, side)
        masks = {content: kept[content.start : content.end] for content in contents}
        return {
            c.message: None if mask.all() else full.ids[c.start : c.end][mask].tolist() for c, mask in masks.items()
        }

    def _untruncated(self) -> Tokens:
        trained = np.zeros(len(self.ids), bool)
        for span in self.draft.trained:
            trained[slice(*self._covering(*span))] = True
        ids, targets = np.array(self.ids, np.int32), np.arange(1, len(trained), dtype=np.int32)[trained[1:]]
        return Tokens(ids, targets, images=self.images)

    @property
    def images(self) -> Images:
        if not (expansions := self.draft.images):
            return ()
        slots, counts = np.flatnonzero(np.equal(self.ids, expansions[0].slot_id)), [each.slots for each in expansions]
        if len(slots) != sum(counts):
            raise LeftOut("the tokenizer and the image processor disagree about their images' tokens")
        runs = zip(expansions, np.split(slots, np.cumsum(counts)[:-1]), strict=True)
        return tuple(PlacedImage(each.image, int(own[0]), int(own[-1]) + 1, each.grid) for each, own in runs)

    def _contents(self) -> list[Content]:
        return [Content(role, *self._covering(start, end), index) for role, start, end, index in self.draft.contents()]

    def _covering(self, start: int, end: int) -> Span:
        first, last = (bisect.bisect(range(len(self.ids)), at, key=self.end_of) for at in (start, end))
        straddles = start < end and last < len(self.ids) and (last == 0 or self.end_of(last - 1) < end)
        return first, last + bool(straddles)
