"""Where tensors get their memory: copies to the device, and large CPU buffers that are used again."""

import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 1 << 24

_idle: list[Tensor] = []


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copies from the host without waiting for the GPU."""
    tensor = torch.as_tensor(np.asarray(values)).to(dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. The memory is lent until the tensor and all its views are gone.

    `malloc` would take it fresh from the system, at a fault for every page. PyTorch already recycles a GPU's memory.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _take(size)
    loan = memory.numpy()[:size]  # an array lives exactly as long as the storage that is made from it
    weakref.finalize(loan, _idle.append, memory)
    return torch.from_numpy(loan).view(dtype).view(shape).detach()


def release_idle_buffers() -> None:
    _idle.clear()


def _take(size: int) -> Tensor:
    if fitting := [(len(memory), index) for index, memory in enumerate(_idle) if len(memory) >= size]:
        return _idle.pop(min(fitting)[1])
    release_idle_buffers()  # all are too small, and would pile up as sizes vary
    return torch.empty(size, dtype=torch.uint8)
