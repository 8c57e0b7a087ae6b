"""Layers that keep fp32 weights and multiply in the chosen precision.

In mixed precision only the products and the inside of an MLP are 16-bit. Attention and the residual stream stay in
fp32, which Pythia needs: under autocast its log-probs move by whole nats.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from rlhf.models.buffers import converted, recycled
from rlhf.models.gelu import use_fast_gelu
from rlhf.models.own_products import OwnPrepacked
from rlhf.models.products import Prepacked, affine, prepack
from rlhf.models.products import add_product as add_product
from rlhf.models.products import cache_blocks as cache_blocks
from rlhf.models.products import has_fast_bf16 as has_fast_bf16
from rlhf.models.products import product as product

MOST_PREPACKED_BYTES = 1 << 28  # they are a second copy, for which a large model may have no room
_CENTRE_SAMPLE = 2048  # rows whose mean is as good a centre as that of all
_FUSED_ACTIVATIONS = ("gelu", "silu", "relu")  # these work in fp32 inside, whatever they are given
_MLP_ENTRIES = ("mlp.dense_h_to_4h", "mlp.gate_proj", "mlp.up_proj")
_PLAIN_MLP_TYPES = ("gpt_neox", "llama", "mistral", "qwen2", "qwen3")


class ComputeCopy:
    """A weight in the form that its products use, kept until the weight changes or moves."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.int16 = dtype == torch.int16  # which needs no copy, since the kernel rounds as it reads
        self.dtype = torch.float32 if self.int16 else dtype
        self.tensor: Tensor | None = None
        self.prepacked: Prepacked | OwnPrepacked | None = None  # only while sampling

    def of(self, weight: Tensor, centred: bool = False) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        source = weight.detach()
        if centred:
            mean_row = source[:: max(1, len(source) // _CENTRE_SAMPLE)].mean(0, dtype=torch.float32)
            copy = recycled(source.shape, self.dtype, source.device)
            for rows in cache_blocks(source):
                torch.sub(source[rows], mean_row, out=copy[rows])
        else:
            copy = converted(source, self.dtype)
        # A weight that needs no copy must not be pinned, and neither must one that ZeRO-3 lends for a moment.
        if copy is not source and not hasattr(weight, "ds_id"):
            self.tensor = copy
        return copy


def drop_compute_copies(model: nn.Module, frozen_too: bool = True) -> None:
    for module in model.modules():
        copy = getattr(module, "compute_copy", None)
        if isinstance(copy, ComputeCopy) and (frozen_too or module.weight.requires_grad):
            copy.tensor = None


@contextmanager
def prepacking(model: nn.Module) -> Iterator[None]:
    """Speeds up a CPU's many thin products with fixed weights. Gradients are off meanwhile."""
    layers: list[Any] = [
        module for module in model.modules() if hasattr(module, "compute_copy") and hasattr(module, "matrix")
    ]
    room = MOST_PREPACKED_BYTES
    try:
        with torch.no_grad():
            for layer in layers:
                copy = layer.compute_copy
                size = layer.weight.numel() * (2 if copy.int16 else copy.dtype.itemsize)
                if layer.weight.is_cpu and 0 < size <= room:
                    copy.prepacked, room = prepack(layer.matrix(), copy.int16), room - size
            yield
    finally:
        for layer in layers:
            layer.compute_copy.prepacked = None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
        rows = inputs.to(layer.compute_copy.dtype)
        ctx.layer = layer
        ctx.save_for_backward(rows if weight.requires_grad else None)
        if layer.output_dtype == rows.dtype:
            return F.linear(rows, layer.matrix(), None if bias is None else bias.to(rows.dtype))
        return affine(rows, layer.matrix(), bias, layer.output_dtype or inputs.dtype, layer.compute_copy.int16)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        cast, int16 = gradient.to(ctx.layer.compute_copy.dtype), ctx.layer.compute_copy.int16
        for_inputs = for_weight = None
        if ctx.needs_input_grad[0]:
            for_inputs = product(cast, ctx.layer.matrix(), int16)
        if ctx.needs_input_grad[1]:
            left, right = (rows, cast) if isinstance(ctx.layer, Conv1D) else (cast, rows)
            for_weight = converted(product(left.t(), right, int16), ctx.layer.weight.dtype)
        return for_inputs, for_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class _KernelLayer:
    weight: Any
    bias: Any
    compute_copy: ComputeCopy
    output_dtype: torch.dtype | None = None  # by default, that of the input

    def matrix(self) -> Tensor:
        """[out, in]"""
        weight = self.compute_copy.of(self.weight)
        return weight.t() if isinstance(self, Conv1D) else weight

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if prepacked := self.compute_copy.prepacked:
            result = prepacked.apply(rows, self.output_dtype or rows.dtype, self.bias)
        else:
            result = _Product.apply(rows, self.weight, self.bias, self)
        return result.view(*inputs.shape[:-1], -1)


class KernelLinear(_KernelLayer, nn.Linear):
    pass


class KernelConv1D(_KernelLayer, Conv1D):
    pass


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.shape, ctx.padding = ids, weight.shape, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        total = recycled(ctx.shape, gradient.dtype, gradient.device).zero_()
        total.index_add_(0, ctx.ids.flatten(), gradient.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            total[ctx.padding] = 0
        return None, total, None


class KernelEmbedding(nn.Embedding):
    """Its gradient is mostly zeros. It is kept as the used rows, or else goes into recycled memory."""

    used_rows_only = False  # not `sparse`, which peft would apply to its own adapter

    def forward(self, ids: Tensor) -> Tensor:
        if self.used_rows_only:
            return F.embedding(ids, self.weight, self.padding_idx, sparse=True)
        if ids.device.type != "cpu" or self.weight.dtype != torch.float32:
            return super().forward(ids)
        return _Lookup.apply(ids, self.weight, self.padding_idx)


def use_kernels(model: Any, dtype: torch.dtype, weight_dtype: torch.dtype) -> None:
    """Makes the linear layers of a Hugging Face model's body multiply in `dtype`. Parameters keep their names."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if type(embedding) is nn.Embedding:
        embedding.__class__ = KernelEmbedding
    use_fast_gelu(model)
    # The inside of an MLP is the widest part of a layer, and its next product would round it anyway.
    mixes_floats = dtype.is_floating_point and dtype != weight_dtype
    narrow_mlp = mixes_floats and getattr(model.config, "hidden_act", None) in _FUSED_ACTIVATIONS
    for name, module in model.base_model.named_modules():
        if module is head or "lora_" in name or type(module) not in (nn.Linear, Conv1D, KernelLinear, KernelConv1D):
            continue
        # One fused call is faster wherever there is neither a cast to make nor a kernel to choose.
        if weight_dtype == dtype and (dtype != torch.float32 or torch.cuda.is_available()):
            module.__class__ = Conv1D if isinstance(module, Conv1D) else nn.Linear
        else:
            module.__class__ = KernelConv1D if isinstance(module, Conv1D) else KernelLinear
        exact = dtype == torch.int16 and _magnifies_rounding(name, model.config)
        module.compute_copy, module.output_dtype = ComputeCopy(torch.float32 if exact else dtype), None
        if narrow_mlp and model.config.model_type in _PLAIN_MLP_TYPES:
            # Not under LoRA, whose `base_layer` has another name: in 16 bits its small additions would round away.
            module.output_dtype = dtype if name.endswith(_MLP_ENTRIES) else weight_dtype


def _magnifies_rounding(name: str, config: Any) -> bool:
    """Pythia's last attention scores are so large that rounding here is most of the error in the whole gradient."""
    return config.model_type == "gpt_neox" and f"layers.{config.num_hidden_layers - 1}.attention.query_key" in name
