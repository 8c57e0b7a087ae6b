"""A response's text with the advantage and the value along it, for the report to draw."""

import math
from collections.abc import Iterator

import numpy as np

from rlhf.data.templates.chat import ChatFormat
from rlhf.rollout.episode import Episode
from rlhf.types import Json

_MOST_PIECES = 256  # a longer response has several tokens in each piece, so that the log stays small
_LONGEST_CHARACTER = 4  # in tokens, since a token may be one byte of it


def trace(episode: Episode, chat: ChatFormat, divisor: float = 1.0, shift: float = 0.0) -> dict[str, Json]:
    """The text stays in one string, so that a secret in it is redacted. `ends` says where each piece stops.

    The `divisor` and the `shift` of the scores are undone, so that a value can be read beside the reward.
    """
    tokens = episode.tokens
    size, text, ends, starts = math.ceil(len(tokens.targets) / _MOST_PIECES), "", [], []
    for turn in np.split(np.arange(len(tokens.targets)), np.flatnonzero(tokens.steps == 0)[1:]):
        text += "\n" if text else ""
        ids, length = tokens.ids[tokens.targets[turn]].tolist(), len(text)
        text += chat.decode(ids, keep_special=True)
        for start, characters in _pieces(ids, size, chat):
            length += characters
            starts.append(int(turn[start]))
            ends.append(min(length, len(text)))
        ends[-1] = len(text)
    advantages = [max(part, key=abs) for part in np.split(episode.advantages, starts[1:])]
    values = episode.values[starts] * divisor + shift
    return {"text": text, "ends": ends, "advantages": _rounded(advantages), "values": _rounded(values)}


def _pieces(ids: list[int], size: int, chat: ChatFormat) -> Iterator[tuple[int, int]]:
    """Each piece's first token and its number of characters. It is decoded after the one before, to keep its space."""
    previous = start = 0
    while start < len(ids):
        for end in range(start + size, start + size + _LONGEST_CHARACTER):
            if not (both := chat.decode(ids[previous:end], keep_special=True)).endswith("\ufffd"):
                break
        yield start, max(0, len(both) - len(chat.decode(ids[previous:start], keep_special=True)))
        previous, start = start, end


def _rounded(numbers: Json) -> list[float]:
    return [float(f"{number:.3g}") for number in numbers]
