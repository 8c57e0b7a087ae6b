"""Random draws and data order are pure functions of the seed, so they do not depend on world size or restarts."""

import functools
import heapq
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from rlhf.types import Ints


@dataclass(frozen=True)
class Seeds:
    seed: int
    attempt: int = 0  # incremented by each rollback, so that the run sees different samples

    def generator(self, use: str, *indices: int) -> np.random.Generator:
        key = (zlib.crc32(use.encode()), self.attempt, *indices)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def draw(self, use: str, size: int, start: int, count: int) -> list[int]:
        """Returns items `start` to `start + count` of an endless series of shuffles of `range(size)`."""
        positions = (divmod(position, size) for position in range(start, start + count))
        return [int(_shuffles(self, use, size)(epoch)[index]) for epoch, index in positions]


def interleaved(weights: Sequence[float], start: int, count: int) -> list[tuple[int, int]]:
    """Returns items `start` to `start + count` of an endless merge of streams, as (stream, position in it).

    A stream's item k is due at (k + 1/2) / share, so every batch has the shares as nearly as its size allows.
    """
    if len(weights) == 1:
        return [(0, position) for position in range(start, start + count)]
    total, half = sum(map(Fraction, weights)), Fraction(1, 2)
    shares = [Fraction(weight) / total for weight in weights]
    taken = [math.ceil(max(0, start - len(shares)) * share - half) for share in shares]  # due well before `start`
    merged, early = [], start - sum(taken)
    due = sorted(((taken[stream] + half) / share, stream) for stream, share in enumerate(shares))
    for _ in range(early + count):
        time, stream = due[0]
        heapq.heapreplace(due, (time + 1 / shares[stream], stream))
        merged.append((stream, taken[stream]))
        taken[stream] += 1
    return merged[early:]


@functools.lru_cache(maxsize=256)
def _shuffles(seeds: Seeds, use: str, size: int) -> Callable[[int], Ints]:
    """Each data set keeps the shuffles of only its latest epochs."""
    return functools.lru_cache(maxsize=2)(lambda epoch: seeds.generator(use, epoch).permutation(size))
