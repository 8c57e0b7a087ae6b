"""Reference causal attention, over packed sequences or a KV cache. Tensors are [tokens, heads, head size].

`rows` gives the row indices of each sequence's tokens. Sequences with a common prefix share its rows.
With a sliding `window`, a token attends to only that many tokens, itself included.
`sinks` [heads] are the scores of one more key for each head, whose value is zero.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rlhf import backends
from rlhf.types import Ints

_LEAST_BLOCK = 512  # queries


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor: ...


class AttendWithSinks(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor
    ) -> Tensor: ...


class PaddedAttention:
    """Right-pads groups of sequences of similar length, so it needs no padding mask and few kernel launches."""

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
        self._gather, self._places = (backends.to_device(part, device) for part in (np.concatenate(gathers), places))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        sizes = [rows * width for rows, width in self._shapes]
        padded = [tensor.index_select(0, self._gather).split(sizes) for tensor in (query, key, value)]
        outputs = []
        for shape, *parts in zip(self._shapes, *padded, strict=True):
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
            inputs = query, repeat_kv(key, query), repeat_kv(value, query), scale, window
            output = self._causal(*inputs) if sinks is None else _by_blocks(*inputs, sinks[:, None, None])
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._places)

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if not window or query.shape[2] <= window:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        return _by_blocks(query, key, value, scale, window, None)


def _by_blocks(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """A mask saves no work, so each block of queries gets only the keys that its windows cover."""
    outputs, width = [], query.shape[2]
    block = width if query.is_cpu and sinks is None else max(window or 0, _LEAST_BLOCK)
    for start in range(0, width, block):
        first, end = max(0, start + 1 - (window or width)), min(start + block, width)
        mask = visible(torch.arange(start - first, end - first, device=query.device), end - first, window)
        parts = query[:, :, start:end], key[:, :, first:end], value[:, :, first:end]
        outputs.append(masked_attention(*parts, mask, scale, sinks))
    return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Takes PyTorch's layout, [sequences, heads, tokens, head size]. `sinks` must broadcast to the queries' scores."""
    if sinks is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        scores = (query.float() @ key.float().mT * scale).masked_fill(~mask, -torch.inf)
        kept = (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        return (scores.softmax(-1) @ value.float() * kept).to(value.dtype)

    if not torch.is_grad_enabled():
        return attend(query, key, value, sinks)
    # The scores are recomputed for the backward pass, since they grow with the square of the length.
    return checkpoint(attend, query, key, value, sinks.clone(), use_reentrant=False, preserve_rng_state=False)


class KVCache:
    """Live sequences fill the first slots, so a finished one costs nothing and its slot is reused."""

    positions: Tensor  # of the current step's tokens
    is_live: Tensor  # false for the current step's padding rows, which must leave their slot's state as it is
    routing: object = None  # the current step's, which the model's routers fill in
    overruns = False  # whether a row may step past `max_tokens`, with meaningless results
    token_limit = 2**62  # of all slots together. It allocates more only if they need it.

    def __init__(self, device: torch.device, slots: int, max_tokens: int) -> None:
        self.backend, self.slots, self.max_tokens = backends.backend_for(device), slots, max_tokens
        self.width = max_tokens  # each slot's current capacity, in tokens
        self.lengths: list[int] = []  # on the host, so that no step waits for the device
        self.layers: dict[int, Tensor] = {}  # [key or value, slot, head, position, head size]
        self.states: dict[int, list[Tensor]] = {}  # those of the recurrent layers, each [slot, ...]
        self.state_rows = slots

    def take_over(self, earlier: "KVCache") -> None:
        """Reuses the memory and CUDA graphs of a finished cache. The model's tensors must not have moved since."""

    def finish(self) -> bool:
        """Frees what is not worth keeping, and returns whether anything is left for the next cache's `take_over`."""
        return False

    def held_tokens(self) -> int:
        """Returns how many tokens take up memory."""
        return sum(self.lengths)

    def make_room(self, tokens: int) -> None:
        """Makes room for sequences this long. If never called, slots hold `max_tokens`, which episodes seldom need."""
        if self.layers and tokens <= self.width:
            return
        self.width = min(self.max_tokens, max(tokens, self.width * 3 // 2)) if self.layers else tokens
        for layer, cache in self.layers.items():
            self.layers[layer] = F.pad(cache, (0, 0, 0, self.width - cache.shape[3]))

    def read(self, slot: int, length: int) -> dict[int, Tensor]:
        """Returns a copy of a slot's first tokens: for each layer, [key or value, token, head, head size]."""
        return {layer: cache[:, slot, :, :length].transpose(1, 2).clone() for layer, cache in self.layers.items()}

    def cache_for(self, layer: int, value: Tensor) -> Tensor:
        if layer not in self.layers:
            shape = (2, self.slots, value.shape[1], self.width, value.shape[2])
            self.layers[layer] = self.backend.empty(shape, value.dtype).zero_()
        return self.layers[layer]

    def states_for(self, layer: int, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Returns a recurrent layer's states. `shapes` are those of one slot."""
        if layer not in self.states:
            pairs = zip(shapes, dtypes, strict=True)
            self.states[layer] = [
                self.backend.empty((self.state_rows, *shape), dtype).zero_() for shape, dtype in pairs
            ]
        return self.states[layer]

    def clear_states(self, slots: slice) -> None:
        for state in chain.from_iterable(self.states.values()):
            state[slots].zero_()

    def copy_states(self, moves: list[tuple[int, int]]) -> None:
        if moves and self.states:
            sources, slots = self.backend.upload(moves).unbind(1)
            for state in chain.from_iterable(self.states.values()):
                state[slots] = state[sources]

    def write(self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = self.cache_for(layer, value)
        cache[0][slots, :, positions], cache[1][slots, :, positions] = key.to(value.dtype), value
        return cache

    def copy(self, moves: list[tuple[int, int]]) -> None:
        """Copies the first slot of each pair to the second."""
        self.copy_states(moves)
        if moves:
            width = max(self.lengths[source] for source, _ in moves)
            sources, slots = self.backend.upload(moves).unbind(1)
            for cache in self.layers.values():
                cache[:, slots, :, :width] = cache[:, sources, :, :width]

    def fork(self, pairs: list[tuple[int, int]]) -> None:
        """Gives the second slot of each pair, which must be empty, the tokens of the first."""
        self.copy(pairs)
        for source, slot in pairs:
            self.lengths[slot] = self.lengths[source]

    def keep(self, rows: Sequence[int]) -> None:
        self.copy([(source, slot) for slot, source in enumerate(rows) if source != slot])
        self.lengths = [self.lengths[row] for row in rows]

    def step(
        self, forward: Callable[..., tuple[Tensor, ...]], *inputs: Tensor, kind: Hashable = None
    ) -> tuple[Tensor, ...]:
        """Runs one decoding step. `forward` runs the entire model, and must be the same for all steps of a `kind`.

        It reads `positions` and calls `attend`. Its inputs and outputs have a row for each live slot.
        """
        self.positions = self.backend.upload(self.lengths)
        self._live = torch.arange(len(self.lengths), device=self.positions.device)
        self.is_live = self._live >= 0
        self._masks: dict[int | None, Tensor] = {}
        result = forward(*inputs)
        self.lengths = [length + 1 for length in self.lengths]
        return result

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
        """Appends one token to each live slot, and returns its attention output."""
        cache = self.write(layer, self._live, self.positions, key, value)
        if window not in self._masks:
            self._masks[window] = visible(self.positions, max(self.lengths) + 1, window)[:, None, None]
        # Query heads that share a KV head are treated as query positions, so the cache is never repeated.
        grouped = query.unflatten(1, (key.shape[1], -1)).to(cache.dtype)
        outputs, sinks = [], None if sinks is None else sinks.view(key.shape[1], -1, 1)
        for slots in self._slot_groups():
            width = max(self.lengths[slots]) + 1
            (keys, values), mask = cache[:, slots, :, :width], self._masks[window][slots, ..., :width]
            outputs.append(masked_attention(grouped[slots], keys, values, mask, scale, sinks))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)

    def _slot_groups(self) -> list[slice]:
        return [slice(len(self.lengths))]


def visible(positions: Tensor, width: int, window: int | None) -> Tensor:
    """Returns the causal mask: which of the first `width` keys the query at each position attends to."""
    distances = positions[:, None] - torch.arange(width, device=positions.device)
    return (distances >= 0) & (distances < (window or width))


def repeat_kv(shared: Tensor, query: Tensor) -> Tensor:
    """Repeats keys or values for grouped-query attention. Heads are the second dimension."""
    sharing = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(sharing, 1) if sharing > 1 else shared


def by_similar_length(lengths: Sequence[int], least_fill: float = 0.75, slack: int = 8) -> list[list[int]]:
    """Groups indices so that padding each group to its longest wastes little."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not groups or lengths[index] + slack < least_fill * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(index)
    return groups
