"""Puts the tokens of a conversation's images into its text, and finds them again among its ids."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.drafts import Draft, Expansion
from rlhf.data.templates.template import IMAGE
from rlhf.errors import InputError
from rlhf.types import IMAGE_MARK, Image, Message, Record

TEXT_ONLY = "images, which the model cannot see"


class Processor(Protocol):
    """A model's image processor, as far as tokenizing needs it."""

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""

    def expansion(self, image: Image) -> Expansion: ...

    def inputs(self) -> list[object]:
        """Returns the cache key's inputs."""


class TextParts(NamedTuple):
    """A message's content, split around the one stretch of text that truncation may shorten."""

    before: str
    text: str
    after: str

    @classmethod
    def of(cls, message: Message, mark: str = IMAGE_MARK) -> "TextParts":
        parts = message["content"].split(mark) if message.get("images") else [message["content"]]
        longest = max(range(len(parts)), key=lambda index: len(parts[index].strip()))
        return cls(mark.join([*parts[:longest], ""]), parts[longest], mark.join(["", *parts[longest + 1 :]]))


def for_rendering(message: Message) -> Message:
    """`<image>` is some models' control token, so it would be escaped like one that a user typed."""
    if not message.get("images"):
        return message
    return message | {"content": message["content"].replace(IMAGE, "").replace(IMAGE_MARK, IMAGE)}


def without_exchanges(record: Record, fits: Callable[[Record], bool]) -> Record:
    """Drops the fewest of the oldest exchanges for the record to fit, or all but the last.

    Text loses its exchanges as tokens. An image has tokens of the template around it, so this renders the rest again.
    """
    questions = [index for index, message in enumerate(record.messages) if message["role"] == "user"]

    def from_question(resume: int) -> Record:
        first, messages = questions[0], record.messages
        context = record.context if record.context <= first else max(first, record.context - resume + first)
        return replace(record, messages=[*messages[:first], *messages[resume:]], context=context)

    if len(questions) < 2:
        return record
    return from_question(questions[bisect.bisect_left(questions[:-1], True, key=lambda at: fits(from_question(at)))])


class BadImage(InputError):
    """Its message continues a sentence that names the record."""


def expanded(draft: Draft, placeholder: str, expansions: Sequence[Expansion]) -> Draft:
    """Replaces each placeholder by its image's text, which must be tokenized together with the text around it."""
    starts = [found.start() for found in re.finditer(re.escape(placeholder), draft.text)]
    if len(starts) != len(expansions):
        raise LeftOut("the chat template does not show an image in that kind of message")
    first, *rest = draft.text.split(placeholder)
    text = first + "".join(each.text + after for each, after in zip(expansions, rest, strict=True))
    added = [0, *itertools.accumulate(len(each.text) - len(placeholder) for each in expansions)]

    def moved(offset: int) -> int:
        return offset + added[bisect.bisect_left(starts, offset)]

    return replace(
        draft,
        text=text,
        trained=[(moved(start), moved(end)) for start, end in draft.trained],
        contents=lambda: [each._replace(start=moved(each.start), end=moved(each.end)) for each in draft.contents()],
        images=expansions,
    )
