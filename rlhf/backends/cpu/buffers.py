"""A memory pool for large CPU tensors."""

import math
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 1 << 18
_ARENA_BYTES = 1 << 29  # a page that is never touched costs nothing
_ALIGNMENT = 4096


class _Arena:
    """A first-fit allocator, so that sampling and updates end up reusing the same pages."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8).numpy()
        self.allocations: dict[int, int] = {}  # start offset -> end offset

    def allocate(self, size: int) -> np.ndarray | None:
        start = 0
        for taken, end in sorted(self.allocations.copy().items()):
            if start + size <= taken:
                break
            start = end + -end % _ALIGNMENT
        if start + size > len(self.memory):
            return None
        self.allocations[start] = start + size
        block = self.memory[start : start + size]  # lives exactly as long as the tensor storage made from it
        weakref.finalize(block, self.allocations.pop, start)
        return block


_arenas: list[_Arena] = []
_lock = threading.Lock()


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but the memory returns to the pool once the tensor and all its views are gone.

    `malloc` would get fresh memory from the OS, with a page fault for every page. PyTorch already pools GPU memory.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(_allocate(size)).view(dtype).view(shape).detach()


def release_buffers() -> None:
    """Returns each arena to the OS, as soon as no tensor uses it."""
    _arenas.clear()


def _allocate(size: int) -> np.ndarray:
    with _lock:
        while True:
            for arena in _arenas:
                if (block := arena.allocate(size)) is not None:
                    return block
            # Drop the empty arenas: they were too small, and would pile up as sizes grow.
            _arenas[:] = [*(arena for arena in _arenas if arena.allocations), _Arena(max(size, _ARENA_BYTES))]
