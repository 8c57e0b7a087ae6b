"""Reads, splits and mixes data sets."""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlhf.config.schema import Dataset
from rlhf.data.cache import cached
from rlhf.data.encoding import E, Encoder, sequences_of
from rlhf.data.parsing.records import RULES, Tally, as_records, rows_of
from rlhf.data.readers.cells import LeftOut
from rlhf.data.readers.rows import Rows
from rlhf.data.splits import hash_with_system, held_out_trees, question_hashes, trees_of
from rlhf.data.store import DiskList
from rlhf.errors import InputError, Problems
from rlhf.types import Ints, Json, Purpose, Record, as_turns

T = TypeVar("T")
_NEEDED = {"rl": "prompts", "sft": "replies or text to learn from", "rm": "ranked replies"}


@dataclass(frozen=True)
class Source:
    spec: Dataset
    rows: Iterable[Json] | None = None  # given in memory, in place of a path
    may_overlap: bool = False  # evaluation rows that stay in the training data too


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
    is_given: bool  # evaluation rows from a Python caller
    tally: Tally
    places: range  # of its records among all


@dataclass
class _Summary:
    parts: list[_Part]
    hashes: Ints  # the `question_hashes` of all records, end to end
    starts: Ints  # where each record's start, and where the last ones end
    with_system: Ints  # each record's `hash_with_system`
    has_conversations: bool
    system: str | None
    fingerprint: str
    detail_fingerprint: str


class Corpus:
    """Records before tokenizing, since the chat format can depend on what the data holds.

    Its `fingerprint` changes if the conversations or their split do, but not if a file moves. `detail_fingerprint`
    is of what else is trained or shown, which format 1's leaves out: reasoning, tools, weights and prefills.
    `system` is the system message that all its training records have, if there is one.
    """

    def __init__(self, sources: Sequence[Source], purpose: Purpose, rules: int = RULES) -> None:
        problems, found = Problems(), []
        for source in sources:
            with problems.collect():
                found.append((source, rows_of(source.spec, source.rows, rules)))
        problems.raise_any()
        inputs = [value for source, rows in found for value in (source.spec, source.may_overlap, *rows.inputs)]
        entry = cached(lambda: [purpose, rules, *inputs], partial(_read, found, purpose, rules))
        self._records, self._key, self.rules, summary = entry.items, entry.key, rules, entry.summary
        self._parts, self.has_conversations, self.system = summary.parts, summary.has_conversations, summary.system
        self._hashes, self._starts, self._with_system = summary.hashes, summary.starts, summary.with_system
        self.fingerprint, self.detail_fingerprint = summary.fingerprint, summary.detail_fingerprint

    @property
    def tallies(self) -> list[Tally]:
        return [part.tally for part in self._parts]

    @property
    def columns(self) -> set[str]:
        """The extra columns of all data sets. A record may lack some."""
        return {name for tally in self.tallies for name in tally.columns}

    @cached_property
    def evaluates_on_training_data(self) -> bool:
        """Whether some of the evaluation rows that a caller gave are trained on too."""
        trained = np.concatenate([self._trees[self._training(part)] for part in self._parts])
        return any(np.isin(self._trees[part.places], trained).any() for part in self._parts if part.is_given)

    def split(self, encoder: Encoder[E]) -> tuple[Examples[E], Examples[E]]:
        """The training and the held-out examples. No conversation tree is in both, even across data sets."""
        entry = cached(lambda: [self._key, *encoder.inputs()] if self._key else [None], partial(self._encode, encoder))
        store, (tallies, longest, count), key = entry
        for tally, later in zip(self.tallies, tallies, strict=True):
            tally.add(later)
        train = Examples(store.part(0, count), longest[:count], key and f"{key} train")
        return train, Examples(store.part(count, len(store)), longest[count:], key and f"{key} held out")

    def trained_questions(self) -> list[int]:
        """The hashes of the records that a run on this data trains on."""
        trains = np.zeros(len(self._records), bool)
        trains[np.concatenate([self._training(part) for part in self._parts])] = True
        return np.union1d(self._hashes[np.repeat(trains, np.diff(self._starts))], self._with_system[trains]).tolist()

    def unseen(self, encoder: Encoder[E], trained: Collection[int], whole: Sequence[bool]) -> Examples[E]:
        """The held-out examples, then the others of each data set that counts `whole`, without the `trained` ones."""
        chosen = self._for_evaluation()
        taken = {place for place, _ in chosen}
        others = [(at, n) for n, part in enumerate(self._parts) if whole[n] for at in part.places if at not in taken]
        chosen += [others[position] for position in np.random.default_rng(0).permutation(len(others))]
        chosen = [(place, number) for place, number in chosen if self._identity(place) not in trained]
        examples = Examples[E]()
        for example in encoder.encode_all((self._record(place), self._parts[number].tally) for place, number in chosen):
            examples.store.append(example)
        return examples

    def first_records(self, count: int) -> list[Record]:
        """Of each data set."""
        return [self._record(place) for part in self._parts for place in part.places[:count]]

    def first_examples(self, encoder: Encoder[E], count: int) -> list[E]:
        """Of each data set."""

        def examples(part: _Part) -> Iterator[E]:
            for place in part.places:
                with suppress(LeftOut):
                    yield from encoder(self._record(place), Counter())

        return [example for part in self._parts for example in itertools.islice(examples(part), count)]

    def sample(self, encoder: Encoder[E], count: int) -> Iterator[E]:
        """About `count` of each data set, evenly spread. Nothing is tallied."""
        places = (place for part in self._parts for place in part.places[:: max(1, len(part.places) // count)])
        return encoder.encode_all((self._record(place), Tally("")) for place in places)

    def _record(self, place: int) -> Record:
        record = self._records[int(place)]
        record.among_conversations, record.must_be_complete = self.has_conversations, self.rules > 1
        return record

    def _questions(self, place: int) -> list[int]:
        return self._hashes[self._starts[place] : self._starts[place + 1]].tolist()

    def _identity(self, place: int) -> int:
        """The same question is the same prompt, unless the system messages are what tells the records apart."""
        tree = int(self._trees[place])
        return tree if tree == int(self._with_system[place]) else self._questions(place)[-1]

    @cached_property
    def _trees(self) -> Ints:
        openings = self._hashes[self._starts[:-1]]
        # Open-Assistant's trees are real ones, however large.
        splits = [self.rules > 1 and not part.tally.layout.startswith("oasst") for part in self._parts]
        may_split = np.repeat(splits, [len(part.places) for part in self._parts])
        return trees_of(openings, self._with_system, may_split, self._questions)

    @cached_property
    def _is_held_out(self) -> NDArray[np.bool_]:
        """For each record."""

        def held_by(part: _Part) -> Ints:
            trees = self._trees[part.places]
            if part.spec.use == "eval" and not part.may_overlap:
                return trees
            return held_out_trees(trees, part.spec, balanced=self.rules > 1)

        given = np.repeat([part.is_given for part in self._parts], [len(part.places) for part in self._parts])
        held = np.isin(self._trees, np.concatenate(list(map(held_by, self._parts))))
        if given.any() and not given.all() and held[~given].mean() > 0.5 and self.rules > 1:
            # The caller evaluates on most of the training data, as where all games have one prompt.
            held = np.isin(self._trees, np.concatenate([held_by(part) for part in self._parts if not part.is_given]))
        return held | given

    def _choose(self, part: _Part) -> tuple[Ints, Ints]:
        """The places of its training records, and of those to evaluate on."""
        random, held = np.random.default_rng(part.spec.split_seed), self._is_held_out[part.places]
        evaluated = random.permutation(np.flatnonzero(held & (part.spec.use != "train")))[: part.spec.max_val]
        kept = np.flatnonzero(~held) if part.spec.use != "eval" else np.empty(0, int)
        return part.places.start + _subset(kept, part.spec, random), part.places.start + evaluated

    def _training(self, part: _Part) -> Ints:
        return self._choose(part)[0]

    def _for_evaluation(self) -> list[tuple[int, int]]:
        """Each record's place and the number of its data set. Shuffled, so that any first few are a fair sample."""
        chosen = [(int(place), number) for number, part in enumerate(self._parts) for place in self._choose(part)[1]]
        return [chosen[position] for position in np.random.default_rng(0).permutation(len(chosen))]

    def _encode(self, encoder: Encoder[E], into: DiskList[E]) -> "tuple[list[Tally], array[int], int]":
        """Returns what to add to the tallies, the examples' lengths, and how many of them, from the first, train."""
        tallies, longest = [Tally(part.spec.path) for part in self._parts], array("i")

        def encode(chosen: Iterable[tuple[int, int]]) -> None:
            for example in encoder.encode_all((self._record(place), tallies[number]) for place, number in chosen):
                into.append(example)
                longest.append(max(map(len, sequences_of(example))))

        for number, part in enumerate(self._parts):
            if part.spec.use == "train" and (held := int(self._is_held_out[part.places].sum())):
                tallies[number].leave_out("held out in another data set", held)
            encode((place, number) for place in self._training(part))
        count = len(into)
        encode(self._for_evaluation())
        return tallies, longest, count


def _read(found: list[tuple[Source, Rows]], purpose: Purpose, rules: int, into: DiskList[Record]) -> _Summary:
    parts, has_conversations, digest, problems = [], False, hashlib.sha256(), Problems()
    details, systems, hashes, starts = hashlib.sha256(), set[str](), array("Q"), array("q", [0])
    with_system = array("Q")
    for source, rows in found:
        spec, tally, start = source.spec, Tally(source.spec.path), len(into)
        digest.update(repr([spec.use, spec.val_split, spec.split_seed, spec.fraction, spec.size]).encode())
        with problems.collect():
            for record in as_records(rows.rows, spec, purpose, tally, rules):
                record.dataset = Path(spec.path).stem
                into.append(record)
                hashes.extend(question_hashes(record))
                starts.append(len(hashes))
                with_system.append(hash_with_system(record, hashes[-1]))
                messages = [*record.messages, *(turn for reply in record.replies for turn in as_turns(reply))]
                digest.update("\0".join(message["content"] for message in messages).encode())
                others = [message | {"content": ""} for message in messages]
                details.update(ascii([others, record.prefill, record.tools, record.options]).encode())
                has_conversations |= not record.plain or bool(record.replies)
                if spec.use != "eval" and len(systems) < 2:
                    systems.add(messages[0]["content"] if messages[0]["role"] == "system" else "")
            if not tally.records:
                problems.add(f"{tally}. It holds no {_NEEDED[purpose]}; docs/data.md says what each trainer needs.")
        is_given = spec.use == "eval" and (source.may_overlap or source.rows is not None)
        parts.append(_Part(spec, source.may_overlap, is_given, tally, range(start, len(into))))
    problems.raise_any()
    system = systems.pop() if len(systems) == 1 else ""
    fingerprints = digest.hexdigest()[:16], details.hexdigest()[:16]
    arrays = np.array(hashes), np.array(starts), np.array(with_system)
    return _Summary(parts, *arrays, has_conversations, system or None, *fingerprints)


def _subset(indices: Ints, spec: Dataset, random: np.random.Generator) -> Ints:
    if spec.size and spec.size > len(indices):
        raise InputError(f"{spec.path}: `size` is {spec.size}, but only {len(indices)} records are left to train on.")
    count = spec.size or (spec.fraction and max(1, round(spec.fraction * len(indices))))
    return np.sort(random.permutation(indices)[: int(count)]) if count else indices
