"""A response's text with the advantage and the value along it, for the report to draw."""

import math

import numpy as np

from rlhf.data.templates.chat import ChatFormat
from rlhf.rollout.episode import Episode
from rlhf.types import Json

_MOST_PIECES = 256  # a longer response has several tokens in each piece, so that the log stays small
_LONGEST_CHARACTER = 4  # in tokens, since a token may be one byte of it


def trace(episode: Episode, chat: ChatFormat) -> dict[str, Json]:
    """The text stays in one string, so that a secret in it is redacted. `ends` says where each piece stops."""
    tokens = episode.tokens
    size, text, ends, starts = math.ceil(len(tokens.targets) / _MOST_PIECES), "", [], []
    for turn in np.split(np.arange(len(tokens.targets)), np.flatnonzero(tokens.steps == 0)[1:]):
        text += "\n" if text else ""
        start, stop = (int(position) for position in (tokens.targets[turn[0]], tokens.targets[turn[-1]] + 1))
        while start < stop:
            before = tokens.ids[max(0, start - _LONGEST_CHARACTER) : start].tolist()
            for end in range(min(start + size, stop), min(start + size + _LONGEST_CHARACTER, stop + 1)):
                piece = chat.decode(tokens.ids[start:end].tolist(), before, keep_special=True)
                if not piece.endswith("\ufffd"):
                    break
            text += piece
            ends.append(len(text))
            starts.append(int(np.searchsorted(tokens.targets, start)))
            start = end
    advantages = [max(part, key=abs) for part in np.split(episode.advantages, starts[1:])]
    return {"text": text, "ends": ends, "advantages": _rounded(advantages), "values": _rounded(episode.values[starts])}


def _rounded(numbers: Json) -> list[float]:
    return [float(f"{number:.3g}") for number in numbers]
