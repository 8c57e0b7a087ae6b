"""Reads, splits and mixes data sets."""

import hashlib
import itertools
import os
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from rlhf.config.datasets import TASK_KEYS, named
from rlhf.config.schema import Dataset
from rlhf.data.cache import cached
from rlhf.data.encoding import E, Encoder, sequences_of
from rlhf.data.examples import Examples
from rlhf.data.parsing.records import RULES, Tally, as_records, rows_of
from rlhf.data.readers.cells import LeftOut
from rlhf.data.readers.rows import Rows
from rlhf.data.splits import hash_with_system, held_out_trees, question_hashes, trees_of
from rlhf.data.store import DiskList
from rlhf.errors import InputError, Problems
from rlhf.types import Ints, Json, Purpose, Record, as_turns, images_of

_NEEDED = {"rl": "prompts", "sft": "replies or text to learn from", "rm": "ranked replies", "kto": "labelled replies"}


@dataclass(frozen=True)
class Source:
    spec: Dataset
    rows: Iterable[Json] | None = None  # given in memory, in place of a path
    may_overlap: bool = False  # evaluation rows that stay in the training data too


@dataclass
class _DatasetSlice:
    spec: Dataset
    may_overlap: bool
    is_given: bool  # evaluation rows from a Python caller
    tally: Tally
    indices: range  # the positions of its records in the corpus


@dataclass
class _Summary:
    parts: list[_DatasetSlice]
    hashes: Ints  # the `question_hashes` of all records, concatenated
    starts: Ints  # each record's offset in `hashes`, and then the total length
    with_system: Ints  # each record's `hash_with_system`
    has_conversations: bool
    system: str | None
    fingerprint: str
    detail_fingerprint: str
    has_images: bool
    image_files: str | None  # their `_stamp`, if there are any


class Corpus:
    """The records before tokenization, which is separate because the chat format can depend on the data.

    `fingerprint` changes if the conversations or their split do, but not if a file moves. `detail_fingerprint` covers
    what checkpoint format 1's fingerprint omits: reasoning, tools, weights and prefills. `system` is the system message
    that all training records share, if there is one.
    """

    def __init__(self, sources: Sequence[Source], purpose: Purpose, rules: int = RULES) -> None:
        self.specs = named([source.spec for source in sources])
        self.shows_datasets = len({spec.name for spec in self.specs}) > 1 or any(each.spec.name for each in sources)
        problems, found = Problems(), []
        for source, spec in zip(sources, self.specs, strict=True):
            # These keys do not change the records, so the cache serves any values of them.
            source = replace(source, spec=spec.model_copy(update=dict.fromkeys(["weight", *TASK_KEYS])))
            with problems.collect():
                found.append((source, rows_of(source.spec, source.rows, rules)))
        problems.raise_any()
        inputs = [value for source, rows in found for value in (source.spec, source.may_overlap, *rows.inputs)]
        read = partial(_read, found, purpose, rules)
        entry = cached(lambda: [purpose, rules, *inputs], read)
        # Only the records say which image files they depend on.
        if entry.summary.image_files and (stamp := _stamp(entry.items)) != entry.summary.image_files:
            found[:] = [(source, rows_of(source.spec, source.rows, rules)) for source, _ in found]
            entry = cached(lambda: [purpose, rules, stamp, *inputs], read)
        self._records, self._key, self.rules, summary = entry.items, entry.key, rules, entry.summary
        self._parts, self.has_conversations, self.system = summary.parts, summary.has_conversations, summary.system
        self._hashes, self._starts, self._with_system = summary.hashes, summary.starts, summary.with_system
        self.fingerprint, self.detail_fingerprint = summary.fingerprint, summary.detail_fingerprint
        self.has_images = summary.has_images

    @property
    def tallies(self) -> list[Tally]:
        return [part.tally for part in self._parts]

    @property
    def columns(self) -> set[str]:
        """The extra columns of all data sets. A record may lack some."""
        return {name for tally in self.tallies for name in tally.columns}

    @property
    def columns_by_dataset(self) -> dict[str, set[str]]:
        columns: dict[str, set[str]] = {}
        for part in self._parts:
            columns.setdefault(str(part.spec.name), set()).update(part.tally.columns)
        return columns

    @cached_property
    def evaluates_on_training_data(self) -> bool:
        """Whether some of the evaluation rows that a caller gave are trained on too."""
        trained = np.concatenate([self._trees[self._training(part)] for part in self._parts])
        return any(np.isin(self._trees[part.indices], trained).any() for part in self._parts if part.is_given)

    def split(self, encoder: Encoder[E]) -> tuple[Examples[E], Examples[E]]:
        """Returns the training and held-out examples. No conversation tree is in both, even across data sets."""
        inputs = partial(encoder.inputs, self.has_images)
        entry = cached(lambda: [self._key, *inputs()] if self._key else [None], partial(self._encode, encoder))
        store, (tallies, longest, origins, count), key = entry
        for tally, later in zip(self.tallies, tallies, strict=True):
            tally.add(later)

        def examples(start: int, stop: int, name: str) -> Examples[E]:
            own = store.part(start, stop), longest[start:stop], key and f"{key} {name}", origins[start:stop]
            return Examples(*own, self.specs, self.shows_datasets)

        return examples(0, count, "train"), examples(count, len(store), "held out")

    def trained_questions(self) -> list[int]:
        """Returns the hashes of the records that a run on this data trains on."""
        trains = np.zeros(len(self._records), bool)
        trains[np.concatenate([self._training(part) for part in self._parts])] = True
        return np.union1d(self._hashes[np.repeat(trains, np.diff(self._starts))], self._with_system[trains]).tolist()

    def unseen(self, encoder: Encoder[E], trained: Collection[int], use_all: Sequence[bool]) -> Examples[E]:
        """Returns the held-out examples, then the rest of each data set flagged in `use_all`, minus any `trained`."""
        chosen = self._for_evaluation()
        taken = {index for index, _ in chosen}
        others = [(at, n) for n, part in enumerate(self._parts) if use_all[n] for at in part.indices if at not in taken]
        chosen += [others[position] for position in np.random.default_rng(0).permutation(len(others))]
        chosen = [(index, number) for index, number in chosen if self._identity(index) not in trained]
        examples = Examples[E](specs=self.specs, shows_datasets=self.shows_datasets)
        for example, number in self._encoded(encoder, chosen, self.tallies):
            examples.store.append(example)
            examples.origins.append(number)
        return examples

    def first_records(self, count: int) -> list[Record]:
        """Returns the first `count` records of each data set."""
        return [self._record(index) for part in self._parts for index in part.indices[:count]]

    def first_examples(self, encoder: Encoder[E], count: int) -> list[E]:
        """Returns the first `count` examples of each data set."""

        def examples(part: _DatasetSlice) -> Iterator[E]:
            for index in part.indices:
                with suppress(LeftOut):
                    yield from encoder(self._record(index), Counter())

        return [example for part in self._parts for example in itertools.islice(examples(part), count)]

    def sample(self, encoder: Encoder[E], count: int) -> Iterator[E]:
        """Yields about `count` evenly spaced examples from each data set, without updating the tallies."""
        indices = (index for part in self._parts for index in part.indices[:: max(1, len(part.indices) // count)])
        return (example for example, _ in encoder.encode_all((self._record(index), Tally("")) for index in indices))

    def _encoded(
        self, encoder: Encoder[E], chosen: Iterable[tuple[int, int]], tallies: Sequence[Tally]
    ) -> Iterator[tuple[E, int]]:
        """Takes (record index, data set index) pairs, and yields each example with its data set's index."""
        numbers = {id(tally): number for number, tally in enumerate(tallies)}
        for example, tally in encoder.encode_all((self._record(index), tallies[number]) for index, number in chosen):
            yield example, numbers[id(tally)]

    def _record(self, index: int) -> Record:
        record = self._records[int(index)]
        record.among_conversations, record.must_be_complete = self.has_conversations, self.rules > 1
        return record

    def _questions(self, index: int) -> list[int]:
        return self._hashes[self._starts[index] : self._starts[index + 1]].tolist()

    def _identity(self, index: int) -> int:
        """Identifies a prompt by its user messages, and by its system message too if the split used that."""
        tree = int(self._trees[index])
        return tree if tree == int(self._with_system[index]) else self._questions(index)[-1]

    @cached_property
    def _trees(self) -> Ints:
        openings = self._hashes[self._starts[:-1]]
        # Open-Assistant's trees are real conversations, so they are never split, however large.
        splits = [self.rules > 1 and not part.tally.layout.startswith("oasst") for part in self._parts]
        may_split = np.repeat(splits, [len(part.indices) for part in self._parts])
        return trees_of(openings, self._with_system, may_split, self._questions)

    @cached_property
    def _is_held_out(self) -> NDArray[np.bool_]:
        def held_by(part: _DatasetSlice) -> Ints:
            trees = self._trees[part.indices]
            if part.spec.use == "eval" and not part.may_overlap:
                return trees
            return held_out_trees(trees, part.spec, balanced=self.rules > 1)

        given = np.repeat([part.is_given for part in self._parts], [len(part.indices) for part in self._parts])
        held = np.isin(self._trees, np.concatenate(list(map(held_by, self._parts))))
        if given.any() and not given.all() and held[~given].mean() > 0.5 and self.rules > 1:
            # The caller evaluates on most of the training data, as where all games have one prompt.
            held = np.isin(self._trees, np.concatenate([held_by(part) for part in self._parts if not part.is_given]))
        return held | given

    def _choose(self, part: _DatasetSlice) -> tuple[Ints, Ints]:
        """Returns the indices of a data set's training records, and of its evaluation records."""
        random, held = np.random.default_rng(part.spec.split_seed), self._is_held_out[part.indices]
        evaluated = random.permutation(np.flatnonzero(held & (part.spec.use != "train")))[: part.spec.max_val]
        kept = np.flatnonzero(~held) if part.spec.use != "eval" else np.empty(0, int)
        return part.indices.start + _subset(kept, part.spec, random), part.indices.start + evaluated

    def _training(self, part: _DatasetSlice) -> Ints:
        return self._choose(part)[0]

    def _for_evaluation(self) -> list[tuple[int, int]]:
        """Returns (record index, data set index) pairs, shuffled so that any prefix is a fair sample."""
        chosen = [(int(index), number) for number, part in enumerate(self._parts) for index in self._choose(part)[1]]
        return [chosen[position] for position in np.random.default_rng(0).permutation(len(chosen))]

    def _encode(self, encoder: Encoder[E], into: DiskList[E]) -> "tuple[list[Tally], array[int], array[int], int]":
        """Returns the tally updates, the examples' lengths and data sets, and how many train, which come first."""
        tallies, longest, origins = [Tally(part.spec.path) for part in self._parts], array("i"), array("i")

        def encode(chosen: Iterable[tuple[int, int]]) -> None:
            for example, number in self._encoded(encoder, chosen, tallies):
                into.append(example)
                origins.append(number)
                longest.append(max(map(len, sequences_of(example))))

        for number, part in enumerate(self._parts):
            if part.spec.use == "train" and (held := int(self._is_held_out[part.indices].sum())):
                tallies[number].leave_out("held out in another data set", held)
            encode((index, number) for index in self._training(part))
        count = len(into)
        encode(self._for_evaluation())
        return tallies, longest, origins, count


def _read(found: list[tuple[Source, Rows]], purpose: Purpose, rules: int, into: DiskList[Record]) -> _Summary:
    parts, has_conversations, digest, problems = [], False, hashlib.sha256(), Problems()
    details, systems, hashes, starts = hashlib.sha256(), set[str](), array("Q"), array("q", [0])
    with_system, has_images, has_files = array("Q"), False, False
    for source, rows in found:
        spec, tally, start = source.spec, Tally(source.spec.path), len(into)
        digest.update(repr([spec.use, spec.val_split, spec.split_seed, spec.fraction, spec.size]).encode())
        with problems.collect():
            for record in as_records(rows.rows, spec, purpose, tally, rules):
                record.dataset = str(spec.name)
                into.append(record)
                hashes.extend(question_hashes(record))
                starts.append(len(hashes))
                with_system.append(hash_with_system(record, hashes[-1]))
                messages = [*record.messages, *(turn for reply in record.replies for turn in as_turns(reply))]
                digest.update("\0".join(message["content"] for message in messages).encode())
                others = [message | {"content": ""} for message in messages]
                details.update(ascii([others, record.prefill, record.tools, record.options]).encode())
                details.update(bytes(record.labels))
                if images := images_of(messages):
                    has_images, has_files = True, has_files or any(isinstance(each.source, str) for each in images)
                has_conversations |= not record.plain or bool(record.replies)
                if spec.use != "eval" and len(systems) < 2:
                    systems.add(messages[0]["content"] if messages[0]["role"] == "system" else "")
            if not tally.records:
                problems.add(f"{tally}. It holds no {_NEEDED[purpose]}; docs/data.md says what each trainer needs.")
        is_given = spec.use == "eval" and (source.may_overlap or source.rows is not None)
        parts.append(_DatasetSlice(spec, source.may_overlap, is_given, tally, range(start, len(into))))
    problems.raise_any()
    system = systems.pop() if len(systems) == 1 else ""
    fingerprints = digest.hexdigest()[:16], details.hexdigest()[:16]
    arrays = np.array(hashes), np.array(starts), np.array(with_system)
    stamp = _stamp(into) if has_files else None
    return _Summary(parts, *arrays, has_conversations, system or None, *fingerprints, has_images, stamp)


def _stamp(records: Iterable[Record]) -> str:
    """Hashes the size and time of each image file, which is far faster than hashing its content again."""
    digest = hashlib.sha256()
    for path in (image.source for record in records for image in record.images if isinstance(image.source, str)):
        with suppress(OSError, ValueError):
            status = os.stat(path)
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        digest.update(b";")
    return digest.hexdigest()


def _subset(indices: Ints, spec: Dataset, random: np.random.Generator) -> Ints:
    if spec.size and spec.size > len(indices):
        raise InputError(f"{spec.path}: `size` is {spec.size}, but only {len(indices)} records are left to train on.")
    count = spec.size or (spec.fraction and max(1, round(spec.fraction * len(indices))))
    return np.sort(random.permutation(indices)[: int(count)]) if count else indices
