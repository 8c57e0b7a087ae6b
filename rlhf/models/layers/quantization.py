"""QLoRA's frozen weights (Dettmers et al. 2023): 4-bit NormalFloat, in blocks of 64 that each have a scale."""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlhf.backends.modules import replace_module
from rlhf.models.structure import block_matmuls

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
        return _state(self.scales, self.out_features, self.in_features, dtype)


def expert_weights(experts: Any, name: str, dtype: torch.dtype) -> Tensor:
    """Dequantizes one stacked weight of a module of experts."""
    shape = experts.quantized_shapes[name]
    state = _state(getattr(experts, f"{name}_scales"), shape[0] * shape[1], shape[2], dtype)
    return bitsandbytes().functional.dequantize_4bit(getattr(experts, name).data.view(-1, 1), state).view(shape)


def _state(scales: Tensor, rows: int, columns: int, dtype: torch.dtype) -> object:
    shape = torch.Size((rows, columns))
    return bitsandbytes().functional.QuantState(scales, shape, blocksize=64, quant_type="nf4", dtype=dtype)


def quantize(body: nn.Module, device: torch.device, compute_dtype: torch.dtype) -> None:
    """Moves and quantizes one of the blocks' weights at a time, so the full-size model is never on `device`."""
    paths = {module: path for path, module in body.named_modules()}
    for path, name in [(paths[module], name) for module, name in block_matmuls(body)]:
        paths.clear()  # so that each old layer is freed when it is replaced
        module: Any = body.get_submodule(path)
        weight = getattr(module, name).detach()
        packed, state = bitsandbytes().functional.quantize_4bit(
            weight.flatten(0, -2).to(device), blocksize=64, quant_type="nf4"
        )
        scales = nn.Parameter(state.absmax, requires_grad=False)
        if isinstance(module, nn.Linear):
            small = cast(QuantizedLinear, _replace(body, path, QuantizedLinear, packed))
            small.scales, small.compute_dtype = scales, compute_dtype
        else:
            setattr(module, name, nn.Parameter(packed.view(len(weight), -1, 1), requires_grad=False))
            setattr(module, f"{name}_scales", scales)
            module.quantized_shapes = {**getattr(module, "quantized_shapes", {}), name: weight.shape}


def dequantize(model: nn.Module) -> None:
    """Restores ordinary weights, on the host."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            weight = layer.dequantized().cpu()
            del layer.scales
            _replace(model, path, nn.Linear, weight)
        for name in vars(layer).get("quantized_shapes", ()):
            getattr(layer, name).data = expert_weights(layer, name, torch.float32).cpu()
            delattr(layer, f"{name}_scales")
        vars(layer).pop("quantized_shapes", None)


@contextmanager
def showing_shapes(model: nn.Module) -> Iterator[None]:
    """Gives quantized experts their full shapes, with no memory behind them, since peft sizes its adapters by those."""
    packed = {}
    for module in model.modules():
        for name, shape in vars(module).get("quantized_shapes", {}).items():
            weight = getattr(module, name)
            packed[weight], weight.data = weight.data, torch.zeros((), device=weight.device).expand(shape)
    try:
        yield
    finally:
        for weight, data in packed.items():
            weight.data = data


def _replace(model: nn.Module, name: str, kind: type[nn.Linear], weight: Tensor) -> nn.Module:
    old = cast(nn.Linear, model.get_submodule(name))
    new = replace_module(model, name, kind, old.in_features, old.out_features, old.bias is not None)
    new.weight = nn.Parameter(weight, requires_grad=False)
    return new
