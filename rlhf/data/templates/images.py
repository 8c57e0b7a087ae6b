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
from rlhf.data.templates.truncation import TooLong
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
    """Drops the fewest of the oldest exchanges for the record to fit. What is left fits, or is one exchange.

    Text loses its exchanges as tokens. An image has tokens of the template around it, so this renders the rest again.
    """
    messages = record.messages
    if len(questions := [index for index, message in enumerate(messages) if message["role"] == "user"]) < 2:
        return record
    first = questions[0]
    # A question with no image of its own may be about an earlier one, so it cannot outlast that.
    first_image = next((at for at in range(first, len(messages)) if messages[at].get("images")), len(messages))
    starts = [at for at in questions if at <= first_image or messages[at].get("images")]

    def from_question(resume: int) -> Record:
        context = record.context if record.context <= first else max(first, record.context - resume + first)
        return replace(record, messages=[*messages[:first], *messages[resume:]], context=context)

    found = bisect.bisect_left(starts, True, key=lambda at: fits(from_question(at)))
    if found == len(starts) and starts[-1] != questions[-1]:
        raise TooLong("it does not fit without the image that its questions are about")
    return from_question(starts[min(found, len(starts) - 1)])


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
