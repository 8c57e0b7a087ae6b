"""Causal attention over sequences that lie end to end. Tensors are [tokens, heads, head size].

`rows` gives, for each sequence, where its tokens lie. Sequences that begin alike share rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.data.batching import by_similar_length
from rlhf.models.buffers import rows_of, to_device
from rlhf.types import Ints

TILE = 64


class PaddedAttention:
    """Runs on groups of similar length, padded on the right, where no mask is needed. It makes few calls."""

    def __init__(self, rows: Sequence[Ints], device: torch.device) -> None:
        places = np.empty(max(own[-1] for own in rows) + 1, np.int64)
        self._shapes: list[tuple[int, int]] = []
        gathers, offset = [], 0
        for group in by_similar_length([len(own) for own in rows]):
            width = len(rows[group[0]])
            self._shapes.append((len(group), width))
            for index in group:
                places[rows[index]] = offset + np.arange(len(rows[index]))
                gathers.append(rows[index].take(np.arange(width), mode="clip"))
                offset += width
        self._gather, self._places = to_device(np.concatenate(gathers), device), to_device(places, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sizes = [rows * width for rows, width in self._shapes]
        padded = [tensor.index_select(0, self._gather).split(sizes) for tensor in (query, key, value)]
        outputs = [
            _causal_attention(*(part.unflatten(0, shape).transpose(1, 2) for part in parts), scale=scale)
            .transpose(1, 2)
            .flatten(0, 1)
            for shape, *parts in zip(self._shapes, *padded, strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._places)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, *, scale: float) -> Tensor:
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    if query.device.type != "cpu" or not (query.requires_grad or key.requires_grad or value.requires_grad):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    # The CPU's fused backward pass is wrong by tens of percent where scores are as large as pythia-14m's.
    mask = _future(query.shape[2])
    scores = torch.baddbmm(mask, query.float().flatten(0, 1), key.float().flatten(0, 1).mT, alpha=scale)
    return (scores.softmax(-1) @ value.float().flatten(0, 1)).view(value.shape).to(value.dtype)


class _Tile(NamedTuple):
    queries: slice  # rows
    keys: slice  # positions in the sequence


class TiledAttention:
    """For long sequences on a CPU. It takes a few queries at a time, and only the keys that those can see.

    A shared row is computed once. Rows that come before `first_read[i]` in every sequence i are left at zero.
    """

    def __init__(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> None:
        self._sequences: list[tuple[Tensor | slice, list[_Tile]]] = []
        needed = np.zeros(max(own[-1] for own in rows) + 1, bool)
        for own, first in zip(rows, first_read or [0] * len(rows), strict=True):
            needed[own[first:]] = True
        for own in rows:
            positions = np.flatnonzero(needed[own])
            needed[own] = False
            runs = np.split(positions, np.flatnonzero(np.diff(own[positions]) > 1) + 1)
            parts = [part for run in runs if len(run) for part in np.array_split(run, max(1, round(len(run) / TILE)))]
            if tiles := [_Tile(slice(own[part[0]], own[part[-1]] + 1), slice(part[-1] + 1)) for part in parts]:
                unbroken = own[-1] - own[0] == len(own) - 1
                self._sequences.append((slice(own[0], own[-1] + 1) if unbroken else torch.from_numpy(own), tiles))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = _for_each_head(key, query).float(), _for_each_head(value, query).float()
        return _Tiled.apply(query.float(), keys, values, scale, self._sequences).to(value.dtype)


class _Tiled(torch.autograd.Function):
    """By hand, because autograd would fill a whole tensor of zeros for every slice."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, sequences: Any) -> Tensor:
        result, saved = value.new_zeros(value.shape), []
        queries, outputs = query.transpose(0, 1), result.transpose(0, 1)
        future = _future(2 * TILE)
        for rows, tiles in sequences:
            keys, values = (rows_of(tensor, rows).transpose(0, 1) for tensor in (key, value))
            for tile in tiles:
                scores = torch.bmm(queries[:, tile.queries] * scale, keys[:, tile.keys].mT)
                count = scores.shape[1]
                scores[:, :, -count:].add_(future[:count, :count])
                weights = torch.softmax(scores, -1, out=scores)
                outputs[:, tile.queries] = torch.bmm(weights, values[:, tile.keys])
                if any(ctx.needs_input_grad):
                    saved.append(weights)
        ctx.scale, ctx.sequences = scale, sequences
        ctx.save_for_backward(query, key, value, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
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
        return for_query, for_key, for_value, None, None


def _future(size: int) -> Tensor:
    return torch.full((size, size), -torch.inf).triu_(1)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeats keys or values that several query heads share. Heads are the second dimension."""
    sharing = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(sharing, 1) if sharing > 1 else shared
