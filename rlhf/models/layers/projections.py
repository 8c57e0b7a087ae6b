"""Applies several linear layers to one input on a GPU, with their LoRA adapters, and concatenates the outputs.

A module lists such groups of its children in `projections`. While sampling, each group is one merged matrix.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlhf.backends import backend_for
from rlhf.backends.modules import FunctionCtx
from rlhf.models.layers.linear import MixedLinear

MERGED_SHARE = 1 / 5  # of the device's memory. A larger model decodes with its adapters unmerged.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def project(layers: Sequence[Any], inputs: Tensor) -> Tensor:
    """`inputs` is [tokens, size]. The result has the same dtype."""
    bases = list(map(_base, layers))
    if not _can_bypass(layers) or any(base.compute_copy.dtype != inputs.dtype for base in bases):
        # With fp32 adapters, an fp32 input makes peft add their update in fp32.
        adapters = (weight for layer in layers if _is_adapted(layer) for weight in layer.lora_A.parameters())
        rows = inputs.to(next(adapters, inputs).dtype)[None]
        return _joined([layer(rows).squeeze(0).to(inputs.dtype) for layer in layers], 1)
    if (copy := bases[0].compute_copy).is_merged:
        outputs = F.linear(inputs, copy.merged)
    else:
        # The base's matmul adds to the update in fp32. Added to a 16-bit output, a small update would round away.
        update = _update(layers, inputs) if any(map(_is_adapted, layers)) else None
        outputs = _Projection.apply(inputs, update, bases, *(base.weight for base in bases))
    if bases[0].bias is None:
        return outputs
    return outputs + _joined([base.bias for base in bases], 0).to(outputs.dtype)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, inputs: Tensor, outputs: Tensor | None, bases: list[Any], *weights: Tensor) -> Tensor:
        ctx.bases, ctx.widths, adds = bases, [len(weight) for weight in weights], outputs is not None
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[3:]) else None)
        if outputs is None:
            outputs = inputs.new_empty(len(inputs), sum(ctx.widths))
        else:
            ctx.mark_dirty(outputs)
        for base, part in zip(bases, outputs.split(ctx.widths, 1), strict=True):
            part.addmm_(inputs, base.matrix().t(), beta=int(adds))
        return outputs

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), pairs = ctx.saved_tensors, list(zip(ctx.bases, gradient.split(ctx.widths, 1), strict=True))
        grad_inputs: Tensor | None = None
        for base, part in pairs if ctx.needs_input_grad[0] else ():
            grad_inputs = part @ base.matrix() if grad_inputs is None else grad_inputs.addmm_(part, base.matrix())
        grad_weights = (
            base.weight_gradient(part.t(), inputs) if is_needed else None
            for (base, part), is_needed in zip(pairs, ctx.needs_input_grad[3:], strict=True)
        )
        return grad_inputs, gradient if ctx.needs_input_grad[1] else None, None, *grad_weights


def _update(layers: Sequence[Any], inputs: Tensor) -> Tensor:
    """All the adapters' outputs, in two matmuls."""
    downs, ups = zip(*map(_factors, layers), strict=True)
    down, up = _joined(downs, 0), torch.block_diag(*ups) if len(ups) > 1 else ups[0]
    return F.linear(F.linear(inputs, down.to(inputs.dtype)), up.to(inputs.dtype))


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Returns LoRA's A, and its B times the scale. Without an adapter, their rank is 0."""
    if not _is_adapted(layer):
        outputs, inputs = layer.weight.shape
        return layer.weight.new_empty(0, inputs), layer.weight.new_empty(outputs, 0)
    (name,) = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]


@contextmanager
def merging(model: nn.Module) -> Iterator[None]:
    """Merges each group's weights and adapters, at the same addresses as last time. Gradients must be off inside."""
    groups = [
        [getattr(module, name) for name in names]
        for module in model.modules()
        for names in getattr(module, "projections", ())
    ]
    groups = [layers for layers in groups if _can_bypass(layers)]
    adapted = [layers for layers in groups if any(map(_is_adapted, layers))]
    # Where each layer needs a 16-bit copy anyway, the copies become the parts of the merged matrix.
    copied = [layers for layers in groups if len(layers) > 1 and all(map(_has_copy, layers))]
    size = sum(base.weight.numel() * base.compute_copy.dtype.itemsize for g in adapted for base in map(_base, g))
    backend = backend_for()
    if not groups or not backend.uses("merged_weights"):
        adapted, copied = [], []
    elif size > MERGED_SHARE * backend.total_memory():
        adapted = []
    try:
        for layers in adapted:
            for layer, part in zip(layers, _merged_parts(layers), strict=True):
                _merge_into(part, _base(layer).matrix(), *_factors(layer))
        for layers in copied:
            for layer, part in zip(layers, _merged_parts(layers), strict=True):
                if (held := layer.compute_copy.tensor) is None or held.data_ptr() != part.data_ptr():
                    layer.compute_copy.tensor, layer.compute_copy.stale = part, True
                layer.matrix()
        yield
    finally:
        for layers in groups:
            _base(layers[0]).compute_copy.is_merged = False


def _merged_parts(layers: Sequence[Any]) -> Sequence[Tensor]:
    weights, copy = [_base(layer).weight for layer in layers], _base(layers[0]).compute_copy
    if copy.merged is None:
        copy.merged = weights[0].new_empty(sum(map(len, weights)), weights[0].shape[1], dtype=copy.dtype)
    copy.is_merged = True
    return copy.merged.split(list(map(len, weights)))


def _merge_into(merged: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> None:
    """Rounds stochastically, with fixed noise.

    RL's updates are mostly under half the gap between 16-bit numbers. Rounding to the nearest would erase them, and the
    run would go on sampling from its starting model.
    """
    exact = weight.to(torch.float32, copy=True).addmm_(up.float(), down.float())
    if bits := _DROPPED_BITS.get(merged.dtype):
        noise = np.random.default_rng(0).integers(1 << bits, size=sum(exact.shape))
        by_row, by_column = backend_for(exact.device).upload(noise, torch.int32).split(list(exact.shape))
        exact.view(torch.int32).add_(by_row[:, None] ^ by_column).bitwise_and_(-1 << bits)
    merged.copy_(exact)


def _can_bypass(layers: Sequence[Any]) -> bool:
    """A hook may gather, offload or all-reduce, so a layer that has one must be called. So must a quantized one."""
    return all(
        isinstance(base := _base(layer), MixedLinear)
        and not base.postpone
        and not any(part._forward_pre_hooks or part._forward_hooks for part in (layer, base))
        for layer in layers
    )


def _base(layer: Any) -> Any:
    return layer._modules.get("base_layer", layer)


def _is_adapted(layer: Any) -> bool:
    return "base_layer" in layer._modules


def _has_copy(layer: Any) -> bool:
    return not _is_adapted(layer) and layer.compute_copy.keeps and layer.weight.dtype != layer.compute_copy.dtype


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]
