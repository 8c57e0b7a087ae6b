"""Routed experts as grouped matmuls over tokens that are sorted by expert, with their LoRA adapters.

transformers has such a forward pass too, but it needs the weights in the activations' dtype, and peft then adds the
adapters to a copy of every expert's weights at each call.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlhf.backends import backend_for, layer_math
from rlhf.backends.groups import Groups
from rlhf.backends.modules import FunctionCtx, mix_in
from rlhf.models.layers.fused_layers import Gate
from rlhf.models.layers.linear import ComputeCopy
from rlhf.models.layers.quantization import expert_weights
from rlhf.models.structure import expert_stacks

_RANK_MULTIPLE = 8  # PyTorch's grouped matmul needs rows of a multiple of 16 bytes


class Adapter(NamedTuple):
    """peft's factors, which hold all the experts."""

    down: Tensor  # [experts * rank, in]
    up: Tensor  # [out, rank * experts]
    scale: float

    def by_expert(self, experts: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns [experts, rank, in] and [experts, out, rank]."""
        down, up = self.down.unflatten(0, (experts, -1)), self.up.t().unflatten(0, (-1, experts)).transpose(0, 1)
        if padding := -down.shape[1] % _RANK_MULTIPLE:
            down, up = (F.pad(factor, (0, 0, 0, padding)) for factor in (down, up))
        return down.to(dtype), up.contiguous().to(dtype).mT


class Stack(nn.Module):
    """Holds the compute copy of one projection of all the experts. The parameter stays where transformers put it."""

    def __init__(self, experts: nn.Module, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.name, self.compute_copy = name, ComputeCopy(dtype)
        self._members = experts._parameters  # a reference to the module would be a cycle, and delay freeing the model

    @property
    def weight(self) -> Any:
        return self._members[self.name]

    def matrix(self) -> Tensor:
        return self.compute_copy.of(self.weight)


class GroupedExperts(nn.Module):
    first: Stack
    second: Stack
    config: Any
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> Tensor:
        up, down, adapters = self.first, self.second, adapters or {}
        groups, dtype = Groups(top_k_index, len(up.weight)), up.compute_copy.dtype
        inner = _added(self._project(up, _Spread.apply(hidden_states, groups, dtype), groups, adapters.get(up.name)))
        if self.has_bias:
            inner = inner + getattr(self, f"{up.name}_bias").index_select(0, groups.ids)
        # The weights go in here, since the rows are narrower than after the second projection.
        inner = self._activated(inner) * top_k_weights.flatten().index_select(0, groups.order)[:, None]
        parts = self._project(down, inner.to(dtype), groups, adapters.get(down.name))
        output = _added(_Sum.apply(part, groups) for part in parts)
        if self.has_bias:
            shares = output.new_zeros(len(output), groups.count).scatter(1, top_k_index, top_k_weights.float())
            output = output + shares @ getattr(self, f"{down.name}_bias").float()
        return output.to(hidden_states.dtype)

    def _project(self, stack: Stack, rows: Tensor, groups: Groups, adapter: Adapter | None) -> Iterator[Tensor]:
        """Yields the weight's output, and then the adapter's."""

        def matrices() -> Tensor:
            is_quantized = not stack.weight.is_floating_point()
            stored = expert_weights(self, stack.name, stack.compute_copy.dtype) if is_quantized else stack.matrix()
            return stored.mT if self.is_transposed else stored

        weight = stack.weight.mT if self.is_transposed else stack.weight
        yield _GroupedMatmul.apply(rows, weight, groups, matrices, stack.compute_copy.int16)
        if adapter:
            down, up = adapter.by_expert(groups.count, rows.dtype)
            yield _GroupedMatmul.apply(_GroupedMatmul.apply(rows, down, groups) * adapter.scale, up, groups)

    def _activated(self, inner: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(inner)
        activation = getattr(self.config, "hidden_activation", None) or getattr(self.config, "hidden_act", None)
        if self._apply_gate.__name__ == "_default_apply_gate" and activation in layer_math.GATES:
            return Gate.apply(inner, activation)
        return self._apply_gate(inner)


def _added(parts: Iterable[Tensor]) -> Tensor:
    """In 16 bits, a small update would round away."""
    return functools.reduce(lambda total, part: total.float().add_(part), parts)


class _PassesAdapter(nn.Module):
    """Goes over peft's wrapper of one stacked parameter, and hands its factors to the experts."""

    base_layer: nn.Module
    parameter_name: str
    active_adapters: list[str]
    lora_A: Any
    lora_B: Any
    scaling: dict[str, float]

    def forward(self, *inputs: Tensor, adapters: Mapping[str, Adapter] | None = None, **named: Tensor) -> Tensor:
        (name,) = self.active_adapters
        own = Adapter(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name])
        return self.base_layer(*inputs, **named, adapters={**(adapters or {}), self.parameter_name: own})


class _GroupedMatmul(torch.autograd.Function):
    """`weight` is [experts, out, in]. `matrices` may give it in another form, which is then not saved."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        rows: Tensor,
        weight: Tensor,
        groups: Groups,
        matrices: Callable[[], Tensor] | None = None,
        int16: bool = False,
    ) -> Tensor:
        ctx.groups, ctx.matrices, ctx.int16 = groups, matrices, int16
        ctx.save_for_backward(rows if weight.requires_grad else None, None if matrices else weight)
        return backend_for(rows.device).grouped_matmul(rows, (matrices() if matrices else weight).mT, groups, int16)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), backend, options = ctx.saved_tensors, backend_for(gradient.device), (ctx.groups, ctx.int16)
        gradient, grad_rows, grad_weight = gradient.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            grad_rows = backend.grouped_matmul(gradient, ctx.matrices() if ctx.matrices else weight, *options)
        if ctx.needs_input_grad[1]:
            grad_weight = backend.grouped_outer(gradient, rows, *options)
        return (grad_rows, grad_weight, None, None, None)[: len(ctx.needs_input_grad)]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
        ctx.groups = groups
        return groups.spread(hidden.to(dtype))

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.groups.summed(gradient), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, groups: Groups) -> Tensor:
        ctx.groups, ctx.dtype = groups, rows.dtype
        return groups.summed(rows)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.groups.spread(gradient.to(ctx.dtype)), None


def group_experts(body: nn.Module, dtype: torch.dtype) -> None:
    """Makes the experts multiply in `dtype`. Call it again after adding adapters."""
    for name, module in list(body.named_modules()):
        if stacks := expert_stacks(module):
            experts = mix_in(body, name, GroupedExperts)
            # Under the parameters' names, peft would take these for targets, and drop the dense layers' of that name.
            experts.first, experts.second = (Stack(experts, each, dtype) for each in stacks)
        elif hasattr(module, "parameter_name") and module.parameter_name in expert_stacks(module.get_base_layer()):
            mix_in(body, name, _PassesAdapter)
