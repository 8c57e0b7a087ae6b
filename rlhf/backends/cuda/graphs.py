"""Replays a function of tensors as a CUDA graph, so that the host makes one launch instead of hundreds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

_failed: list[torch.cuda.CUDAGraph] = []  # the host's allocator may still refer to them


class Replay:
    """Pads the inputs to `rows`. Any other tensor that the function reads may change in place, but must not move."""

    def __init__(self, examples: Sequence[Tensor], rows: int) -> None:
        self.inputs = [example.new_zeros(rows, *example.shape[1:]) for example in examples]
        self.outputs: tuple[Tensor, ...] = ()
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        inputs: Sequence[Tensor],
        others: Iterable["Replay"],
        captures: bool,
    ) -> tuple[Tensor, ...]:
        """The graph shares its memory pool with the graphs of `others`, so the outputs are copied out immediately."""
        count = len(inputs[0])
        for fixed, given in zip(self.inputs, inputs, strict=True):
            fixed[:count] = given
        if self.graph:
            self.graph.replay()
            return tuple(output[:count].clone() for output in self.outputs)
        outputs = function(*self.inputs)  # this warm-up compiles and allocates, which a capture must not do
        if captures:
            pool = next((other.graph.pool() for other in others if other.graph), torch.cuda.graph_pool_handle())
            with _capturing(graph := torch.cuda.CUDAGraph(), pool):
                self.outputs = function(*self.inputs)
            self.graph = graph
        return tuple(output[:count] for output in outputs)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capturing runs nothing. Other threads, such as NCCL's watchdog, may use the GPU meanwhile.

    If CUDA rejects a capture, PyTorch leaves its stream, its allocator and its random generator in capture mode.
    """
    try:
        capture = torch.cuda.graph(graph, pool, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            yield
    except torch.AcceleratorError:
        _failed.append(graph)
        generator = torch.cuda.default_generators[device := torch.cuda.current_device()]
        generator.graphsafe_set_state(generator.clone_state())
        with suppress(RuntimeError):  # a newer PyTorch has done this itself
            torch._C._cuda_endAllocateToPool(device, pool)
        raise
