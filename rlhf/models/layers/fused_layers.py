"""Fused attention and norms for Llama-style models, which need fewer kernel launches on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends import backend_for
from rlhf.backends.modules import FunctionCtx, replace_module
from rlhf.models.layers.layout import Layout, attend
from rlhf.models.structure import text_body


class FusedNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        return backend_for(hidden.device).rms_norm(hidden, self.weight, self.variance_epsilon)


class FusedAttention(nn.Module):
    head_dim: int
    scaling: float
    window: int | None
    attention_dtype: torch.dtype | None

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.get_submodule(f"{name}_proj")(hidden) for name in "qkv")

    def forward(
        self, hidden_states: Tensor, *args: object, layout: Layout | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        if layout is None:
            return super().forward(hidden_states, *args, **options)
        query, key, value = (part[0].unflatten(1, (-1, self.head_dim)) for part in self.project(hidden_states))
        if hasattr(self, "q_norm"):
            query, key = self.get_submodule("q_norm")(query), self.get_submodule("k_norm")(key)
        cos, sin = (table[0, :, None, : table.shape[2] // 2] for table in options["position_embeddings"])
        query, key = (_Rotation.apply(heads, cos, sin, self.attention_dtype or value.dtype) for heads in (query, key))
        mixed = attend(self, layout, query, key, value, self.scaling, self.window)
        return self.get_submodule("o_proj")(mixed.flatten(1)[None]), None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = heads.dtype
        return backend_for(heads.device).rotated(heads, cos, sin, dtype)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return backend_for(cos.device).rotated(gradient, cos, -sin, ctx.dtype), None, None, None


def fuse_layers(
    model: PreTrainedModel,
    window: Callable[[nn.Module], int | None] = lambda attention: getattr(attention, "sliding_window", None),
    attention: type[FusedAttention] = FusedAttention,
    norm: type[FusedNorm] = FusedNorm,
) -> None:
    """`window` takes a layer's attention module, and returns its sliding window."""
    body = text_body(model)
    if not backend_for().is_launch_bound:
        return
    for name, module in list(body.named_modules()):
        if type(module).__name__.endswith("RMSNorm") and not isinstance(module, FusedNorm):
            eps = body.config.rms_norm_eps
            replace_module(body, name, _mixed(norm, type(module)), module.weight.shape[0], eps)
    for index, layer in enumerate(body.layers):
        if not isinstance(old := layer.self_attn, FusedAttention):
            replace_module(layer, "self_attn", _mixed(attention, type(old)), old.config, index)
            layer.self_attn.window = window(old)


# One class for all layers, so that they compile once.
_mixed: Callable[[type, type], type[nn.Module]] = functools.cache(
    lambda ours, theirs: type(f"Fused{theirs.__name__}", (ours, theirs), {})
)
