"""Causal attention on a CPU: by our kernel, or without it in tiles or in padded groups."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.backends.attention import KVCache, PaddedAttention, for_each_head, visible
from rlhf.backends.cpu.native import library
from rlhf.backends.modules import FunctionCtx
from rlhf.types import Ints

TILE = 64
_SLOTS_PER_RUN = 8
_NO_WINDOW = 1 << 60


class FusedAttention:
    """Our kernel, which reads rows where they lie and keeps no attention weights."""

    def __init__(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> None:
        spans, start = [], 0
        for own, positions in zip(rows, _positions_to_compute(rows, first_read), strict=True):
            # What an earlier sequence has done is a beginning of this one, so the rest is one run.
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
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if library.takes(value):
            return attend_to_cache(query, key, value, self.cache_for(layer, value), self.positions, scale, window)
        return super().attend(layer, query, key, value, scale, window)

    def _runs(self) -> list[slice]:
        """Reading the cache is what costs time, so a run of short rows reads no more than its longest needs."""
        count = len(self.lengths)
        size = _SLOTS_PER_RUN if max(self.lengths) - min(self.lengths) >= TILE else count
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, positions: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """One token for each of the first slots of an fp32 cache [2, slot, head, position, head size], which it joins."""
    inputs = [_readable(heads) for heads in (query, key, value)]
    output = cache.new_empty(query.shape)
    library.call("attend_to_cache", *inputs, *cache.unbind(), positions, float(scale), window or _NO_WINDOW, output)
    return output


class UnfusedAttention(PaddedAttention):
    """PyTorch's fused backward pass is wrong by tens of percent where scores are as large as pythia-14m's."""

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
    """For long sequences. It takes a few queries at a time, and only the keys that come no later."""

    def __init__(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> None:
        self._sequences: _Sequences = []
        for own, positions in zip(rows, _positions_to_compute(rows, first_read), strict=True):
            runs = np.split(positions, np.flatnonzero(np.diff(own[positions]) > 1) + 1)
            parts = [part for run in runs if len(run) for part in np.array_split(run, max(1, round(len(run) / TILE)))]
            if tiles := [_Tile(slice(own[part[0]], own[part[-1]] + 1), slice(part[-1] + 1)) for part in parts]:
                unbroken = own[-1] - own[0] == len(own) - 1
                self._sequences.append((slice(own[0], own[-1] + 1) if unbroken else torch.from_numpy(own), tiles))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        keys, values = for_each_head(key, query).float(), for_each_head(value, query).float()
        return _Tiled.apply(query.float(), keys, values, scale, window, self._sequences).to(value.dtype)


class _Tiled(torch.autograd.Function):
    """By hand, because autograd would fill a whole tensor of zeros for every slice."""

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
        for_query, for_key, for_value = (tensor.new_zeros(tensor.shape) for tensor in (query, key, value))
        queries, for_queries, for_outputs = (tensor.transpose(0, 1) for tensor in (query, for_query, gradient))
        all_weights = iter(saved)
        for rows, tiles in ctx.sequences:
            keys, values = (rows_of(tensor, rows).transpose(0, 1) for tensor in (key, value))
            for_keys, for_values = (rows_of(tensor, rows).transpose(0, 1) for tensor in (for_key, for_value))
            for tile in tiles:
                weights, for_output = next(all_weights), for_outputs[:, tile.queries]
                for_values[:, tile.keys].add_(torch.bmm(weights.mT, for_output))
                for_weights = torch.bmm(for_output, values[:, tile.keys].mT)
                for_scores = torch.ops.aten._softmax_backward_data(for_weights, weights, -1, weights.dtype)
                torch.mul(torch.bmm(for_scores, keys[:, tile.keys]), ctx.scale, out=for_queries[:, tile.queries])
                for_keys[:, tile.keys].add_(torch.bmm(for_scores.mT, queries[:, tile.queries]), alpha=ctx.scale)
            if not isinstance(rows, slice):  # then those were copies
                for_key.index_copy_(0, rows, for_keys.transpose(0, 1))
                for_value.index_copy_(0, rows, for_values.transpose(0, 1))
        return for_query, for_key, for_value, None, None, None


def _positions_to_compute(rows: Sequence[Ints], first_read: Sequence[int] | None) -> Iterator[Ints]:
    """For each sequence, those that some sequence reads and that no earlier one has done."""
    needed = np.zeros(max(own[-1] for own in rows) + 1, bool)
    for own, first in zip(rows, first_read or [0] * len(rows), strict=True):
        needed[own[first:]] = True
    for own in rows:
        yield np.flatnonzero(needed[own])
        needed[own] = False


def _mask(queries: int, keys: int, window: int | None) -> Tensor:
    """To add to the scores of the last queries."""
    return torch.where(visible(torch.arange(keys - queries, keys), keys, window), 0.0, -torch.inf)


def rows_of(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """A view for a slice, or else a copy, which `index_select` makes faster than indexing does."""
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


def _readable(heads: Tensor) -> Tensor:
    return (heads if heads.stride(2) == 1 else heads.contiguous()).float()
