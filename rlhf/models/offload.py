"""Lets a frozen model wait in host memory, and visit the device one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rlhf.models.linear import drop_compute_copies
from rlhf.models.tuning import layer_stacks


@contextmanager
def lending(modules: Iterable[nn.Module], convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """While each module runs, its own parameters are converted. So a large model is never converted whole."""
    originals: dict[nn.Module, list[Tensor]] = {}

    def lend(module: nn.Module, *_: object) -> None:
        originals[module] = [parameter.data for parameter in module.parameters(recurse=False)]
        for parameter in module.parameters(recurse=False):
            parameter.data = convert(parameter.data)

    def take_back(module: nn.Module, *_: object) -> None:
        for parameter, original in zip(module.parameters(recurse=False), originals.pop(module), strict=True):
            parameter.data = original
        drop_compute_copies(module)

    owners = [module for module in modules if next(module.parameters(recurse=False), None) is not None]
    hooks = [module.register_forward_pre_hook(lend) for module in owners]
    hooks += [module.register_forward_hook(take_back, always_call=True) for module in owners]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class FrozenModel:
    """A frozen model, and where it stays between uses."""

    def __init__(self, model: nn.Module, device: torch.device, offload: bool) -> None:
        self.model, self.device = model, device
        self._blocks: list[nn.Module] = []
        self._rest: list[nn.Parameter] = []
        if not offload:
            model.to(device)
            return
        self._blocks = [module for stack in layer_stacks(model) for module in stack.modules()]
        in_blocks = {parameter for module in self._blocks for parameter in module.parameters(recurse=False)}
        self._rest = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        model.cpu()
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The embeddings and the head stay on the device for the whole use; the blocks stream through."""
        at_home = [parameter.data for parameter in self._rest]
        for parameter in self._rest:
            parameter.data = self._fetch(parameter.data)
        try:
            with torch.no_grad(), lending(self._blocks, self._fetch):
                yield
        finally:
            for parameter, original in zip(self._rest, at_home, strict=True):
                parameter.data = original
            if self._rest:
                drop_compute_copies(self.model)

    def _fetch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)
