"""A Llama-style layer for a GPU: four matmuls, attention, and one fused kernel between each two.

The residual stream keeps the weights' dtype, and everything between two norms has attention's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends import backend_for, layer_math
from rlhf.backends.modules import FunctionCtx
from rlhf.models.layers.layout import Layout
from rlhf.models.layers.projections import project
from rlhf.models.structure import text_body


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
    attention_dtype: torch.dtype | None

    def forward(
        self, hidden_states: Tensor, *args: object, layout: Layout | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        if layout is None:
            return super().forward(hidden_states, *args, **options)
        heads = _project(self, 0, hidden_states.squeeze(0)).unflatten(1, (-1, self.head_dim))
        cos, sin = (table[0, :, None, : table.shape[2] // 2] for table in options["position_embeddings"])
        norms: list[Any] = [getattr(self, name) for name in ("q_norm", "k_norm") if name in self._modules]
        weights = [norm(None) if norm._forward_pre_hooks else norm.weight for norm in norms] or [None, None]
        constants = (norms[0].eps, norms[0].offset) if norms else (0.0, 0.0)
        query, key, value = _SplitHeads.apply(heads, cos, sin, *weights, self.num_key_value_groups, constants)
        mixed = layout.attend(self.layer_idx, query, key, value, self.scaling, self.window)
        return _project(self, 1, mixed.flatten(1))[None], None


class FusedMlp(nn.Module):
    projections: tuple[tuple[str, ...], ...]
    activation: str

    def forward(self, hidden: Tensor) -> Tensor:
        inner = _Gate.apply(_project(self, 0, hidden.reshape(-1, hidden.shape[-1])), self.activation)
        return _project(self, 1, inner).view(hidden.shape)


class FusedLayer(nn.Module):
    input_layernorm: FusedNorm
    self_attn: FusedAttention
    post_attention_layernorm: FusedNorm
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, *args: object, **options: Any) -> Tensor:
        if "layout" not in options:
            return super().forward(hidden_states, *args, **options)
        dtype = self.self_attn.attention_dtype or hidden_states.dtype
        hidden, normed = self.input_layernorm(hidden_states, None, dtype)
        return self.after_attention(hidden, self.self_attn(hidden_states=normed, **options)[0])

    def after_attention(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden, normed = self.post_attention_layernorm(hidden, mixed, self.mlp_dtype(hidden, mixed))
        return hidden + self.mlp(normed)

    def mlp_dtype(self, hidden: Tensor, mixed: Tensor) -> torch.dtype:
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


class _Gate(torch.autograd.Function):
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
) -> None:
    """`window` takes a layer's attention module, and returns its sliding window."""
    if not backend_for().is_launch_bound:
        return
    body = text_body(model)
    activation = getattr(body.config, "hidden_activation", None) or body.config.hidden_act
    for name, module in list(body.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            _replace(body, name, FusedNorm, eps=body.config.rms_norm_eps, offset=norm_offset)
    for index, layer in enumerate(body.layers):
        inputs = ("qkv_proj",) if hasattr(layer.self_attn, "qkv_proj") else ("q_proj", "k_proj", "v_proj")
        _replace(layer, "self_attn", FusedAttention, projections=(inputs, ("o_proj",)), window=window(layer.self_attn))
        if activation in layer_math.GATES:
            gates = ("gate_up_proj",) if hasattr(layer.mlp, "gate_up_proj") else ("gate_proj", "up_proj")
            _replace(layer, "mlp", FusedMlp, projections=(gates, ("down_proj",)), activation=activation)
        _replace(body.layers, str(index), kind)


def _replace(parent: nn.Module, name: str, ours: type[nn.Module], **attributes: object) -> None:
    """The new module has the old one's state, and its class as a base, for the calls that are not packed."""
    if not isinstance(old := parent.get_submodule(name), ours):
        vars(new := object.__new__(_mixed(ours, type(old)))).update(vars(old), **attributes)
        if isinstance(wrapper := old.forward, functools.partial) and wrapper.args == (old,):  # gradient checkpointing
            new.forward = functools.partial(wrapper.func, new)
        parent.set_submodule(name, new)


_mixed: Callable[[type, type], type[nn.Module]] = functools.cache(
    lambda ours, theirs: type(f"Fused{theirs.__name__}", (ours, theirs), {})
)
