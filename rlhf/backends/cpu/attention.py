"""Causal attention on a CPU: our C++ kernel, or tiled or padded attention where that is unavailable."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.backends.attention import KVCache, PaddedAttention, repeat_kv, visible
from rlhf.backends.cpu.native import library
from rlhf.backends.modules import FunctionCtx
from rlhf.types import Ints

TILE = 64
_SLOTS_PER_GROUP = 8
_NO_WINDOW = 1 << 60


class FusedAttention:
    """Calls our kernel, which reads rows in place and stores no attention weights."""

    def __init__(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> None:
        spans, start = [], 0
        for own, positions in zip(rows, _positions_to_compute(rows, first_read), strict=True):
            # The positions that earlier sequences computed are a prefix of this one, so the rest is contiguous.
            if len(positions):
                spans.append((start, int(positions[0]), len(own)))
            start += len(own)
        self._plan = torch.from_numpy(np.concatenate(rows).astype(np.int64)), torch.tensor(spans)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        plan = (*self._plan, float(scale), window or _NO_WINDOW)
        return _Fused.apply(*map(_readable, (query, key, value)), plan).to(value.dtype)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, query: Tensor, key: Tensor, value: Tensor, plan: Sequence[Tensor | float]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan, output = plan, query.new_zeros(query.shape)
        library.call("attend", query, key, value, *plan, output)
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [tensor.new_zeros(tensor.shape) for tensor in inputs]
        library.call("attend_backward", *inputs, *ctx.plan, _readable(upstream), *gradients)
        return *gradients, None


class CpuCache(KVCache):
    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if library.takes(value) and sinks is None:
            return attend_to_cache(query, key, value, self.cache_for(layer, value), self.positions, scale, window)
        return super().attend(layer, query, key, value, scale, window, sinks)

    def _slot_groups(self) -> list[slice]:
        """Reading the cache dominates the time, so slots are grouped and each group reads only to its longest row."""
        count = len(self.lengths)
        size = _SLOTS_PER_GROUP if max(self.lengths) - min(self.lengths) >= TILE else count
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, positions: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """Attends with one new token per live slot, and appends it to the fp32 cache [2, slot, head, position, size]."""
    inputs = [_readable(heads) for heads in (query, key, value)]
    output = cache.new_empty(query.shape)
    library.call("attend_to_cache", *inputs, *cache.unbind(), positions, float(scale), window or _NO_WINDOW, output)
    return output


class UnfusedAttention(PaddedAttention):
    """Avoids PyTorch's fused backward pass, which is off by tens of percent on scores as large as pythia-14m's."""

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if not (query.requires_grad or key.requires_grad or value.requires_grad):
            return super()._causal(query, key, value, scale, window)
        mask = _mask(query.shape[2], query.shape[2], window)
        scores = torch.baddbmm(mask, query.float().flatten(0, 1), key.float().flatten(0, 1).mT, alpha=scale)
        return (scores.softmax(-1) @ value.float().flatten(0, 1)).view(value.shape).to(value.dtype)


class _Tile(NamedTuple):
    queries: slice  # rows
    keys: slice  # positions in the sequence


_Sequences = list[tuple[Tensor | slice, list[_Tile]]]


class TiledAttention:
    """Attends over long sequences one tile of queries at a time, skipping the keys that come after the tile."""

    def __init__(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> None:
        self._sequences: _Sequences = []
        for own, positions in zip(rows, _positions_to_compute(rows, first_read), strict=True):
            runs = np.split(positions, np.flatnonzero(np.diff(own[positions]) > 1) + 1)
            parts = [part for run in runs if len(run) for part in np.array_split(run, max(1, round(len(run) / TILE)))]
            if tiles := [_Tile(slice(own[part[0]], own[part[-1]] + 1), slice(part[-1] + 1)) for part in parts]:
                contiguous = own[-1] - own[0] == len(own) - 1
                self._sequences.append((slice(own[0], own[-1] + 1) if contiguous else torch.from_numpy(own), tiles))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        keys, values = repeat_kv(key, query).float(), repeat_kv(value, query).float()
        return _Tiled.apply(query.float(), keys, values, scale, window, self._sequences).to(value.dtype)


class _Tiled(torch.autograd.Function):
    """The backward pass is written by hand, because autograd would allocate a full tensor of zeros for every slice."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sequences: _Sequences,
    ) -> Tensor:
        result, saved = value.new_zeros(value.shape), []
        queries, outputs = query.transpose(0, 1), result.transpose(0, 1)
        future = torch.full((2 * TILE, 2 * TILE), -torch.inf).triu_(1)
        for rows, tiles in sequences:
            keys, values = (rows_of(tensor, rows).transpose(0, 1) for tensor in (key, value))
            for tile in tiles:
                scores = torch.bmm(queries[:, tile.queries] * scale, keys[:, tile.keys].mT)
                count = scores.shape[1]
                mask = _mask(count, tile.keys.stop, window) if window else future[:count, :count]
                scores[:, :, -mask.shape[1] :].add_(mask)
                weights = torch.softmax(scores, -1, out=scores)
                outputs[:, tile.queries] = torch.bmm(weights, values[:, tile.keys])
                if any(ctx.needs_input_grad):
                    saved.append(weights)
        ctx.scale, ctx.sequences = scale, sequences
        ctx.save_for_backward(query, key, value, *saved)
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *saved = ctx.saved_tensors
        grad_query, grad_key, grad_value = (tensor.new_zeros(tensor.shape) for tensor in (query, key, value))
        queries, grad_queries, grad_outputs = (tensor.transpose(0, 1) for tensor in (query, grad_query, gradient))
        all_weights = iter(saved)
        for rows, tiles in ctx.sequences:
            keys, values = (rows_of(tensor, rows).transpose(0, 1) for tensor in (key, value))
            grad_keys, grad_values = (rows_of(tensor, rows).transpose(0, 1) for tensor in (grad_key, grad_value))
            for tile in tiles:
                weights, grad_output = next(all_weights), grad_outputs[:, tile.queries]
                grad_values[:, tile.keys].add_(torch.bmm(weights.mT, grad_output))
                grad_weights = torch.bmm(grad_output, values[:, tile.keys].mT)
                grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
                torch.mul(torch.bmm(grad_scores, keys[:, tile.keys]), ctx.scale, out=grad_queries[:, tile.queries])
                grad_keys[:, tile.keys].add_(torch.bmm(grad_scores.mT, queries[:, tile.queries]), alpha=ctx.scale)
            if not isinstance(rows, slice):  # then `rows_of` returned copies
                grad_key.index_copy_(0, rows, grad_keys.transpose(0, 1))
                grad_value.index_copy_(0, rows, grad_values.transpose(0, 1))
        return grad_query, grad_key, grad_value, None, None, None


def _positions_to_compute(rows: Sequence[Ints], first_read: Sequence[int] | None) -> Iterator[Ints]:
    """Yields each sequence's positions whose output is needed and was not computed for an earlier sequence."""
    needed = np.zeros(max(own[-1] for own in rows) + 1, bool)
    for own, first in zip(rows, first_read or [0] * len(rows), strict=True):
        needed[own[first:]] = True
    for own in rows:
        yield np.flatnonzero(needed[own])
        needed[own] = False


def _mask(queries: int, keys: int, window: int | None) -> Tensor:
    """Returns the additive causal mask for the last `queries` of `keys` positions."""
    return torch.where(visible(torch.arange(keys - queries, keys), keys, window), 0.0, -torch.inf)


def rows_of(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """Returns a view for a slice and otherwise a copy, for which `index_select` is faster than indexing."""
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


def _readable(heads: Tensor) -> Tensor:
    return (heads if heads.stride(2) == 1 else heads.contiguous()).float()
