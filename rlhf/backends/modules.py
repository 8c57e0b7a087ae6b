"""Building blocks for the faster modules that replace a model's own."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Repeats = tuple[Tensor, Tensor]  # the first row of each distinct token, and each row's index among those


class PackedWeight(Protocol):
    def apply(self, rows: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """Returns `rows @ weight.T + bias` in `dtype`, without autograd."""


class FunctionCtx(Protocol):
    """Types an autograd function's `ctx`. PyTorch's class of this name does not declare the attributes kept on it."""

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def replace_module(model: nn.Module, name: str, kind: Callable[..., nn.Module], *arguments: object) -> nn.Module:
    """Replaces the module at `name` by `kind(*arguments)`, keeping its parameters and children, and so any ties."""
    old = model.get_submodule(name)
    with torch.device("meta"):
        new = kind(*arguments).train(old.training)
    for key, member in (*old.named_parameters(recurse=False), *old.named_children()):
        setattr(new, key, member)
    model.set_submodule(name, new)
    return new
