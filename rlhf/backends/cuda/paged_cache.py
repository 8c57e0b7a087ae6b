"""A KV cache in pages, whose decoding step has fixed shapes and is replayed as a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends.attention import KVCache, visible
from rlhf.backends.cuda.graphs import Replay

PAGE = 16  # tokens
_WIDTH_STEP = 16  # pages, so that prompts of similar length share their graphs
_GROWTH = 1.5
_KEPT_SHARE = 1 / 16  # of GPU memory. A larger cache is freed, with its graphs, to make room for the update.


class _Batch:
    """The static inputs of a step of one shape. Padding rows point at the start of page 0, which no slot owns."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.table = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self.positions, self.last = (torch.zeros(rows, dtype=torch.long, device=device) for _ in range(2))
        self.replays: dict[Hashable, Replay] = {}


class PagedCache(KVCache):
    """`table` gives each slot's pages, and 0 for none. A page is free when no slot lists it.

    `layers` holds [key or value, page * PAGE + offset, head, head size], and grows with the pages in use.
    """

    overruns = True

    def __init__(self, device: torch.device, slots: int, max_tokens: int) -> None:
        super().__init__(device, slots, max_tokens)
        self.table = np.zeros((slots, -(-max_tokens // (PAGE * _WIDTH_STEP)) * _WIDTH_STEP), np.int64)
        self.capacity = 1
        self._batches: dict[tuple[int, int], _Batch] = {}
        self._covered: list[int] = []  # the lengths for which `_uploaded` has pages
        self._steps_left = 0  # until the device needs a new table

    def take_over(self, earlier: KVCache) -> None:
        assert isinstance(earlier, PagedCache)
        self.layers, self.capacity, self._batches = earlier.layers, earlier.capacity, earlier._batches
        for pool in self.layers.values():
            pool.zero_()  # a NaN left by rolled-back weights would survive masking

    def is_worth_keeping(self) -> bool:
        return sum(pool.nbytes for pool in self.layers.values()) <= _KEPT_SHARE * self.backend.total_memory()

    def make_room(self, tokens: int) -> None:
        """Does nothing, since pages are allocated as tokens arrive."""

    def read(self, slot: int, length: int) -> dict[int, Tensor]:
        places = self.backend.upload((self.table[slot, :, None] * PAGE + np.arange(PAGE)).ravel()[:length])
        return {layer: pool[:, places] for layer, pool in self.layers.items()}

    def cache_for(self, layer: int, value: Tensor) -> Tensor:
        if layer not in self.layers:
            self.layers[layer] = value.new_zeros(2, self.capacity * PAGE, *value.shape[1:])
        return self.layers[layer]

    def write(self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._covered != self.lengths:
            self._reserve(0)
            self._covered, self._uploaded = list(self.lengths), self.backend.upload(self.table)
        pool, places = self.cache_for(layer, value), self._uploaded[slots, positions // PAGE] * PAGE + positions % PAGE
        pool[0, places], pool[1, places] = key.to(value.dtype), value
        return pool

    def fork(self, pairs: list[tuple[int, int]]) -> None:
        """Shares the full pages. Each fork gets its own copy of the last, partial page, which it goes on writing."""
        for source, slot in pairs:
            full = self.lengths[source] // PAGE
            self.table[slot, :full], self.lengths[slot] = self.table[source, :full], self.lengths[source]
        self._reserve(0)
        ends = [self.table[list(pair), self.lengths[pair[0]] // PAGE] for pair in pairs if self.lengths[pair[0]] % PAGE]
        if ends:
            sources, copies = self.backend.upload(ends).unbind(1)
            for pages in (pool.unflatten(1, (-1, PAGE)) for pool in self.layers.values()):
                pages[:, copies] = pages[:, sources]

    def keep(self, rows: Sequence[int]) -> None:
        kept, self.table = self.table[list(rows)], np.zeros_like(self.table)
        self.table[: len(rows)], self.lengths = kept, [self.lengths[row] for row in rows]
        self._covered, self._steps_left = [], 0

    def step(
        self, forward: Callable[..., tuple[Tensor, ...]], *inputs: Tensor, kind: Hashable = None
    ) -> tuple[Tensor, ...]:
        if not self._steps_left:
            self._prepare()
        batch = self._batch

        def advance(*padded: Tensor) -> tuple[Tensor, ...]:
            outputs = forward(*padded)
            torch.minimum(batch.positions + 1, batch.last, out=batch.positions)
            return outputs

        if kind not in batch.replays:
            batch.replays[kind] = Replay(inputs, len(batch.table))
        others = (replay for each in self._batches.values() for replay in each.replays.values())
        outputs = batch.replays[kind].run(advance, inputs, others, self.backend.uses("cuda_graphs"))
        self.lengths, self._steps_left = [length + 1 for length in self.lengths], self._steps_left - 1
        return outputs

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        attend = attend_by_kernel if self.backend.uses("paged_attention") else attend_by_gathering
        pool = self.cache_for(layer, value)
        return attend(
            query.to(pool.dtype), key.to(pool.dtype), value, pool, self._batch.table, self.positions, scale, window
        )

    def _prepare(self) -> None:
        """Uploads everything that the device needs for the next `PAGE` steps."""
        self._reserve(PAGE)
        count, width = len(self.lengths), self.table.shape[1]
        rows = max(8, 1 << (count - 1).bit_length()) if count <= 64 else -(-count // 64) * 64
        if (rows, width) not in self._batches:
            self._batches[rows, width] = _Batch(rows, width, self.backend.device)
        self._batch = batch = self._batches[rows, width]
        own, state = self.table[:count], np.zeros((rows, width + 2), np.int64)
        state[:count, 2:] = np.where(own, own, own[:, :1])  # so that no row reads what the padding rows write
        state[:count, 0], state[:count, 1] = np.minimum(self.lengths, self.max_tokens - 1), self.max_tokens - 1
        uploaded = self.backend.upload(state)
        batch.positions[:], batch.last[:], batch.table[:] = uploaded[:, 0], uploaded[:, 1], uploaded[:, 2:]
        self.positions, self._steps_left = batch.positions, PAGE

    def _reserve(self, ahead: int) -> None:
        """Gives each slot pages for its tokens and for `ahead` more."""
        ends = np.minimum(np.array(self.lengths) + ahead, self.max_tokens)
        table = self.table[: len(ends)]
        missing = (table == 0) & (np.arange(table.shape[1]) * PAGE < ends[:, None])
        used = np.union1d(table, [0])
        if (needed := len(used) + int(missing.sum())) > self.capacity:
            self._grow(min(int(needed * _GROWTH), self.slots * -(-self.max_tokens // PAGE) + 1))
        table[missing] = np.setdiff1d(np.arange(self.capacity), used)[: missing.sum()]
        self._steps_left = 0

    def _grow(self, capacity: int) -> None:
        self._batches.clear()  # their graphs hold the old addresses
        for layer, pool in self.layers.items():
            self.layers[layer] = F.pad(pool, (0, 0, 0, 0, 0, (capacity - self.capacity) * PAGE))
        self.capacity = capacity


def attend_by_gathering(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """The kernel's reference implementation. It writes one token for each row of `table` to `pool`, and attends."""
    places = (table[:, :, None].long() * PAGE + torch.arange(PAGE, device=table.device)).flatten(1)
    new = places.gather(1, positions[:, None])[:, 0]
    pool[0, new], pool[1, new] = key, value
    keys, values = pool[:, places].transpose(2, 3)
    grouped, mask = query.unflatten(1, (key.shape[1], -1)), visible(positions, places.shape[1], window)
    return F.scaled_dot_product_attention(grouped, keys, values, mask[:, None, None], scale=scale).flatten(1, 2)


def attend_by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    from rlhf.backends.cuda import paged_attention  # Triton may be missing

    output = torch.empty_like(query := query.contiguous())
    tensors = query, key.contiguous(), value.contiguous(), *pool.unbind(), table, positions, output
    sizes = paged_attention.constants(query.shape[1], key.shape[1], key.shape[2], pool.element_size(), PAGE)
    numbers = float(scale), table.shape[1], window or table.shape[1] * PAGE
    paged_attention.attend[len(query), key.shape[1]](*tensors, *numbers, **sizes, **paged_attention.OPTIONS)
    return output
