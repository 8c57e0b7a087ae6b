"""Counts the bytes of the tensors that are alive on the simulated GPU. A real allocator rounds, and keeps more."""

import contextlib
import weakref
from dataclasses import dataclass
from unittest import mock

from simulated_cuda import device


@dataclass
class LiveBytes:
    now: int = 0
    peak: int = 0

    def add(self, amount):
        self.now += amount
        self.peak = self.peak if device._inside_kernel else max(self.peak, self.now)


@contextlib.contextmanager
def live_bytes():
    live, put = LiveBytes(), device._put

    def counted(tensor, place):
        storage = device._storage(tensor)
        if place == "gpu" and getattr(storage, "_place", None) != "gpu":
            live.add(storage.nbytes())
            storage._release = weakref.finalize(storage, live.add, -storage.nbytes())
        elif place != "gpu" and hasattr(storage, "_release"):  # a copy for the host begins as its source does
            storage._release()
        return put(tensor, place)

    with mock.patch.object(device, "_put", counted):
        yield live
