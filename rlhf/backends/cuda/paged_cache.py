"""A KV cache in pages, whose decoding step has fixed shapes and is replayed as a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends.attention import KVCache, masked_attention, visible
from rlhf.backends.cuda.graphs import Replay

PAGE = 16  # tokens
_KERNEL_WIDTH = 8192  # pages. The kernel reads only those in use, so one graph serves sequences of any length.
_LEAST_WIDTH = 16  # pages, when gathering
_GROWTH = 1.5
_KEPT_SHARE = 1 / 16  # of GPU memory. Pages or states beyond it are freed with their graphs, for the update.


class _Batch:
    """The static inputs of a step of one shape. Padding rows point at the start of page 0, which no slot owns."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.table = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self.positions, self.last = (torch.zeros(rows, dtype=torch.long, device=device) for _ in range(2))
        self.is_live = torch.zeros(rows, dtype=torch.bool, device=device)
        self.replays: dict[Hashable, Replay] = {}


class PagedCache(KVCache):
    """`table` gives each slot's pages, and 0 for none. A page is free when no slot lists it.

    `layers` holds [key or value, page * PAGE + offset, head, head size], and grows with the pages in use.
    """

    overruns = True

    def __init__(self, device: torch.device, slots: int, max_tokens: int) -> None:
        super().__init__(device, slots, max_tokens)
        self.table = np.zeros((slots, -(-max_tokens // PAGE)), np.int64)
        self.capacity, self.state_rows = 1, _padded(slots)
        self._has_kernel = self.backend.uses("paged_attention")
        self._addresses: dict[int, Tensor] = {}  # where the kernel finds each layer's keys and values
        self._batches: dict[tuple[int, int], _Batch] = {}
        self._captured: set[Hashable] = set()  # the kinds of step that have a graph for every number of rows
        self._covered: list[int] = []  # the lengths for which `_uploaded` has pages
        self._steps_left = 0  # until the device needs a new table

    def take_over(self, earlier: KVCache) -> None:
        assert isinstance(earlier, PagedCache)
        if earlier.states and earlier.state_rows < self.state_rows:
            return
        self.layers, self.capacity = earlier.layers, earlier.capacity
        if earlier.states:
            self.states, self.state_rows = earlier.states, earlier.state_rows
        self._addresses, self._batches = earlier._addresses, earlier._batches
        for pool in () if self._has_kernel else self.layers.values():
            pool.zero_()  # a NaN left by rolled-back weights would survive masking

    def finish(self) -> bool:
        if self._has_kernel:
            self._resize(1)
        held = chain(self.layers.values(), *self.states.values())
        return sum(tensor.nbytes for tensor in held) <= _KEPT_SHARE * self.backend.total_memory()

    def held_tokens(self) -> int:
        return PAGE * int(self._used_pages().sum())

    def make_room(self, tokens: int) -> None:
        """Does nothing, since pages are allocated as tokens arrive."""

    def read(self, slot: int, length: int) -> dict[int, Tensor]:
        places = self.backend.upload((self.table[slot, :, None] * PAGE + np.arange(PAGE)).ravel()[:length])
        return {layer: pool[:, places] for layer, pool in self.layers.items()}

    def cache_for(self, layer: int, value: Tensor) -> Tensor:
        if layer not in self.layers:
            self._place(layer, value.new_zeros(2, self.capacity * PAGE, *value.shape[1:]))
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
        self.copy_states(pairs)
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
        self.copy_states([(source, slot) for slot, source in enumerate(rows) if source != slot])
        kept, self.table = self.table[list(rows)], np.zeros_like(self.table)
        self.table[: len(rows)], self.lengths = kept, [self.lengths[row] for row in rows]
        self._covered, self._steps_left = [], 0

    def step(
        self, forward: Callable[..., tuple[Tensor, ...]], *inputs: Tensor, kind: Hashable = None
    ) -> tuple[Tensor, ...]:
        if not self._steps_left:
            self._prepare()
        live = self._batch
        if self._has_kernel and self.backend.uses("cuda_graphs") and kind not in self._captured:
            # Every size is captured now, so that no later iteration stops for one. The largest sets the pool's size.
            for rows in sorted(set(map(_padded, range(1, self.slots + 1))), reverse=True):
                if kind not in (batch := self._batch_of(rows, live.table.shape[1])).replays and batch is not live:
                    for stale in (batch.table, batch.positions, batch.last, batch.is_live):
                        stale.zero_()
                    self._run(batch, forward, [each[:0] for each in inputs], kind)
            self._captured.add(kind)
        outputs = self._run(live, forward, inputs, kind)
        self.lengths, self._steps_left = [length + 1 for length in self.lengths], self._steps_left - 1
        return outputs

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
        pool = self.cache_for(layer, value)
        inputs, rest = (query.to(pool.dtype), key.to(pool.dtype), value), (self._batch.table, self.positions, scale)
        if self._has_kernel:
            return attend_by_kernel(*inputs, self._addresses[layer], *rest, window, sinks)
        return attend_by_gathering(*inputs, pool, *rest, window, sinks)

    def _run(
        self, batch: _Batch, forward: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor], kind: Hashable
    ) -> tuple[Tensor, ...]:
        def advance(*padded: Tensor) -> tuple[Tensor, ...]:
            outputs = forward(*padded)
            torch.minimum(batch.positions + 1, batch.last, out=batch.positions)
            return outputs

        self._batch, self.positions, self.is_live = batch, batch.positions, batch.is_live
        if kind not in batch.replays:
            batch.replays[kind] = Replay(inputs, len(batch.table))
        others = (replay for each in self._batches.values() for replay in each.replays.values())
        return batch.replays[kind].run(advance, inputs, others, self.backend.uses("cuda_graphs"))

    def _batch_of(self, rows: int, width: int) -> _Batch:
        if (rows, width) not in self._batches:
            self._batches[rows, width] = _Batch(rows, width, self.backend.device)
        return self._batches[rows, width]

    def _prepare(self) -> None:
        """Uploads everything that the device needs for the next `PAGE` steps."""
        self._reserve(PAGE)
        count, pages = len(self.lengths), min(max(self.lengths) // PAGE + 2, self.table.shape[1])
        least, needed = (_KERNEL_WIDTH, self.table.shape[1]) if self._has_kernel else (_LEAST_WIDTH, pages)
        rows, width = _padded(count), max(least, 1 << (needed - 1).bit_length())
        self._batch = batch = self._batch_of(rows, width)
        columns = pages if self._has_kernel else width
        own, state = self.table[:count, :pages], np.zeros((rows, columns + 2), np.int32)
        state[:count, 2:] = own[:, :1]  # so that no row reads what the padding rows write
        state[:count, 2 : pages + 2] = np.where(own, own, own[:, :1])
        state[:count, 0], state[:count, 1] = np.minimum(self.lengths, self.max_tokens - 1), self.max_tokens - 1
        uploaded = self.backend.upload(state, torch.int32)
        batch.positions[:], batch.last[:], batch.table[:, :columns] = uploaded[:, 0], uploaded[:, 1], uploaded[:, 2:]
        batch.is_live[:count], batch.is_live[count:] = True, False
        self._steps_left = PAGE

    def _used_pages(self) -> np.ndarray:
        used = np.zeros(self.capacity, bool)
        used[0] = used[self.table[: len(self.lengths), : max(self.lengths, default=0) // PAGE + 2]] = True
        return used

    def _reserve(self, ahead: int) -> None:
        """Gives each slot pages for its tokens and for `ahead` more."""
        ends = np.minimum(np.array(self.lengths) + ahead, self.max_tokens)
        table = self.table[: len(ends), : -(-ends.max(initial=0) // PAGE)]
        missing = (table == 0) & (np.arange(table.shape[1]) * PAGE < ends[:, None])
        if (needed := int(self._used_pages().sum() + missing.sum())) > self.capacity:
            most = min(self.table.size + 1, self.token_limit // PAGE)
            self._resize(max(needed, min(int(needed * _GROWTH), most)))
        table[missing] = np.flatnonzero(~self._used_pages())[: missing.sum()]
        self._steps_left = 0

    def _resize(self, capacity: int) -> None:
        if not self._has_kernel:
            self._batches.clear()  # their graphs hold the old addresses
        for layer in self.layers:
            self._place(layer, F.pad(self.layers[layer], (0, 0, 0, 0, 0, (capacity - self.capacity) * PAGE)))
        self.capacity = capacity

    def _place(self, layer: int, pool: Tensor) -> None:
        self.layers[layer], addresses = pool, self.backend.upload(addresses_of(pool))
        self._addresses.setdefault(layer, addresses).copy_(addresses)


def _padded(rows: int) -> int:
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


def addresses_of(pool: Tensor) -> list[int]:
    return [part.data_ptr() for part in pool]


def attend_by_gathering(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The kernel's reference implementation. It writes one token for each row of `table` to `pool`, and attends."""
    places = (table[:, :, None].long() * PAGE + torch.arange(PAGE, device=table.device)).flatten(1)
    new = places.gather(1, positions[:, None])[:, 0]
    pool[0, new], pool[1, new] = key, value
    if window and window < places.shape[1]:  # only the window is gathered
        first = (positions + 1 - window).clamp(min=0)
        places, positions = (
            places.gather(1, first[:, None] + torch.arange(window, device=first.device)),
            positions - first,
        )
    keys, values = pool[:, places].transpose(2, 3)
    grouped, mask = query.unflatten(1, (key.shape[1], -1)), visible(positions, places.shape[1], None)
    sinks = None if sinks is None else sinks.view(key.shape[1], -1, 1)
    return masked_attention(grouped, keys, values, mask[:, None, None], scale, sinks).flatten(1, 2)


def attend_by_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    from rlhf.backends.cuda import paged_attention as kernels  # Triton may be missing

    (rows, query_heads, size), heads = query.shape, key.shape[1]
    inputs = [part if part.stride()[1:] == (size, 1) else part.contiguous() for part in (query, key, value)]
    sizes, splits = kernels.constants(query_heads, heads, size, key.element_size(), PAGE), kernels.splits(rows * heads)
    output, log_totals = query.new_empty(query.shape), query.new_empty(rows, query_heads, splits, dtype=torch.float32)
    parts = output if splits == 1 else log_totals.new_empty(*log_totals.shape, size)
    numbers = float(scale), *(part.stride(0) for part in inputs), table.shape[1], window or table.shape[1] * PAGE
    tensors = *inputs, addresses, table, positions, parts, log_totals
    kernels.attend[heads, rows, splits](*tensors, *numbers, **sizes, **kernels.OPTIONS)
    if splits > 1:
        kernels.combine[(rows * query_heads,)](parts, log_totals, output, splits, size, sizes["COLUMNS"], num_warps=1)
    return output if sinks is None else output.mul_((log_totals.logsumexp(2) - sinks).sigmoid()[..., None])
