"""Device backends. Each module named after a device type defines `BACKEND`, a subclass of `Backend`."""

import functools
import importlib
import importlib.util

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rlhf.backends.base import Backend
from rlhf.errors import InputError


@functools.cache
def backend_for(device: torch.device | None = None) -> Backend:
    """Returns the backend for a device, by default this process's. A device with no module gets plain PyTorch."""
    device = device or default_device()
    return (_backend_class(device) or Backend)(device)


def default_device() -> torch.device:
    """Returns the accelerator if it has a backend, and otherwise the CPU."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found if found and _backend_class(found) else torch.device("cpu")


def claim_device(local_rank: int) -> torch.device:
    if (device := default_device()).type == "cpu":
        return device
    if local_rank >= (count := torch.accelerator.device_count()):
        raise InputError(f"This host has {count} GPUs for more ranks. Lower --num_processes.")
    torch.accelerator.set_device_index(local_rank)
    return torch.device(device.type, local_rank)


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    return backend_for(device).upload(values, dtype)


def _backend_class(device: torch.device) -> type[Backend] | None:
    name = f"{__name__}.{device.type}"
    return importlib.import_module(name).BACKEND if importlib.util.find_spec(name) else None
