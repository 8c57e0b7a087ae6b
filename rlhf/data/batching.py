"""Splits sequences into batches and across ranks by token count."""

from collections.abc import Sequence


def by_token_budget(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Groups indices, longest first, into groups of at most `budget` tokens. A longer item gets its own."""
    groups: list[list[int]] = []
    room = 0
    for index in _longest_first(lengths):
        if not groups or lengths[index] > room:
            groups.append([])
            room = budget
        groups[-1].append(index)
        room -= lengths[index]
    return groups


def across_ranks(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Splits indices across ranks so that each gets about the same number of tokens."""
    shards: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in _longest_first(lengths):
        rank = loads.index(min(loads))
        shards[rank].append(index)
        loads[rank] += lengths[index]
    return shards


def micro_batches(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """Returns, for each rank, the indices in each of its micro-batches."""
    return [
        [[shard[i] for i in group] for group in by_token_budget([lengths[i] for i in shard], budget)]
        for shard in across_ranks(lengths, ranks)
    ]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
