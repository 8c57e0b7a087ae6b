"""Tokenizes a long text a window at a time, since a tokenizer takes some 400 bytes for each character of its input."""

from array import array
from collections.abc import Callable

from tokenizers import Encoding

WINDOW = 1 << 17  # characters
_OVERLAP = 1 << 11  # tokens that two windows share
_AGREEING = 32  # consecutive tokens on which two windows must agree to be joined there
_Token = tuple[int, int, int]  # start, end and id; a plain tuple is faster, and there is one per token


def encode_in_windows(text: str, encode: Callable[[str], Encoding]) -> "tuple[list[int], array[int]]":
    """Returns the ids and end offsets of `encode(text)`. A window's edges may be wrong, so they are never used."""
    ids, ends = list[int](), array("q")

    def window(start: int, size: int) -> list[_Token]:
        encoding = encode(text[start : start + size])
        return [(start + a, start + b, token) for (a, b), token in zip(encoding.offsets, encoding.ids, strict=True)]

    def keep(tokens: list[_Token]) -> None:
        ids.extend(token for _, _, token in tokens)
        ends.extend(end for _, end, _ in tokens)

    start, size, first = 0, WINDOW, 0  # the window's tokens before `first` are kept already
    tokens = window(start, size)
    while start + size < len(text):
        if len(tokens) - first > 2 * _OVERLAP:
            shared = len(tokens) - _OVERLAP
            following = window(tokens[shared][0], WINDOW)
            if seam := _find_seam(tokens, shared + _OVERLAP // 4, following):
                keep(tokens[first : seam[0]])
                start, size, first, tokens = tokens[shared][0], WINDOW, seam[1], following
                continue
        tokens = window(start, size := 2 * size)
    keep(tokens[first:])
    return ids, ends


def _find_seam(earlier: list[_Token], lowest: int, later: list[_Token]) -> tuple[int, int] | None:
    """Returns an index into each of two windows, from which both have the same tokens."""
    indices = {token: index for index, token in enumerate(later[: 2 * _OVERLAP])}
    for index in range(lowest, lowest + _OVERLAP // 4):
        starts_a_character = earlier[index - 1][1] <= earlier[index][0]
        other = indices.get(earlier[index], 0)
        if starts_a_character and earlier[index - 1 : index + _AGREEING] == later[other - 1 : other + _AGREEING]:
            return index, other
    return None
