"""Tokenizes a long text a window at a time, since a tokenizer takes some 400 bytes for each character of its input."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Encoding

WINDOW = 1 << 17  # characters
_OVERLAP = 1 << 11  # tokens that two windows share
_AGREEING = 32  # tokens in a row that both windows must give, for them to be joined there


class Tokenized(NamedTuple):
    ids: list[int]
    ends: "array[int]"  # where in the text each token ends


def encode_in_windows(text: str, encode: Callable[[str], Encoding]) -> Tokenized:
    """Gives what `encode(text)` would. A window's edges may be tokenized wrongly, so they are never used."""
    result = Tokenized([], array("q"))

    def window(start: int, size: int) -> list[tuple[int, int, int]]:
        encoding = encode(text[start : start + size])
        return [(start + a, start + b, token) for (a, b), token in zip(encoding.offsets, encoding.ids, strict=True)]

    def keep(tokens: list[tuple[int, int, int]]) -> None:
        result.ids.extend(token for _, _, token in tokens)
        result.ends.extend(end for _, end, _ in tokens)

    start, size, first = 0, WINDOW, 0  # the window's tokens before `first` are kept already
    tokens = window(start, size)
    while start + size < len(text):
        if len(tokens) - first > 2 * _OVERLAP:
            shared = len(tokens) - _OVERLAP
            following = window(tokens[shared][0], WINDOW)
            if joint := _joint(tokens, shared + _OVERLAP // 4, following):
                keep(tokens[first : joint[0]])
                start, size, first, tokens = tokens[shared][0], WINDOW, joint[1], following
                continue
        tokens = window(start, size := 2 * size)
    keep(tokens[first:])
    return result


def _joint(
    earlier: list[tuple[int, int, int]], lowest: int, later: list[tuple[int, int, int]]
) -> tuple[int, int] | None:
    """A token's index in each of two windows, from which both give the same tokens."""
    places = {token: index for index, token in enumerate(later[: 2 * _OVERLAP])}
    for index in range(lowest, lowest + _OVERLAP // 4):
        starts_a_character = earlier[index - 1][1] <= earlier[index][0]
        other = places.get(earlier[index], 0)
        if starts_a_character and earlier[index - 1 : index + _AGREEING] == later[other - 1 : other + _AGREEING]:
            return index, other
    return None
