"""Tokenized examples on disk, and the order in which a run takes them from its data sets."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from rlhf.config.schema import Dataset
from rlhf.data.order import Seeds, interleaved
from rlhf.data.store import DiskList
from rlhf.errors import InputError
from rlhf.types import Floats, Ints

T = TypeVar("T")
U = TypeVar("U")

_MAPPED_AT_ONCE = 4096


@dataclass(frozen=True)
class Pool:
    """Examples that are shuffled together: those of one weighted entry, or all of them if none has a weight."""

    key: str  # it seeds the shuffles
    indices: range
    weight: float

    def at(self, seeds: Seeds, use: str, position: int) -> int:
        return self.indices[seeds.draw(use + self.key, len(self.indices), position, 1)[0]]


@dataclass
class Examples(Generic[T]):
    store: DiskList[T] = field(default_factory=DiskList)
    longest: "array[int]" = field(default_factory=lambda: array("i"))  # the length of each one's longest sequence
    key: str | None = None  # the cache key of their content, if they are cached
    origins: "array[int]" = field(default_factory=lambda: array("i"))  # each one's entry in `specs`
    specs: Sequence[Dataset] = ()  # they all have names
    shows_datasets: bool = False  # whether the metrics show each data set apart
    is_balanced: bool = True  # whether an evaluation keeps room for the small data sets

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Iterator[T]:
        return iter(self.store)

    def take(self, indices: Iterable[int]) -> list[T]:
        return [self.store[int(index)] for index in indices]

    def first(self, count: int) -> list[T]:
        return self.take(range(min(count, len(self))))

    def mapped(self, convert: Callable[[range], Sequence[U]]) -> "Examples[U]":
        """Returns what `convert` makes of the examples. It takes their indices, a few thousand at a time."""
        store = DiskList[U]()
        for start in range(0, len(self), _MAPPED_AT_ONCE):
            for item in convert(range(start, min(len(self), start + _MAPPED_AT_ONCE))):
                store.append(item)
        return Examples(store, self.longest, None, self.origins, self.specs, self.shows_datasets)

    def by_dataset(self, indices: Sequence[int] | None = None) -> dict[str, Ints]:
        """Returns the positions in `indices`, or in all the examples, that each data set has."""
        origins = np.asarray(self.origins)[slice(None) if indices is None else list(indices)]
        entries: dict[str, list[int]] = {}
        for number, spec in enumerate(self.specs):
            entries.setdefault(str(spec.name), []).append(number)
        found = {name: np.flatnonzero(np.isin(origins, numbers)) for name, numbers in entries.items()}
        return {name: positions for name, positions in found.items() if len(positions)}

    def for_evaluation(self, count: int) -> list[int]:
        """Returns the first `count` indices, except that a small data set gets at least half of an equal share."""
        groups = self.by_dataset().values()
        least = max(1, count // (2 * len(groups))) if self.is_balanced and 0 < len(groups) <= count else 0
        reserved = {int(index) for own in groups for index in own[:least]}
        others = [index for index in range(min(count, len(self))) if index not in reserved]
        return sorted([*reserved, *others[: count - len(reserved)]])

    @cached_property
    def pools(self) -> list[Pool]:
        """Only for training examples, which lie entry after entry."""
        trained = [(number, spec) for number, spec in enumerate(self.specs) if spec.use != "eval"]
        if len(trained) < 2 or not any(spec.weight for _, spec in trained):
            return [Pool("", range(len(self)), 1.0)]
        starts = np.searchsorted(self.origins, range(len(self.specs) + 1)).tolist()
        for number, spec in trained:
            if starts[number] == starts[number + 1]:
                raise InputError(f"{spec.path} has no records left to train on, so it cannot get its share. Remove it.")
        return [Pool(f" {n}", range(starts[n], starts[n + 1]), spec.weight or 1.0) for n, spec in trained]

    @property
    def probabilities(self) -> Floats:
        """The share of all draws that each training example gets."""
        total = sum(pool.weight for pool in self.pools)
        return np.concatenate([np.full(size := len(p.indices), p.weight / total / size) for p in self.pools])

    def places(self, start: int, count: int) -> list[tuple[int, int]]:
        """Returns, for these positions in the data order, a pool's number and a position in that pool's order."""
        return interleaved([pool.weight for pool in self.pools], start, count)

    def draw(self, seeds: Seeds, use: str, start: int, count: int) -> list[int]:
        """Returns the indices at positions `start` to `start + count` of the endless data order."""
        return [self.pools[pool].at(seeds, use, position) for pool, position in self.places(start, count)]
