"""Reads, splits and mixes data sets."""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.config.schema import Dataset
from rlhf.data.cells import LeftOut
from rlhf.data.encoding import Encoder
from rlhf.data.records import Tally, read_records
from rlhf.data.store import DiskList
from rlhf.errors import InputError, Problems
from rlhf.types import Ints, Purpose, Record, as_reply


@dataclass(frozen=True)
class Source:
    spec: Dataset
    rows: Iterable[Any] | None = None  # given in memory, in place of a path
    may_overlap: bool = False  # evaluation rows that the caller chose, and that stay in the training data too


@dataclass
class Examples:
    """Tokenized examples, on disk, and the length of each one's longest sequence."""

    store: DiskList[Any] = field(default_factory=DiskList)
    longest: "array[int]" = field(default_factory=lambda: array("i"))

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Iterator[Any]:
        return (self.store[index] for index in range(len(self)))

    def take(self, indices: Iterable[int]) -> list[Any]:
        return [self.store[int(index)] for index in indices]

    def first(self, count: int) -> list[Any]:
        return self.take(range(min(count, len(self))))


@dataclass
class _Part:
    source: Source
    tally: Tally
    records: DiskList[Record]
    openings: Ints  # a hash of each record's first user message

    @property
    def spec(self) -> Dataset:
        return self.source.spec


class Corpus:
    """Records before tokenizing, since the chat format can depend on what the data holds."""

    def __init__(self, sources: Sequence[Source], purpose: Purpose) -> None:
        self.has_conversations = False
        self._digest = hashlib.sha256()
        self._parts: list[_Part] = []
        problems = Problems()
        for source in sources:
            with problems.collect():
                self._parts.append(self._read(source, purpose))
        problems.raise_any()

    @property
    def tallies(self) -> list[Tally]:
        return [part.tally for part in self._parts]

    @property
    def columns(self) -> set[str]:
        """The extra columns that every data set has."""
        everywhere = set.intersection(*({name.lower() for name in tally.columns} for tally in self.tallies))
        return {name for tally in self.tallies for name in tally.columns if name.lower() in everywhere}

    @property
    def fingerprint(self) -> str:
        """Changes if the conversations or their split do, but not if a file moves."""
        return self._digest.hexdigest()[:16]

    def split(self, encoder: Encoder) -> tuple[Examples, Examples]:
        """The training and the held-out examples. No conversation tree is in both, even across data sets."""
        held_out = np.concatenate([_held_out_openings(part) for part in self._parts])
        train, evaluation = Examples(), Examples()
        for_evaluation = []
        for part in self._parts:
            random = np.random.default_rng(part.spec.split_seed)
            held = np.isin(part.openings, held_out) | part.source.may_overlap
            if part.spec.use == "train" and held.any():
                part.tally.leave_out("held out in another data set", int(held.sum()))
            for_evaluation += [
                (part, index)
                for index in random.permutation(np.flatnonzero(held & (part.spec.use != "train")))[: part.spec.max_val]
            ]
            kept = np.flatnonzero(~held) if part.spec.use != "eval" else np.empty(0, int)
            for index in _subset(kept, part.spec, random):
                _encode(part, index, encoder, train)
        # Shuffled, so that any first few are a fair sample.
        for position in np.random.default_rng(0).permutation(len(for_evaluation)):
            part, index = for_evaluation[position]
            _encode(part, index, encoder, evaluation)
        return train, evaluation

    def first_examples(self, encoder: Encoder, count: int) -> list[Any]:
        """Of each data set."""

        def examples(part: _Part) -> Iterator[Any]:
            for index in range(len(part.records)):
                with suppress(LeftOut):
                    yield from encoder(part.records[index], Counter())

        return [example for part in self._parts for example in itertools.islice(examples(part), count)]

    def _read(self, source: Source, purpose: Purpose) -> _Part:
        spec, tally = source.spec, Tally(source.spec.path)
        records: DiskList[Record] = DiskList()
        openings = array("Q")
        self._digest.update(repr([spec.use, spec.val_split, spec.split_seed, spec.fraction, spec.size]).encode())
        for record in read_records(spec, purpose, tally, source.rows):
            records.append(record)
            opening = "0:" + (record.opening.strip() or as_reply(record.replies[0])["content"])
            openings.append(int.from_bytes(hashlib.blake2b(opening.encode(), digest_size=8).digest()))
            texts = [message["content"] for message in (*record.messages, *map(as_reply, record.replies))]
            self._digest.update("\0".join(texts).encode())
            self.has_conversations |= not record.plain or bool(record.replies)
        if not tally.records:
            raise InputError(f"{tally}. Nothing in it suits `{purpose}`; docs/data.md says what each trainer needs.")
        return _Part(source, tally, records, np.array(openings, np.uint64))


def _held_out_openings(part: _Part) -> Ints:
    """Goes by a hash of the opening, so that SFT, the reward model and PPO all hold out the same trees."""
    openings = np.unique(part.openings)
    if part.spec.use == "eval" and not part.source.may_overlap:
        return openings
    if part.spec.use != "both" or not part.spec.val_split:
        return openings[:0]
    # Multiplying by an odd number shuffles 64-bit hashes.
    places = openings * np.uint64((1 + 2 * part.spec.split_seed * 0x9E3779B97F4A7C15) % 2**64) / 2.0**64
    count = int((places < part.spec.val_split).sum())
    return openings[np.argsort(places)[: min(max(count, 1), len(openings) - 1)]]


def _subset(indices: Ints, spec: Dataset, random: np.random.Generator) -> Ints:
    if spec.size and spec.size > len(indices):
        raise InputError(f"{spec.path}: `size` is {spec.size}, but only {len(indices)} records are left to train on.")
    count = spec.size or (spec.fraction and max(1, round(spec.fraction * len(indices))))
    return np.sort(random.permutation(indices)[: int(count)]) if count else indices


def _encode(part: _Part, index: int, encoder: Encoder, into: Examples) -> None:
    try:
        for example in encoder(part.records[int(index)], part.tally.cut, part.tally.notes):
            into.store.append(example)
            into.longest.append(max(map(len, getattr(example, "replies", [example]))))
    except LeftOut as reason:
        part.tally.leave_out(str(reason))
