"""What the critic knows of a prompt that the policy does not: the data's other columns, such as the right answer."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from rlhf.data.templates.chat import ChatFormat
from rlhf.types import Ints, Json, Record

_LONGEST_VALUE, _MOST_VALUES = 100, 16  # a longer text, such as a worked solution, shares tokens with any response


def answer_ids(record: Record, chat: ChatFormat) -> Ints:
    """The distinct tokens of the record's short values, as a response would write them with or without a space."""
    values = sorted(set(_short_values(record.columns)), key=lambda text: (len(text), text))[:_MOST_VALUES]
    ids: list[int] = []
    for text in (space + value for value in values for space in ("", " ")):
        with suppress(Exception):  # a tokenizer refuses text that it cannot write, and no response holds such text
            ids += chat.literal(text).ids
    return np.unique(np.array(ids, int))


def _short_values(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _short_values(inner)
    elif isinstance(value, str | int | float | np.number) and 0 < len(text := str(value).strip()) <= _LONGEST_VALUE:
        yield text
