"""Layers that keep fp32 weights and multiply in the chosen precision.

In mixed precision only the matmuls and the inside of an MLP are 16-bit. The residual stream stays in fp32, and so can
attention, which Pythia needs: under autocast its log-probs move by a nat or more.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.backends import backend_for
from rlhf.backends.modules import FunctionCtx, PackedWeight, replace_module
from rlhf.models.families import family_of
from rlhf.models.structure import non_text_parts, text_config
from rlhf.world import is_sharded

MOST_PREPACKED_BYTES = 1 << 28  # packed weights are a second copy, for which a large model may have no room
_CENTRE_SAMPLE = 2048  # the mean of this many rows centres as well as the mean of all
_FUSED_ACTIVATIONS = ("gelu", "silu", "relu")  # these compute in fp32 internally, whatever the input dtype


class ComputeCopy:
    """Caches a weight in the dtype that its matmuls use, until the weight changes or moves."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.int16 = dtype == torch.int16  # needs no copy, since the kernel rounds as it reads
        self.dtype = torch.float32 if self.int16 else dtype
        self.tensor: Tensor | None = None
        self.keeps = True  # False for a sharded weight, which is gathered only briefly
        self.stale = False  # the weight has changed, so the tensor must be overwritten
        self.prepacked: PackedWeight | None = None  # only while sampling
        self.merged: Tensor | None = None  # the weights of the layers that share this one's input, with their adapters
        self.is_merged = False  # `merged` is up to date only while sampling

    def of(self, weight: Tensor, centred: bool = False) -> Tensor:
        if self.tensor is not None and not self.stale:
            return self.tensor
        source, backend, self.stale = weight.detach(), backend_for(weight.device), False
        if centred:
            mean_row = source[:: max(1, len(source) // _CENTRE_SAMPLE)].mean(0, dtype=torch.float32)
            copy = backend.empty(source.shape, self.dtype) if self.tensor is None else self.tensor
            for rows in backend.cache_blocks(source):
                torch.sub(source[rows], mean_row, out=copy[rows])
        else:
            copy = backend.converted(source, self.dtype) if self.tensor is None else self.tensor.copy_(source)
        # Keep no reference to a weight that needs no copy, nor a copy of one that ZeRO-3 gathers only briefly.
        if copy is not source and self.keeps and not is_sharded(weight):
            self.tensor = copy
        return copy


def copy_holders(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(getattr(module, "compute_copy", None), ComputeCopy)]


def compute_copies(model: nn.Module) -> list[Tensor]:
    copies = (layer.compute_copy for layer in copy_holders(model))
    return [tensor for copy in copies for tensor in (copy.tensor, copy.merged) if tensor is not None]


def drop_compute_copies(model: nn.Module, frozen_too: bool = True) -> None:
    for layer in copy_holders(model):
        if frozen_too or layer.weight.requires_grad:
            layer.compute_copy.tensor = layer.compute_copy.merged = None


def refresh_compute_copies(model: nn.Module) -> None:
    """Recomputes the copies after an update. This is done in place, since a CUDA graph holds their addresses."""
    for layer in copy_holders(model):
        if layer.weight.requires_grad and layer.compute_copy.tensor is not None:
            layer.compute_copy.stale = True
            layer.matrix()


@contextmanager
def prepacking(model: nn.Module) -> Iterator[None]:
    """Prepacks the weights to speed up decoding's small matmuls. Gradients are off inside the block."""
    layers: list[Any] = [module for module in model.modules() if getattr(module, "uses_compute_copy", False)]
    layers = [layer for layer in layers if getattr(layer, "decodes", True)]
    room = MOST_PREPACKED_BYTES
    try:
        with torch.no_grad():
            for layer in layers:
                copy = layer.compute_copy
                size = layer.weight.numel() * (2 if copy.int16 else copy.dtype.itemsize)
                if 0 < size <= room:
                    copy.prepacked = backend_for(layer.weight.device).prepack(layer.matrix(), copy.int16)
                    room -= size
            yield
    finally:
        for layer in layers:
            layer.compute_copy.prepacked = None


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: "_MixedLayer") -> Tensor:
        rows = inputs.to(layer.compute_copy.dtype)
        ctx.layer = layer
        ctx.save_for_backward(rows if weight.requires_grad else None)
        if layer.output_dtype == rows.dtype:
            return F.linear(rows, layer.matrix(), None if bias is None else bias.to(rows.dtype))
        dtype = layer.output_dtype or inputs.dtype
        return backend_for(rows.device).affine(rows, layer.matrix(), bias, dtype, layer.compute_copy.int16)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), backend = ctx.saved_tensors, backend_for(gradient.device)
        cast, int16 = gradient.to(ctx.layer.compute_copy.dtype), ctx.layer.compute_copy.int16
        layer, grad_inputs, grad_weight = ctx.layer, None, None
        if ctx.needs_input_grad[0]:
            grad_inputs = backend.matmul(cast, ctx.layer.matrix(), int16)
        left, right = (rows, cast) if isinstance(ctx.layer, Conv1D) else (cast, rows)
        if ctx.needs_input_grad[1] and layer.postpone:
            layer.postpone(layer.weight, lambda: layer.weight_gradient(left.t(), right))
        elif ctx.needs_input_grad[1]:
            grad_weight = layer.weight_gradient(left.t(), right)
        return grad_inputs, grad_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class _MixedLayer:
    weight: Tensor
    bias: nn.Parameter
    compute_copy: ComputeCopy
    uses_compute_copy = True
    decodes = True  # False in a vision tower
    output_dtype: torch.dtype | None = None  # by default, that of the input
    postpone: Callable[[Tensor, Callable[[], Tensor]], None] | None = None  # defers computing the weight's gradient
    accumulates = False  # set by an engine that needs no hook on the weight's gradient

    def weight_gradient(self, left: Tensor, right: Tensor) -> Tensor | None:
        """Returns `left @ right`, or None if the matmul has added it to the weight's gradient."""
        backend, weight = backend_for(left.device), self.weight
        if self.accumulates and weight.grad is not None:
            backend.add_matmul(weight.grad, left, right)
            return None
        if backend.prefers_half:
            return backend.set_matmul(left.new_empty(len(left), right.shape[1], dtype=weight.dtype), left, right)
        return backend.converted(backend.matmul(left, right, self.compute_copy.int16), weight.dtype)

    def matrix(self) -> Tensor:
        """Returns the weight as [out, in], in the compute dtype."""
        weight = self.compute_copy.of(self.weight)
        return weight.t() if isinstance(self, Conv1D) else weight

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.uses_compute_copy:
            return super().forward(inputs)  # type: ignore[misc]
        rows = inputs.reshape(-1, inputs.shape[-1])
        if prepacked := self.compute_copy.prepacked:
            result = prepacked.apply(rows, self.output_dtype or rows.dtype, self.bias)
        else:
            result = _Matmul.apply(rows, self.weight, self.bias, self)
        return result.view(*inputs.shape[:-1], -1)


class MixedLinear(_MixedLayer, nn.Linear):
    pass


class MixedConv1D(_MixedLayer, Conv1D):
    pass


def use_kernels(model: PreTrainedModel, dtype: torch.dtype, weight_dtype: torch.dtype) -> None:
    """Makes the linear layers of a Hugging Face model's body multiply in `dtype`, and installs backend modules."""
    backend, family, config = backend_for(), family_of(model.config), text_config(model.config)
    backend.install(model)
    body, head = model.base_model, model.get_output_embeddings()
    # An MLP's inner activations are the largest in a layer, and its next matmul would round them anyway.
    mixes_floats = dtype.is_floating_point and dtype != weight_dtype
    half_mlp = mixes_floats and family.mlp_inputs and getattr(config, "hidden_act", None) in _FUSED_ACTIVATIONS
    in_text = {name for name, child in body.named_children() if child not in non_text_parts(model)}
    for name, layer in list(body.named_modules()):
        if layer is head or "lora_" in name:
            continue
        if type(layer) is nn.Linear:
            layer = replace_module(
                body, name, MixedLinear, layer.in_features, layer.out_features, layer.bias is not None
            )
        elif type(layer) is Conv1D:
            layer = replace_module(body, name, MixedConv1D, layer.nf, layer.nx)
        if not isinstance(layer, _MixedLayer):
            continue
        # PyTorch's single fused call is faster when there is no cast to make and no kernel to choose.
        layer.uses_compute_copy = weight_dtype != dtype or (dtype == torch.float32 and not backend.is_launch_bound)
        layer.decodes = name.partition(".")[0] in in_text
        exact = dtype == torch.int16 and name.removesuffix(".base_layer").endswith(family.exact_matmuls(config))
        layer.compute_copy, layer.output_dtype = ComputeCopy(torch.float32 if exact else dtype), None
        if half_mlp:
            # Under LoRA the name ends in `base_layer` and does not match, as 16 bits would round small updates away.
            layer.output_dtype = dtype if name.endswith(family.mlp_inputs) else weight_dtype
