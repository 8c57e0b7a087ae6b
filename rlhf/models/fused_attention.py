"""Causal attention by our own CPU kernel, which reads rows where they lie and keeps no attention weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.native import library
from rlhf.types import Ints


class FusedAttention:
    """Takes what `attention.TiledAttention` takes, and is right in the same rows."""

    def __init__(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> None:
        needed = np.zeros(max(own[-1] for own in rows) + 1, bool)
        for own, first in zip(rows, first_read or [0] * len(rows), strict=True):
            needed[own[first:]] = True
        spans, start = [], 0
        for own in rows:
            # What an earlier sequence has done is a beginning of this one, so the rest is one run.
            if len(positions := np.flatnonzero(needed[own])):
                spans.append((start, int(positions[0]), len(own)))
            needed[own] = False
            start += len(own)
        self._plan = torch.from_numpy(np.concatenate(rows).astype(np.int64)), torch.tensor(spans)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return _Fused.apply(*map(_readable, (query, key, value)), self._plan, float(scale)).to(value.dtype)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: tuple[Tensor, ...], scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan, ctx.scale = plan, scale
        output = query.new_zeros(query.shape)
        library.call("attend", query, key, value, *plan, scale, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [tensor.new_zeros(tensor.shape) for tensor in inputs]
        library.call("attend_backward", *inputs, *ctx.plan, ctx.scale, _readable(upstream), *gradients)
        return *gradients, None, None


def attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """One token for each of the first slots of an fp32 cache [2, slot, head, position, head size], which it joins."""
    inputs = [_readable(heads) for heads in (query, key, value)]
    output = cache.new_empty(query.shape)
    library.call("attend_to_cache", *inputs, *cache.unbind(), positions, float(scale), output)
    return output


def _readable(heads: Tensor) -> Tensor:
    return (heads if heads.stride(2) == 1 else heads.contiguous()).float()
