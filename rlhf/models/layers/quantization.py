"""QLoRA's frozen weights (Dettmers et al. 2023): 4-bit NormalFloat, in blocks of 64 that each have a scale."""

import functools
import importlib
import importlib.util
import logging
import sys
from types import ModuleType
from typing import cast

import torch
from torch import Tensor, nn

from rlhf.backends.modules import replace_module

BYTES_PER_WEIGHT = 1 / 2 + 4 / 64


def can_quantize() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


@functools.cache
def bitsandbytes() -> ModuleType:
    """Imports bitsandbytes safely: on some CPUs it would fetch and run a Hub kernel, for a layout we do not use."""
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], log.disabled = cast(ModuleType, None), True
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        log.disabled = False


def import_peft() -> ModuleType:
    """peft imports bitsandbytes if it is installed, so our guarded import must come first."""
    if can_quantize():
        bitsandbytes()
    return importlib.import_module("peft")


class QuantizedLinear(nn.Linear):
    """Replaces bitsandbytes' layer, which on a CPU repacks itself in evaluation mode and then gives wrong gradients."""

    scales: nn.Parameter  # not a buffer, so that the reference model shares it along with the weight
    compute_dtype: torch.dtype

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features).to(self.compute_dtype)
        result = bitsandbytes().matmul_4bit(rows, self.weight, self._state(self.compute_dtype)).to(inputs.dtype)
        return (result if self.bias is None else result + self.bias).view(*inputs.shape[:-1], -1)

    def dequantized(self) -> Tensor:
        return bitsandbytes().functional.dequantize_4bit(self.weight.data, self._state(torch.float32))

    def _state(self, dtype: torch.dtype) -> object:
        shape = torch.Size((self.out_features, self.in_features))
        return bitsandbytes().functional.QuantState(self.scales, shape, blocksize=64, quant_type="nf4", dtype=dtype)


def quantize(blocks: nn.Module, device: torch.device, compute_dtype: torch.dtype) -> None:
    """Moves and quantizes one linear layer at a time, so the full-size model is never on `device`."""
    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            packed, state = bitsandbytes().functional.quantize_4bit(
                layer.weight.detach().to(device), blocksize=64, quant_type="nf4"
            )
            small = cast(QuantizedLinear, _replace(blocks, name, QuantizedLinear, packed))
            small.scales, small.compute_dtype = nn.Parameter(state.absmax, requires_grad=False), compute_dtype


def dequantize(model: nn.Module) -> None:
    """Restores ordinary linear layers, on the host, with the dequantized weights."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            weight = layer.dequantized().cpu()
            del layer.scales
            _replace(model, name, nn.Linear, weight)


def _replace(model: nn.Module, name: str, kind: type[nn.Linear], weight: Tensor) -> nn.Module:
    old = cast(nn.Linear, model.get_submodule(name))
    new = replace_module(model, name, kind, old.in_features, old.out_features, old.bias is not None)
    new.weight = nn.Parameter(weight, requires_grad=False)
    return new
