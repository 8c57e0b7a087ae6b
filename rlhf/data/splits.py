"""Chooses the held-out records by hashing their text, so that every trainer holds out the same ones."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from rlhf.config.schema import Dataset
from rlhf.types import Ints, Record, as_turns, images_of

_LARGEST_TREE = 16  # a larger group with one opening only shares a preamble, such as few-shot examples


def question_hashes(record: Record) -> list[int]:
    """Returns the hash of the first user message, of the first two, and so on.

    The first image comes before them all, so that a held-out picture was not trained on with another question.
    """
    questions = [message["content"].strip() for message in record.messages if message["role"] == "user"]
    if images := images_of(record.messages):
        questions = [images[0].digest, "".join([*questions[:1], *(each.digest for each in images)]), *questions[1:]]
    first = "0:" + ("".join(questions[:1]) or as_turns(record.replies[0])[0]["content"])
    texts = itertools.accumulate([first, *questions[1:]], lambda before, question: f"{_hash(before)}:{question}")
    return list(map(_hash, texts))


def hash_with_system(record: Record, questions: int) -> int:
    """Hashes the system messages together with `questions`, the last of the record's `question_hashes`."""
    system = "".join(message["content"].strip() for message in record.messages if message["role"] == "system")
    return _hash(f"{questions}|{system}") if system else questions


def trees_of(openings: Ints, with_system: Ints, may_split: Ints, questions_at: Callable[[int], list[int]]) -> Ints:
    """Returns a tree id for each record. Records with the same id must stay on the same side of the split.

    The id is the hash of the opening message. If many records share that, they are separated by their later questions,
    and then by their system messages if there are many different ones, as when each holds a document.
    """
    trees = openings.copy()
    _, inverse, sizes = np.unique(openings, return_inverse=True, return_counts=True)
    crowded = {int(at): questions_at(int(at)) for at in np.flatnonzero((sizes[inverse] > _LARGEST_TREE) & may_split)}
    for depth in itertools.count(1):
        members = defaultdict(list)
        for index, hashes in crowded.items():
            if depth < len(hashes):
                trees[index] = hashes[depth]
                members[hashes[depth]].append(index)
        crowded = {index: crowded[index] for group in members.values() if len(group) > _LARGEST_TREE for index in group}
        if not crowded:
            break
    distinct, systems = np.unique(np.unique([trees, with_system], axis=1)[0], return_counts=True)
    has_many = np.isin(trees, distinct[systems > _LARGEST_TREE]) & may_split
    for index in np.flatnonzero(has_many).tolist():
        if trees[index] == questions_at(index)[-1]:
            trees[index] = with_system[index]
    return trees


def held_out_trees(trees: Ints, spec: Dataset, balanced: bool) -> Ints:
    """Returns one data set's held-out trees. `balanced` keeps the fraction near `val_split` if hashing misses it."""
    distinct, sizes = np.unique(trees, return_counts=True)
    if spec.use != "both" or not spec.val_split:
        return distinct[:0]
    most = len(distinct) - 1
    if balanced:
        distinct = distinct[sizes <= max(_LARGEST_TREE, 2 * spec.val_split * len(trees))]
    # Multiplying by an odd number shuffles 64-bit hashes.
    quantiles = distinct * np.uint64((1 + 2 * spec.split_seed * 0x9E3779B97F4A7C15) % 2**64) / 2.0**64
    count = int((quantiles < spec.val_split).sum())
    if spec.val_split * len(distinct) > max(4, 4 * count) and balanced:
        # The data came from the training part of an earlier split, so it has none of the lowest hashes.
        count = round(spec.val_split * len(distinct))
    return distinct[np.argsort(quantiles)[: min(max(count, 1), most)]]


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
