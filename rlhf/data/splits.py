"""Which records are held out. It goes by their text, so that every trainer holds out the same ones."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from rlhf.config.schema import Dataset
from rlhf.types import Ints, Record, as_turns

_LARGEST_TREE = 16  # more records than this that start alike share a preamble, such as few-shot examples


def question_hashes(record: Record) -> list[int]:
    """Of its first user message, of its first two, and so on."""
    questions = [message["content"].strip() for message in record.messages if message["role"] == "user"]
    first = "0:" + ("".join(questions[:1]) or as_turns(record.replies[0])[0]["content"])
    texts = itertools.accumulate([first, *questions[1:]], lambda before, question: f"{_hash(before)}:{question}")
    return list(map(_hash, texts))


def hash_with_system(record: Record, questions: int) -> int:
    """Of its system messages too. `questions` is the last of its `question_hashes`."""
    system = "".join(message["content"].strip() for message in record.messages if message["role"] == "system")
    return _hash(f"{questions}|{system}") if system else questions


def trees_of(openings: Ints, with_system: Ints, may_split: Ints, questions_at: Callable[[int], list[int]]) -> Ints:
    """A hash for each record, which those that must stay together share.

    That is the hash of the opening, unless many records share it: those are told apart by their later questions,
    and then by their system messages if they have many, as where each holds a document.
    """
    trees = openings.copy()
    _, inverse, sizes = np.unique(openings, return_inverse=True, return_counts=True)
    crowded = {int(at): questions_at(int(at)) for at in np.flatnonzero((sizes[inverse] > _LARGEST_TREE) & may_split)}
    for depth in itertools.count(1):
        members = defaultdict(list)
        for place, hashes in crowded.items():
            if depth < len(hashes):
                trees[place] = hashes[depth]
                members[hashes[depth]].append(place)
        crowded = {
            place: crowded[place] for places in members.values() if len(places) > _LARGEST_TREE for place in places
        }
        if not crowded:
            break
    distinct, systems = np.unique(np.unique([trees, with_system], axis=1)[0], return_counts=True)
    has_many = np.isin(trees, distinct[systems > _LARGEST_TREE]) & may_split
    for place in np.flatnonzero(has_many).tolist():
        if trees[place] == questions_at(place)[-1]:
            trees[place] = with_system[place]
    return trees


def held_out_trees(trees: Ints, spec: Dataset, balanced: bool) -> Ints:
    """Of one data set. If `balanced`, the share is kept near `val_split` where the hashes alone would miss it."""
    distinct, sizes = np.unique(trees, return_counts=True)
    if spec.use != "both" or not spec.val_split:
        return distinct[:0]
    most = len(distinct) - 1
    if balanced:
        distinct = distinct[sizes <= max(_LARGEST_TREE, 2 * spec.val_split * len(trees))]
    # Multiplying by an odd number shuffles 64-bit hashes.
    places = distinct * np.uint64((1 + 2 * spec.split_seed * 0x9E3779B97F4A7C15) % 2**64) / 2.0**64
    count = int((places < spec.val_split).sum())
    if spec.val_split * len(distinct) > max(4, 4 * count) and balanced:
        # It was made from the training part of an earlier split, which has none of the lowest hashes.
        count = round(spec.val_split * len(distinct))
    return distinct[np.argsort(places)[: min(max(count, 1), most)]]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
