"""Splits each layer's heads and MLP over a group of ranks (Shoeybi et al. 2019).

The shards are plain tensors, since the backends' matmuls and attention do not accept DTensors.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends.modules import FunctionCtx
from rlhf.models.families import family_of
from rlhf.models.structure import text_body, text_config


@dataclass(frozen=True)
class Split:
    dim: int
    sections: list[int]  # the output sizes of a fused projection's parts, each of which is split separately

    def part(self, full: Tensor, rank: int, ranks: int) -> Tensor:
        parts = [section.chunk(ranks, self.dim)[rank] for section in full.split(self.sections, self.dim)]
        return torch.cat(parts, self.dim) if len(parts) > 1 else parts[0]

    def merge(self, parts: list[Tensor]) -> Tensor:
        sections = zip(
            *(part.split([size // len(parts) for size in self.sections], self.dim) for part in parts), strict=True
        )
        return torch.cat([piece for section in sections for piece in section], self.dim)


def split_layers(model: PreTrainedModel, group: dist.ProcessGroup) -> tuple[dict[Tensor, Split], set[Tensor]]:
    """Adds hooks that all-reduce the layers' outputs over `group`.

    Returns how to split each weight, and the replicated weights whose gradient is only a partial sum on each rank.
    """
    family, ranks = family_of(model.config), dist.get_world_size(group)
    fused, outputs = family.fused_projections(text_config(model.config)), (family.attention_output, family.mlp_output)
    splits, partial_sums = {}, set[Tensor]()
    for layer in text_body(model).get_submodule(family.layers).children():
        family.share_heads(layer.get_submodule(family.attention), ranks)
        for part, output in zip((family.attention, family.mlp), outputs, strict=True):
            module, last = layer.get_submodule(part), layer.get_submodule(output)
            module.register_forward_pre_hook(partial(_on_input, group), with_kwargs=True, prepend=True)
            last.register_forward_hook(partial(_on_output, group), prepend=True)
            for name, weight in module.named_parameters(prefix=part):
                projection = ".".join(name.split(".")[:2])
                dim = _split_dim(name, weight, projection == output, family.transposed_weights)
                if dim is not None:
                    splits[weight] = Split(dim, fused.get(projection, [weight.shape[dim]]))
                elif not (projection == output and name.endswith("bias")):
                    partial_sums.add(weight)
    return splits, partial_sums


def _split_dim(name: str, weight: Tensor, by_inputs: bool, transposed: bool) -> int | None:
    if ".lora_" in name:
        return int(by_inputs) if (".lora_A" in name) == by_inputs else None
    if weight.ndim == 1:  # a per-head norm is replicated
        return 0 if name.endswith("bias") and not by_inputs else None
    return int(by_inputs != transposed)


def _on_input(
    group: dist.ProcessGroup, _: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    if inputs:
        return (_SumGradients.apply(inputs[0], group), *inputs[1:]), options
    return inputs, options | {"hidden_states": _SumGradients.apply(options["hidden_states"], group)}


def _on_output(group: dist.ProcessGroup, projection: Any, _: object, output: Tensor) -> Tensor:
    """Every rank has added the bias, so all but the first subtract it before the all-reduce."""
    if projection.bias is not None and dist.get_rank(group):
        output = output - projection.bias.detach()
    return _SumResults.apply(output, group)


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format), group=group)
    return total


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, hidden: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.group), None


class _SumResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
