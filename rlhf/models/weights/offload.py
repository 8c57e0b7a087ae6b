"""Offloads a frozen model to host memory, and loads it onto the device when it is needed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from rlhf.backends import backend_for
from rlhf.models.layers.linear import drop_compute_copies
from rlhf.models.structure import layer_stacks, read_directly


@contextmanager
def converted_per_module(modules: Iterable[nn.Module], convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Converts each module's own parameters only while it runs, so a large model is never converted all at once."""
    originals: dict[nn.Module, list[tuple[nn.Parameter, Tensor]]] = {}

    def own(module: nn.Module) -> list[nn.Parameter]:
        return [weight for part in (module, *read_directly(module)) for weight in part.parameters(recurse=False)]

    def swap_in(module: nn.Module, *_: object) -> None:
        originals[module] = [(parameter, parameter.data) for parameter in own(module)]
        for parameter, original in originals[module]:
            parameter.data = convert(original)

    def restore(module: nn.Module, *_: object) -> None:
        for parameter, original in originals.pop(module):
            parameter.data = original
        drop_compute_copies(module)

    with ExitStack() as hooks:
        for module in filter(own, modules):
            hooks.enter_context(module.register_forward_pre_hook(swap_in))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def move_all_but_blocks(model: nn.Module, device: torch.device) -> None:
    in_blocks = {parameter for stack in layer_stacks(model) for parameter in stack.parameters()}
    for tensor in (*(parameter for parameter in model.parameters() if parameter not in in_blocks), *model.buffers()):
        tensor.data = tensor.data.to(device)


@contextmanager
def streaming_from_disk(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Runs a memory-mapped model on `device`. Blocks that fit stay there until the end, and the rest are streamed."""
    move_all_but_blocks(model, device)
    backend, on_host = backend_for(device), {}
    room = backend.spare_memory() if backend.has_own_memory else 0
    for weight in (weight for stack in layer_stacks(model) for weight in stack.parameters()):
        if (room := room - weight.numel() * dtype.itemsize) >= 0:
            on_host[weight], weight.data = weight.data, weight.data.to(device, dtype)
    try:
        with converted_per_module(model.modules(), lambda weight: weight.to(device, dtype)):
            yield
    finally:
        for weight, original in on_host.items():
            weight.data = original


class FrozenModel:
    """A frozen model that stays on the device, or is offloaded to the host between uses."""

    def __init__(self, model: nn.Module, device: torch.device, offload: bool) -> None:
        self.model, self.device, self.backend = model, device, backend_for(device)
        self._blocks: list[nn.Module] = []
        self._rest: list[nn.Parameter] = []
        if not offload:
            model.to(device)
            return
        self._blocks = [block for stack in layer_stacks(model) for block in stack]
        in_blocks = {parameter for block in self._blocks for parameter in block.parameters()}
        self._rest = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        for parameter in model.parameters():
            parameter.data = self.backend.parked(parameter.data)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Loads the weights onto the device once. Blocks that do not fit are streamed in for each pass."""
        on_host: dict[nn.Parameter, Tensor] = {}

        def load(parameters: Iterable[nn.Parameter]) -> None:
            for parameter in parameters:
                on_host.setdefault(parameter, parameter.data)
                parameter.data = self._fetch(parameter.data)

        try:
            load(self._rest)
            room = self.backend.spare_memory() if self._blocks else 0
            streamed: list[nn.Module] = []
            for block in self._blocks:
                room -= sum(parameter.nbytes for parameter in block.parameters()) + _compute_copy_bytes(block)
                if room >= 0:
                    load(block.parameters())
                else:
                    streamed += block.modules()
            with torch.no_grad(), converted_per_module(streamed, self._fetch):
                yield
        finally:
            for parameter, original in on_host.items():
                parameter.data = original
            if on_host:
                drop_compute_copies(self.model)

    def _fetch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)


def _compute_copy_bytes(block: nn.Module) -> int:
    """Returns an upper bound: each fp32 weight may get a 16-bit copy."""
    return sum(2 * parameter.numel() for parameter in block.parameters() if parameter.dtype == torch.float32)
