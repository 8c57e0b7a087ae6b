"""Random draws and data order are pure functions of the seed, so they do not depend on world size or restarts."""

import functools
import zlib
from dataclasses import dataclass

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
        return [int(_shuffle(self, use, size, index // size)[index % size]) for index in range(start, start + count)]


@functools.lru_cache(maxsize=4)
def _shuffle(seeds: Seeds, use: str, size: int, epoch: int) -> Ints:
    return seeds.generator(use, epoch).permutation(size)
