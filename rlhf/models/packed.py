"""The fast path: packed sequences, a fused head, and a KV cache that is allocated once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlhf.data.batching import by_token_budget
from rlhf.models import attention
from rlhf.models.buffers import recycled, to_device
from rlhf.models.fused_attention import attend_to_cache
from rlhf.models.head import FusedHead, OwnLogits
from rlhf.models.language_model import LanguageModel, inputs_of
from rlhf.models.native import library
from rlhf.models.packing import Packed, enable_packing, run_body
from rlhf.types import Tokens

PREFILL_TOKENS = 2048
_SLOTS_PER_RUN = 8


class PackedModel(LanguageModel):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model)
        enable_packing(model)
        head = model.get_output_embeddings()
        self.head = FusedHead(head, dtype) if isinstance(head, nn.Linear) else OwnLogits(head.out_features)

    def features(self, hidden: Tensor) -> Tensor:
        """A head that has an adapter cannot be fused."""
        return hidden if isinstance(self.head, FusedHead) else self.model.get_output_embeddings()(hidden)

    def read(self, batch: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        hidden = packed_states(self.model, [inputs_of(t) for t in batch], [t.targets - 1 for t in batch])
        return hidden, self.features(hidden)

    def decoder(self, rows: int, max_tokens: int) -> "CachedDecoder":
        return CachedDecoder(self, rows, max_tokens)


def packed_states(model: Any, sequences: Sequence[Any], positions: Sequence[Any]) -> Tensor:
    """The last hidden states at the given positions of each sequence."""
    layout = Packed(sequences, model.device, positions, model.config.num_hidden_layers - 1)
    return run_body(model, layout.ids, layout).index_select(0, to_device(layout.rows_at(positions), model.device))


class CachedDecoder:
    """Live rows fill the first slots of the cache, so a finished row costs nothing and its slot is used again."""

    def __init__(self, language_model: PackedModel, slots: int, max_tokens: int) -> None:
        self.model, self.head, self.device = language_model.model, language_model.head, language_model.device
        self.features, self.slots, self.max_tokens = language_model.features, slots, max_tokens
        self.lengths: list[int] = []  # on the host, so that no step waits for the device
        self.layers: dict[int, Tensor] = {}  # [key or value, slot, head, position, head size]

    @property
    def room(self) -> int:
        return self.slots - len(self.lengths)

    def add(self, prompts: Sequence[Sequence[int]]) -> None:
        first_slot: dict[tuple[int, ...], int] = {}
        twins = []
        for prompt in prompts:
            slot = len(self.lengths)
            self.lengths.append(len(prompt) - 1)
            if len(prompt) > 1 and (source := first_slot.setdefault(tuple(prompt[:-1]), slot)) != slot:
                twins.append((source, slot))
        distinct = list(first_slot)
        for group in by_token_budget([len(prefix) for prefix in distinct], PREFILL_TOKENS):
            prefixes = [distinct[index] for index in group]
            prefill = _Prefill(self, prefixes, [first_slot[prefix] for prefix in prefixes])
            run_body(self.model, prefill.ids, prefill)
        self._copy(twins)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # Our kernel would notice neither.
        if len(tokens) != len(self.lengths) or min(self.lengths) < 0:
            raise ValueError(f"A step takes one token for each of the {len(self.lengths)} prompts, none of them empty.")
        if len(self.lengths) > self.slots or max(self.lengths) >= self.max_tokens:
            raise IndexError(f"The cache has room for {self.slots} sequences of {self.max_tokens} tokens.")
        hidden = run_body(self.model, tokens, _Step(self))
        self.lengths = [length + 1 for length in self.lengths]
        return hidden, self.head(self.features(hidden)).float()

    def keep(self, rows: Sequence[int]) -> None:
        self._copy([(source, slot) for slot, source in enumerate(rows) if source != slot])
        self.lengths = [self.lengths[row] for row in rows]

    def cache_for(self, layer: int, value: Tensor) -> Tensor:
        if layer not in self.layers:
            shape = (2, self.slots, value.shape[1], self.max_tokens, value.shape[2])
            self.layers[layer] = recycled(shape, value.dtype, value.device).zero_()
        return self.layers[layer]

    def write(self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = self.cache_for(layer, value)
        cache[0][slots, :, positions], cache[1][slots, :, positions] = key.to(value.dtype), value
        return cache

    def _copy(self, moves: list[tuple[int, int]]) -> None:
        if moves:
            width = max(self.lengths[source] for source, _ in moves)
            sources, slots = to_device(moves, self.device).unbind(1)
            for cache in self.layers.values():
                cache[:, slots, :, :width] = cache[:, sources, :, :width]


class _Prefill(Packed):
    def __init__(self, decoder: CachedDecoder, prefixes: list[tuple[int, ...]], slots: list[int]) -> None:
        reads = [np.zeros(1, np.int64)] * len(prefixes)  # only the cache is wanted, but a layer needs some rows
        last_layer = decoder.model.config.num_hidden_layers - 1
        super().__init__([np.array(prefix) for prefix in prefixes], decoder.device, reads, last_layer)
        self.decoder = decoder
        self.slots = to_device(np.repeat(slots, [len(prefix) for prefix in prefixes]), decoder.device)
        self.sources = to_device(np.concatenate(self.rows), decoder.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.decoder.write(layer, self.slots, *(tensor[self.sources] for tensor in (self.positions, key, value)))
        return super().attend(layer, query, key, value, scale)


class _Step:
    read_rows: Tensor | None = None

    def __init__(self, decoder: CachedDecoder) -> None:
        lengths, device, width = decoder.lengths, decoder.device, max(decoder.lengths) + 1
        self.decoder, self.positions = decoder, to_device(lengths, device)
        self.slots = torch.arange(len(lengths), device=device)
        self.visible = (torch.arange(width, device=device) <= self.positions[:, None])[:, None, None]
        # Reading the cache is what costs a CPU time, so a run of short rows reads no more than its longest needs.
        size = _SLOTS_PER_RUN if device.type == "cpu" and width - min(lengths) > attention.TILE else len(lengths)
        runs = [slice(start, min(start + size, len(lengths))) for start in range(0, len(lengths), size)]
        self.runs = [(slots, max(lengths[slots]) + 1) for slots in runs]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if library.takes(value):
            return attend_to_cache(query, key, value, self.decoder.cache_for(layer, value), self.positions, scale)
        cache = self.decoder.write(layer, self.slots, self.positions, key, value)
        # Query heads that share a key head stand in for query positions, so the cache is never repeated.
        grouped = query.unflatten(1, (key.shape[1], -1)).to(cache.dtype)
        outputs = []
        for slots, width in self.runs:
            (keys, values), visible = cache[:, slots, :, :width], self.visible[slots, ..., :width]
            outputs.append(F.scaled_dot_product_attention(grouped[slots], keys, values, visible, scale=scale))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)
