"""Lets work that runs out of device memory be done again at a smaller size."""

import gc
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from rlhf.errors import OutOfMemory, brief

log = logging.getLogger(__name__)
Item = TypeVar("Item")
T = TypeVar("T")


def attempt(work: Callable[[], T]) -> T | OutOfMemory:
    """Returns the error instead of raising it, since its traceback would keep the failed work's tensors alive."""
    try:
        return work()
    except torch.OutOfMemoryError as error:
        failure = OutOfMemory(f"The GPU ran out of memory, even for one sequence at a time ({brief(error)}).")
    gc.collect()
    return failure


def report_retry(what: str, smaller: str, on_all_ranks: bool = False) -> None:
    rounding = " Rounding will differ from another run's." if torch.are_deterministic_algorithms_enabled() else ""
    gpu = "A GPU" if on_all_ranks else f"Rank {os.environ['RANK']}'s GPU" if "RANK" in os.environ else "The GPU"
    message = f"{gpu} ran out of memory in {what}, which is done again with {smaller}.{rounding}"
    log.warning(message, extra={"of_one_rank": not on_all_ranks})


def each_batch(
    work: Callable[[Sequence[Item]], T], batches: Iterable[Sequence[Item]], can_split: bool = True
) -> Iterator[tuple[Sequence[Item], T]]:
    """Yields each batch with its result, in order. A batch that does not fit is split in two.

    Passes that all ranks must make together cannot be split, and their failure must end the process.
    """
    for batch in batches:
        if not isinstance(result := attempt(lambda: work(batch)) if can_split else work(batch), OutOfMemory):  # noqa: B023
            yield batch, result
        elif len(batch) == 1:
            raise result
        else:
            report_retry(f"a pass over {len(batch)} sequences", "half of them at a time")
            yield from each_batch(work, (batch[: len(batch) // 2], batch[len(batch) // 2 :]))
