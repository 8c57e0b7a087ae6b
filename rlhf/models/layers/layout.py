"""Runs a Hugging Face body on packed sequences, with no padding, and computes a shared prefix only once.

The model sees one long row. Its attention layers call back into a `Layout`, which knows where the sequences are.
"""

from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from rlhf.backends import backend_for
from rlhf.models.families import family_of
from rlhf.models.layers.skipped_rows import skip_rows
from rlhf.models.structure import text_body, text_config
from rlhf.types import Ints

ATTENTION = "rlhf_packed"
_WORTH_SKIPPING = 0.9


class Layout(Protocol):
    positions: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """All tensors are [tokens, heads, head size]."""


def can_pack(config: PreTrainedConfig) -> bool:
    # Dynamic rotary embeddings depend on the batches that came before.
    return family_of(config).packs(text_config(config)) and not rotary_settings(config, "dynamic")


def rotary_settings(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    """Returns the RoPE settings whose `rope_type` is `kind`. Each layer type may have its own."""
    settings = getattr(text_config(config), "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and each.get("rope_type") == kind]


def enable_packing(model: PreTrainedModel, attention_dtype: torch.dtype | None = None) -> None:
    """Attention and its cache use `attention_dtype`, or else the activations' dtype."""
    text_body(model).set_attn_implementation(ATTENTION)
    (family := family_of(model.config)).streamline(model)
    for layer in text_body(model).get_submodule(family.layers):
        layer.get_submodule(family.attention).attention_dtype = attention_dtype
    skip_rows(model)


def run_body(model: PreTrainedModel, ids: Tensor, layout: Layout) -> Tensor:
    """Returns the last hidden states, [tokens, hidden size]."""
    output = text_body(model)(input_ids=ids[None], position_ids=layout.positions[None], use_cache=False, layout=layout)
    return output.last_hidden_state.squeeze(0)


def shared_rows(sequences: Sequence[Ints]) -> list[Ints]:
    """Gives each token a row. Sequences with a common prefix share its rows, since its hidden states are equal."""
    rows: dict[int, Ints] = {}
    before: Ints = np.empty(0, np.int64)
    before_rows = before
    used = 0
    # In sorted order, a sequence has the most in common with the one before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tolist()):
        ids = sequences[index]
        common = int(np.cumprod(ids[: len(before)] == before[: len(ids)]).sum())
        rows[index] = np.concatenate([before_rows[:common], used + np.arange(len(ids) - common)])
        before, before_rows, used = ids, rows[index], used + len(ids) - common
    return [rows[index] for index in range(len(sequences))]


class Packed:
    """The layout of complete sequences. `reads` may list each one's positions whose `last_layer` output is needed."""

    def __init__(
        self, sequences: Sequence[Ints], device: torch.device, reads: Sequence[Ints] = (), last_layer: int = -1
    ) -> None:
        self.rows, self._last_layer = shared_rows(sequences), last_layer
        ids, positions = np.empty((2, max(rows[-1] for rows in self.rows) + 1), np.int64)
        for rows, sequence in zip(self.rows, sequences, strict=True):
            ids[rows], positions[rows] = sequence, np.arange(len(sequence))
        backend = backend_for(device)
        self.ids, self.positions, self.repeats = backend.upload(ids), backend.upload(positions), backend.repeats_in(ids)
        self.read_rows: Tensor | None = None  # if set, the output is valid only in these rows
        self._attend = self._attend_last = backend.attention(self.rows)
        if reads:
            read = np.flatnonzero(np.bincount(self.rows_at(reads)))
            self.read_rows = backend.upload(read) if len(read) < _WORTH_SKIPPING * len(ids) else None
            self._attend_last = backend.attention(self.rows, [min(within) for within in reads])

    def rows_at(self, positions: Sequence[Ints]) -> Ints:
        return np.concatenate([rows[within] for rows, within in zip(self.rows, positions, strict=True)])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        return (self._attend_last if layer == self._last_layer else self._attend)(query, key, value, scale, window)


def attend(
    module: nn.Module, layout: Layout, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    """Runs attention for a layer's attention `module`, in that module's `attention_dtype`."""
    layer, dtype = cast(int, module.layer_idx), cast("torch.dtype | None", module.attention_dtype)
    if dtype is None:
        return layout.attend(layer, query, key, value, scale, window)
    return layout.attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), scale, window).to(value.dtype)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(module, layout, query, key, value, scale, options.get("sliding_window"))[None], None


AttentionInterface.register(ATTENTION, _attention)
