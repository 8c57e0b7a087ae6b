"""GELU by our own CPU kernel, which shares one exponential between the curve and its slope."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from rlhf.models.native import library


class FastGELU(GELUActivation):
    def forward(self, inputs: Tensor) -> Tensor:
        return _GELU.apply(inputs.contiguous()) if library.takes(inputs, bf16_too=True) else super().forward(inputs)


class _GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return _run(inputs, None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _run(ctx.saved_tensors[0], upstream.contiguous())


def _run(inputs: Tensor, upstream: Tensor | None) -> Tensor:
    results = torch.empty_like(inputs)
    library.call("gelu", inputs.view(-1), None if upstream is None else upstream.view(-1), results.view(-1))
    return results


def use_fast_gelu(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is GELUActivation:
            module.__class__ = FastGELU
