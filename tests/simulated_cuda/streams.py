"""Streams and events, for FSDP2 and a pipeline's timer. The simulated device does all its work at once."""

import contextlib
import time
import types

import torch
from torch.distributed import device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_init, _fsdp_param_group, _fsdp_state

from simulated_cuda.device import GPU, _note, _where


class Event:
    def __init__(self, *_, **__):
        pass

    def record(self, *_):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)

    def query(self):
        return True

    def synchronize(self):
        _note("waits", _where())

    wait = __init__


_CUDA = types.SimpleNamespace(
    Event=Event,
    Stream=torch.cpu.Stream,
    current_stream=torch.cpu.current_stream,
    stream=lambda _: contextlib.nullcontext(),
    current_device=lambda: GPU.index,
    is_initialized=lambda: True,
    is_available=lambda: False,
)
PATCHES = {torch.cuda: {name: getattr(_CUDA, name) for name in ("Event", "current_stream", "stream")}} | {
    module: {"_get_device_handle": lambda _="cuda": _CUDA}
    for module in (device_mesh, _fsdp_collectives, _fsdp_init, _fsdp_param_group, _fsdp_state)
}
