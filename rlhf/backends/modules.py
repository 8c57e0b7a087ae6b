"""What a faster module is built from."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Repeats = tuple[Tensor, Tensor]  # one row of each distinct token, and for every row which of those it equals


class PackedWeight(Protocol):
    def apply(self, rows: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """`rows @ weight.T + bias` in `dtype`, with no autograd."""


class FunctionCtx(Protocol):
    """An autograd function's notes. PyTorch's class of this name declares none of what they hold."""

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """The rotary embedding of [tokens, heads, head size], by [tokens, 1, pairs]. Only the start of each head turns."""
    pairs = cos.shape[2]
    first, second = heads[..., :pairs].float(), heads[..., pairs : 2 * pairs].float()
    parts = [first * cos - second * sin, second * cos + first * sin, heads[..., 2 * pairs :]]
    return torch.cat([part.to(dtype) for part in parts], -1)


def replace_module(model: nn.Module, name: str, kind: Callable[..., nn.Module], *arguments: object) -> nn.Module:
    """Puts `kind(*arguments)` at `name`. It takes over the parameters and children, so their names and ties stay."""
    old = model.get_submodule(name)
    with torch.device("meta"):
        new = kind(*arguments).train(old.training)
    for key, member in (*old.named_parameters(recurse=False), *old.named_children()):
        setattr(new, key, member)
    model.set_submodule(name, new)
    return new
