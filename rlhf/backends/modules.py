"""Building blocks for the faster modules that replace a model's own."""

import functools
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


def mix_in(parent: nn.Module, name: str, ours: type[nn.Module], **attributes: object) -> Any:
    """Replaces a module by one of class `ours` that has its state. Its own class stays as a base, for other calls."""
    if isinstance(old := parent.get_submodule(name), ours):
        return old
    vars(new := object.__new__(_mixed(ours, type(old)))).update(vars(old), **attributes)
    if isinstance(wrapper := old.forward, functools.partial) and wrapper.args == (old,):  # gradient checkpointing
        new.forward = functools.partial(wrapper.func, new)
    parent.set_submodule(name, new)
    return new


_mixed: Callable[[type, type], type[nn.Module]] = functools.cache(
    lambda ours, theirs: type(f"Fused{theirs.__name__}", (ours, theirs), {})
)
