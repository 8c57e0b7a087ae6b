"""A stand-in for CUDA graphs.

As on a GPU, a capture changes no tensor and may not wait for the device or copy from the host. A replay runs no Python:
only the recorded operations, with their recorded shapes and numbers, on the recorded memory, which must still exist.
"""

import contextlib
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from simulated_cuda.device import DeviceFault, _as_host, _note, _place, _storage, _tensors, _where, counting


class _Memory:
    def __init__(self, storage, is_own):
        self.storage, self.address, self.is_own = weakref.ref(storage), storage.data_ptr(), is_own
        self.where = _where()


@dataclass
class _View:
    memory: _Memory
    dtype: torch.dtype
    layout: tuple

    def of(self, storage):
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


@contextlib.contextmanager
def _unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.memories, self.before = [], {}, {}

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        with _unobserved():
            inputs = tree_map_only(Tensor, self._read, (args, kwargs))
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
            written = (named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write)
            for storage in map(_storage, _tensors(written)):
                if (memory := self._memory(storage)) and not memory.is_own and memory not in self.before:
                    self.before[memory] = storage.clone()
        result = func(*args, **kwargs)
        with _unobserved():
            made = [self._memory(s) is None and self._note(s, True) for s in map(_storage, _tensors([result]))]
        self.calls.append((func, inputs, made))
        return result

    def _memory(self, storage):
        memory = self.memories.get(id(storage))
        return memory if memory and memory.storage() is storage else None

    def _note(self, storage, is_own):
        self.memories[id(storage)] = memory = _Memory(storage, is_own)
        return memory

    def _read(self, tensor):
        storage = _storage(tensor)
        if not self._memory(storage) and _place(tensor) != "gpu" and not tensor.ndim:
            return tensor.clone()  # a number from the host is built into the graph
        memory = self._memory(storage) or self._note(storage, False)
        return _View(memory, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))


class CUDAGraph:
    calls = None

    def pool(self):
        return 0, 1

    def replay(self):
        _note("launches", "graph")
        made = {}

        def find(view):
            memory = view.memory
            storage = made[memory] if memory.is_own else memory.storage()
            if not memory.is_own and (storage is None or storage.data_ptr() != memory.address):
                raise DeviceFault(f"a graph reads a tensor that was freed or moved after its capture at {memory.where}")
            return view.of(storage)

        with _unobserved(), _as_host():
            for func, inputs, outputs in self.calls:
                args, kwargs = tree_map_only(_View, find, inputs)
                for memory, tensor in zip(outputs, _tensors([func(*args, **kwargs)]), strict=True):
                    if memory:
                        made[memory] = _storage(tensor)
            for memory, storage in made.items():
                if (held := memory.storage()) is not None:
                    held.copy_(storage)


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    _note("syncs", f"{_where()} capture")
    _note("launches", "capture")
    with counting() as tally, _Recorder() as recorder:
        yield
    if faults := [*tally.syncs, *tally.moved]:
        raise DeviceFault(f"a graph was being captured during {', '.join(faults)}")
    with _unobserved():
        for memory, content in recorder.before.items():
            if (storage := memory.storage()) is not None:
                storage.copy_(content)
        for memory in recorder.memories.values():
            if memory.is_own and (storage := memory.storage()) is not None:
                storage.fill_(255)  # NaN, until the first replay
    cuda_graph.calls = recorder.calls


PATCHES = {torch.cuda: {"CUDAGraph": CUDAGraph, "graph": graph, "graph_pool_handle": lambda: (0, 1)}}
