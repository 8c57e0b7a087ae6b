"""The ranks of a run, and the collective operations between them. One process is a world of size 1."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist

from rlhf.backends import backend_for, claim_device
from rlhf.errors import RunError, ToolkitError, brief, explain_file_errors

T = TypeVar("T")


class World:
    def __init__(self, device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        self.device, self.backend = device, backend_for(device)
        self.rank = dist.get_rank() if group else 0
        self.size = dist.get_world_size() if group else 1
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if group else 1
        self._group = group

    @classmethod
    def join(cls, timeout: float = 3600) -> Self:
        """Joins the ranks that a launcher started, if there is one."""
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        device = claim_device(max(local_rank, 0))
        if local_rank < 0 or "WORLD_SIZE" not in os.environ:
            return cls(device)
        limit = timedelta(seconds=timeout)
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device), timeout=limit)
        # Python objects travel over gloo, so that they never wait on a GPU's queue.
        return cls(device, dist.new_group(backend="gloo", timeout=limit))

    def twin(self, timeout: float) -> Self:
        """Returns the same ranks with a new process group, for use in another thread. Every rank must call this."""
        return type(self)(
            self.device, self._group and dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and returns all results. If it fails on one rank, every rank raises that error."""
        work = explain_file_errors()(work)
        if self.size == 1:
            return [work()]
        try:
            outcome: tuple[Any, ToolkitError | None] = (work(), None)
        except ToolkitError as error:
            outcome = (None, error)
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure:
                failure.on_all_ranks = True
                raise failure
        return [result for result, _ in outcomes]

    def locally(self, work: Callable[[], T]) -> T:
        """Like `each`, but the result stays on its rank."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        results: list[Any] = self.each(lambda: work() if self.is_main else None)
        return results[0]

    def on_main_while(self, work: Callable[[], T], stream: Iterator[object]) -> T:
        """Like `on_main`, for work that reads a collective `stream`. Every rank drains it, even after a failure."""

        def both() -> T | None:
            try:
                return work() if self.is_main else None
            finally:
                deque(stream, maxlen=0)

        return cast(T, self.each(both)[0])

    def share(self, items: Sequence[T]) -> list[T]:
        """Returns this rank's shard of a list that every rank has."""
        return list(items[self.rank :: self.size])

    def collect(self, share: Sequence[T]) -> list[T]:
        """Undoes `share`: returns the full list, in its original order, on every rank."""
        shares = self.gather(share)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def padding_passes(self, count: int) -> int:
        """How many dummy passes this rank must add to its `count`, to make as many as the busiest rank."""
        return max(self.gather(count)) - count

    def subgroup(self, partition: Sequence[Sequence[int]], timeout: float) -> dist.ProcessGroup:
        """Returns this rank's group in `partition`, for tensors on the device. Every rank must call this."""
        groups = [dist.new_group(list(ranks), timedelta(seconds=timeout)) for ranks in partition]
        return next((group for group, ranks in zip(groups, partition, strict=True) if self.rank in ranks), groups[0])

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def send_to_main(self, data: bytes) -> None:
        dist.send_object_list([data], 0, group=self._group)

    def receive_from(self, rank: int) -> bytes:
        dist.recv_object_list(received := [b""], rank, group=self._group)
        return received[0]

    def broadcast_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites a host tensor with rank 0's values."""
        if self.size > 1:
            dist.broadcast(tensor, src=0, group=self._group)
        return tensor


def is_sharded(weight: torch.Tensor) -> bool:
    """Whether ZeRO-3 shards the weight, so that it is gathered only while its module runs."""
    return hasattr(weight, "ds_id")


@contextmanager
def explain_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise RunError(
            "Lost contact with another rank: it was killed (often for lack of memory), the network failed, or it was "
            f"silent for longer than `train.timeout`. Continue with --train.resume true. ({brief(error)})"
        ) from error


def full_weight(weight: torch.Tensor) -> torch.Tensor:
    """Returns the full weight. If it is sharded, every rank must call this."""
    return weight.fetch() if hasattr(weight, "fetch") and not weight.numel() else weight.detach()


def gathers_weights(model: torch.nn.Module) -> bool:
    """Whether each forward pass gathers weights, so that all ranks must make equally many passes."""
    return any(hasattr(weight, "fetch") and not weight.numel() for weight in model.parameters())


def all_gather(part: torch.Tensor, group: dist.ProcessGroup | None = None) -> list[torch.Tensor]:
    """Returns every rank's `part`. All must have the same shape."""
    parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part.contiguous(), group=group)
    return parts
