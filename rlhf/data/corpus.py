"""Reads, splits and mixes data sets."""

import hashlib
import itertools
import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from rlhf.config.schema import Dataset
from rlhf.data.cache import cached
from rlhf.data.cells import LeftOut
from rlhf.data.encoding import E, Encoder, sequences_of
from rlhf.data.records import Tally, as_records, rows_of
from rlhf.data.rows import Rows
from rlhf.data.store import DiskList
from rlhf.errors import InputError, Problems
from rlhf.types import Ints, Json, Purpose, Record, as_reply

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    spec: Dataset
    rows: Iterable[Json] | None = None  # given in memory, in place of a path
    may_overlap: bool = False  # evaluation rows that the caller chose, and that stay in the training data too


@dataclass
class Examples(Generic[T]):
    """Tokenized examples, on disk, and the length of each one's longest sequence."""

    store: DiskList[T] = field(default_factory=DiskList)
    longest: "array[int]" = field(default_factory=lambda: array("i"))
    key: str | None = None  # stands for their content, if they are in the cache

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Iterator[T]:
        return iter(self.store)

    def take(self, indices: Iterable[int]) -> list[T]:
        return [self.store[int(index)] for index in indices]

    def first(self, count: int) -> list[T]:
        return self.take(range(min(count, len(self))))


@dataclass
class _Part:
    spec: Dataset
    may_overlap: bool
    tally: Tally
    places: range  # of its records among all
    openings: Ints  # a hash of each record's first user message


class Corpus:
    """Records before tokenizing, since the chat format can depend on what the data holds.

    Its `fingerprint` changes if the conversations or their split do, but not if a file moves. `detail_fingerprint`
    is of what else is trained or shown, which format 1's leaves out: reasoning, tools, weights and prefills.
    """

    def __init__(self, sources: Sequence[Source], purpose: Purpose) -> None:
        problems, found = Problems(), []
        for source in sources:
            with problems.collect():
                found.append((source, rows_of(source.spec, source.rows)))
        problems.raise_any()
        inputs = [value for source, rows in found for value in (source.spec, source.may_overlap, *rows.inputs)]
        entry = cached(lambda: [purpose, *inputs], partial(_read, found, purpose))
        self._records, self._key = entry.items, entry.key
        self._parts, self.has_conversations, self.fingerprint, self.detail_fingerprint = entry.summary
        for part in self._parts:
            _warn_of_an_earlier_split(part)

    @property
    def tallies(self) -> list[Tally]:
        return [part.tally for part in self._parts]

    @property
    def columns(self) -> set[str]:
        """The extra columns that every data set has."""
        everywhere = set.intersection(*({name.lower() for name in tally.columns} for tally in self.tallies))
        return {name for tally in self.tallies for name in tally.columns if name.lower() in everywhere}

    def split(self, encoder: Encoder[E]) -> tuple[Examples[E], Examples[E]]:
        """The training and the held-out examples. No conversation tree is in both, even across data sets."""
        entry = cached(lambda: [self._key, *encoder.inputs()] if self._key else [None], partial(self._encode, encoder))
        store, (tallies, longest, count), key = entry
        for tally, later in zip(self.tallies, tallies, strict=True):
            tally.add(later)
        train = Examples(store.part(0, count), longest[:count], key and f"{key} train")
        return train, Examples(store.part(count, len(store)), longest[count:], key and f"{key} held out")

    def first_records(self, count: int) -> list[Record]:
        """Of each data set."""
        return [self._records[place] for part in self._parts for place in part.places[:count]]

    def first_examples(self, encoder: Encoder[E], count: int) -> list[E]:
        """Of each data set."""

        def examples(part: _Part) -> Iterator[E]:
            for place in part.places:
                with suppress(LeftOut):
                    yield from encoder(self._records[place], Counter())

        return [example for part in self._parts for example in itertools.islice(examples(part), count)]

    def _encode(self, encoder: Encoder[E], into: DiskList[E]) -> "tuple[list[Tally], array[int], int]":
        """Returns what to add to the tallies, the examples' lengths, and how many of them, from the first, train."""
        held_out = np.concatenate([_held_out_openings(part) for part in self._parts])
        tallies, longest = [Tally(part.spec.path) for part in self._parts], array("i")

        def encode(chosen: Iterable[tuple[int, Tally]]) -> None:
            for example in encoder.encode_all((self._records[place], tally) for place, tally in chosen):
                into.append(example)
                longest.append(max(map(len, sequences_of(example))))

        for_evaluation = []
        for part, tally in zip(self._parts, tallies, strict=True):
            random = np.random.default_rng(part.spec.split_seed)
            held = np.isin(part.openings, held_out) | part.may_overlap
            if part.spec.use == "train" and held.any():
                tally.leave_out("held out in another data set", int(held.sum()))
            evaluated = random.permutation(np.flatnonzero(held & (part.spec.use != "train")))[: part.spec.max_val]
            for_evaluation += [(part.places[index], tally) for index in evaluated]
            kept = np.flatnonzero(~held) if part.spec.use != "eval" else np.empty(0, int)
            encode((part.places[index], tally) for index in _subset(kept, part.spec, random))
        count = len(into)
        # Shuffled, so that any first few are a fair sample.
        encode(for_evaluation[position] for position in np.random.default_rng(0).permutation(len(for_evaluation)))
        return tallies, longest, count


def _read(
    found: list[tuple[Source, Rows]], purpose: Purpose, into: DiskList[Record]
) -> tuple[list[_Part], bool, str, str]:
    parts, has_conversations, digest, problems = [], False, hashlib.sha256(), Problems()
    details = hashlib.sha256()
    for source, rows in found:
        spec, tally, start, openings = source.spec, Tally(source.spec.path), len(into), array("Q")
        digest.update(repr([spec.use, spec.val_split, spec.split_seed, spec.fraction, spec.size]).encode())
        with problems.collect():
            for record in as_records(rows.rows, spec, purpose, tally):
                into.append(record)
                opening = "0:" + (record.opening.strip() or as_reply(record.replies[0])["content"])
                openings.append(int.from_bytes(hashlib.blake2b(opening.encode(), digest_size=8).digest()))
                messages = [*record.messages, *map(as_reply, record.replies)]
                digest.update("\0".join(message["content"] for message in messages).encode())
                others = [message | {"content": ""} for message in messages]
                details.update(ascii([others, record.prefill, record.tools, record.options]).encode())
                has_conversations |= not record.plain or bool(record.replies)
            if not tally.records:
                problems.add(f"{tally}. Nothing in it suits `{purpose}`; docs/data.md says what each trainer needs.")
        parts.append(_Part(spec, source.may_overlap, tally, range(start, len(into)), np.array(openings, np.uint64)))
    problems.raise_any()
    return parts, has_conversations, digest.hexdigest()[:16], details.hexdigest()[:16]


def _held_out_openings(part: _Part) -> Ints:
    """Goes by a hash of the opening, so that SFT, the reward model and PPO all hold out the same trees."""
    openings = np.unique(part.openings)
    if part.spec.use == "eval" and not part.may_overlap:
        return openings
    if part.spec.use != "both" or not part.spec.val_split:
        return openings[:0]
    # Multiplying by an odd number shuffles 64-bit hashes.
    places = openings * np.uint64((1 + 2 * part.spec.split_seed * 0x9E3779B97F4A7C15) % 2**64) / 2.0**64
    count = int((places < part.spec.val_split).sum())
    return openings[np.argsort(places)[: min(max(count, 1), len(openings) - 1)]]


def _warn_of_an_earlier_split(part: _Part) -> None:
    """Data that was made from a run's training prompts has none of the trees that the hash would hold out."""
    spec, trees, held = part.spec, len(np.unique(part.openings)), len(_held_out_openings(part))
    if spec.use == "both" and spec.val_split * trees > max(10, 4 * held):
        log.warning(
            f"{spec.path}: only {held} of {trees:,} prompts are held out, far fewer than `val_split`. It seems to be "
            f"made from the training part of an earlier split. Set its `split_seed` to {spec.split_seed + 1}."
        )


def _subset(indices: Ints, spec: Dataset, random: np.random.Generator) -> Ints:
    if spec.size and spec.size > len(indices):
        raise InputError(f"{spec.path}: `size` is {spec.size}, but only {len(indices)} records are left to train on.")
    count = spec.size or (spec.fraction and max(1, round(spec.fraction * len(indices))))
    return np.sort(random.permutation(indices)[: int(count)]) if count else indices
