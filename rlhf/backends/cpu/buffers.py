"""Large buffers that are used again."""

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
    """Lends the lowest stretch that is free, so that sampling and updates come to use the same pages."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8).numpy()
        self.loans: dict[int, int] = {}  # from start to end

    def lend(self, size: int) -> np.ndarray | None:
        start = 0
        for taken, end in sorted(self.loans.copy().items()):
            if start + size <= taken:
                break
            start = end + -end % _ALIGNMENT
        if start + size > len(self.memory):
            return None
        self.loans[start] = start + size
        loan = self.memory[start : start + size]  # an array lives exactly as long as the storage that is made from it
        weakref.finalize(loan, self.loans.pop, start)
        return loan


_arenas: list[_Arena] = []
_lock = threading.Lock()


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. The memory is lent until the tensor and all its views are gone.

    `malloc` would take it fresh from the system, at a fault for every page. PyTorch already recycles a GPU's memory.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(_borrow(size)).view(dtype).view(shape).detach()


def release_buffers() -> None:
    """Gives each arena back to the system, as soon as no tensor lies in it."""
    _arenas.clear()


def _borrow(size: int) -> np.ndarray:
    with _lock:
        while True:
            for arena in _arenas:
                if (loan := arena.lend(size)) is not None:
                    return loan
            # Any empty arena was too small, and those would pile up as sizes grow.
            _arenas[:] = [*(arena for arena in _arenas if arena.loans), _Arena(max(size, _ARENA_BYTES))]
