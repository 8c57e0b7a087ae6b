"""A Llama-style layer for a GPU: four matmuls, attention, and one fused kernel between each two.

The residual stream keeps the weights' dtype, and everything between two norms has attention's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends import backend_for, layer_math
from rlhf.backends.modules import FunctionCtx, mix_in
from rlhf.models.layers.layout import Layout
from rlhf.models.layers.projections import project
from rlhf.models.structure import layer_kinds, text_body


class FusedNorm(nn.Module):
    weight: Tensor
    eps: float
    offset: float

    def forward(self, hidden: Tensor | None, branch: Tensor | None = None, dtype: torch.dtype | None = None) -> Any:
        """Returns the norm. Given a `dtype` for it, returns the residual stream `hidden + branch` and its norm."""
        if hidden is None:  # a sharded or offloaded weight exists only during a call, so this returns a copy
            return self.weight.clone()
        rows = [None if part is None else part.reshape(-1, part.shape[-1]) for part in (hidden, branch)]
        total, normed = _AddNorm.apply(*rows, self.weight, (self.eps, self.offset), dtype or hidden.dtype)
        return (total.view(hidden.shape), normed.view(hidden.shape)) if dtype else normed.view(hidden.shape)


class FusedAttention(nn.Module):
    projections: tuple[tuple[str, ...], ...]
    head_dim: int
    layer_idx: int
    num_key_value_groups: int
    scaling: float
    window: int | None
    repeats_angles: bool  # whether the RoPE tables hold each angle twice
    head_norms: tuple[str, ...] = ("q_norm", "k_norm")  # if it has them

    def forward(
        self, hidden_states: Tensor, *args: object, layout: Layout | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        if layout is None:
            return super().forward(hidden_states, *args, **options)
        tables = options["position_embeddings"]
        cos, sin = (table[0, :, None, : table.shape[2] // (1 + self.repeats_angles)] for table in tables)
        mixed = self.mix(_project(self, 0, hidden_states.squeeze(0)), layout, cos, sin)
        return _project(self, 1, mixed)[None], None

    def mix(self, projected: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        """Does everything between the two matmuls. `projected` holds each token's queries, keys and values."""
        heads, sinks = projected.unflatten(1, (-1, self.head_dim)), self._parameters.get("sinks")
        norms: list[Any] = [getattr(self, name) for name in self.head_norms if name in self._modules]
        weights = [norm(None) if norm._forward_pre_hooks else norm.weight for norm in norms] or [None, None]
        constants = (norms[0].eps, norms[0].offset) if norms else (0.0, 0.0)
        query, key, value = _SplitHeads.apply(heads, cos, sin, *weights, self.num_key_value_groups, constants)
        return layout.attend(self.layer_idx, query, key, value, self.scaling, self.window, sinks).flatten(1)


class FusedMlp(nn.Module):
    projections: tuple[tuple[str, ...], ...]
    activation: str

    def forward(self, hidden: Tensor) -> Tensor:
        inner = Gate.apply(_project(self, 0, hidden.reshape(-1, hidden.shape[-1])), self.activation)
        return _project(self, 1, inner).view(hidden.shape)


class FusedLayer(nn.Module):
    input_layernorm: FusedNorm
    self_attn: FusedAttention
    post_attention_layernorm: FusedNorm
    mlp: nn.Module
    attention_dtype: torch.dtype | None

    def forward(self, hidden_states: Tensor, *args: object, **options: Any) -> Tensor:
        if "layout" not in options:
            return super().forward(hidden_states, *args, **options)
        return self.packed(hidden_states, options)

    def packed(self, hidden: Tensor, options: dict[str, Any]) -> Tensor:
        hidden, normed = self.input_layernorm(hidden, None, self.attention_dtype or hidden.dtype)
        return self.after_attention(hidden, self.attend(normed, options))

    def attend(self, normed: Tensor, options: dict[str, Any]) -> Tensor:
        return self.self_attn(hidden_states=normed, **options)[0]

    def after_attention(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden, normed = self.post_attention_layernorm(hidden, mixed, self.mlp_dtype(hidden, mixed))
        return hidden + self.mlp(normed)

    def mlp_dtype(self, hidden: Tensor, mixed: Tensor) -> torch.dtype:
        """A router needs the precision of the residual stream."""
        return mixed.dtype if isinstance(self.mlp, FusedMlp) else hidden.dtype


def _project(module: Any, group: int, inputs: Tensor) -> Tensor:
    return project([module._modules[name] for name in module.projections[group]], inputs)


def _fused(function: Callable[..., Any], first: Tensor, *arguments: object) -> Any:
    return backend_for(first.device).fused(function, first, *arguments)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        hidden: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        constants: tuple[float, float],
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """Returns the sum even without a branch, so that the backward kernel also adds the residual's gradient."""
        total, normed = _fused(layer_math.add_norm, hidden, branch, weight, *constants, dtype)
        ctx.save_for_backward(hidden if total is None else total, weight)
        ctx.constants, ctx.branch_dtype = constants, None if branch is None else branch.dtype
        ctx.set_materialize_grads(False)
        return hidden if total is None else total, normed

    @staticmethod
    def backward(ctx: FunctionCtx, grad_total: Tensor | None, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        options = *ctx.constants, ctx.branch_dtype, ctx.needs_input_grad[2]
        return *_fused(layer_math.add_norm_backward, grad_normed, grad_total, *ctx.saved_tensors, *options), None, None


class _SplitHeads(torch.autograd.Function):
    """Splits [tokens, heads, head size] into queries, keys and values, with the heads' norms and RoPE."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        heads: Tensor,
        cos: Tensor,
        sin: Tensor,
        query_weight: Tensor | None,
        key_weight: Tensor | None,
        group: int,
        constants: tuple[float, float],
    ) -> tuple[Tensor, Tensor, Tensor]:
        keys = heads.shape[1] // (group + 2)
        inputs, ctx.constants = (heads[:, :-keys], cos, sin, query_weight, key_weight), constants
        ctx.save_for_backward(*inputs)
        turned = _fused(layer_math.rotate_heads, *inputs, group * keys, *constants)
        return turned[:, :-keys], turned[:, -keys:], heads[:, -keys:]

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        parts, saved = [gradient.contiguous() for gradient in gradients], ctx.saved_tensors
        options = *ctx.constants, any(ctx.needs_input_grad[3:5])
        grad_heads, by_head = _fused(layer_math.rotate_heads_backward, *parts, *saved, *options)
        if by_head is None:
            return grad_heads, *[None] * 6
        grad_weights = (part.sum(0) for part in by_head.split([part.shape[1] for part in parts[:2]]))
        return grad_heads, None, None, *grad_weights, None, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, inputs: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.activation = activation
        return _fused(layer_math.gate, inputs, activation)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return _fused(layer_math.gate_backward, gradient, *ctx.saved_tensors, ctx.activation), None


def fuse_layers(
    model: PreTrainedModel,
    window: Callable[[nn.Module], int | None] = lambda attention: getattr(attention, "sliding_window", None),
    kind: type[FusedLayer] = FusedLayer,
    norm_offset: float = 0.0,
    attention: type[FusedAttention] = FusedAttention,
    repeats_angles: bool = True,
) -> None:
    """`window` takes a layer's attention module, and returns its sliding window."""
    if not backend_for().is_launch_bound:
        return
    body = text_body(model)
    activation = getattr(body.config, "hidden_activation", None) or body.config.hidden_act
    fuse_norms(model, norm_offset)
    for index, (layer, described) in enumerate(zip(body.layers, layer_kinds(model.config), strict=False)):
        if described.mixer != "linear":
            inputs = ("qkv_proj",) if hasattr(layer.self_attn, "qkv_proj") else ("q_proj", "k_proj", "v_proj")
            settings = {"window": window(layer.self_attn), "repeats_angles": repeats_angles}
            mix_in(layer, "self_attn", attention, projections=(inputs, ("o_proj",)), **settings)
        if described.mlp == "dense" and activation in layer_math.GATES:
            gates = ("gate_up_proj",) if hasattr(layer.mlp, "gate_up_proj") else ("gate_proj", "up_proj")
            mix_in(layer, "mlp", FusedMlp, projections=(gates, ("down_proj",)), activation=activation)
        mix_in(body.layers, str(index), kind)


def fuse_norms(model: PreTrainedModel, offset: float = 0.0) -> None:
    body = text_body(model)
    for name, module in list(body.named_modules()) if backend_for().is_launch_bound else ():
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight"):
            mix_in(body, name, FusedNorm, eps=body.config.rms_norm_eps, offset=offset)
