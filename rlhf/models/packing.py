"""Runs a Hugging Face body on sequences laid end to end: no padding, and a shared beginning only once.

The model sees one long row. Its attention layers call back into a `Layout`, which knows where the sequences are.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rlhf.models import attention
from rlhf.models.buffers import to_device as to_device
from rlhf.models.first_layer import repeats_in, skip_repeated_tokens
from rlhf.models.fused_attention import FusedAttention
from rlhf.models.last_layer import skip_unread_rows
from rlhf.models.native import library
from rlhf.models.neox import streamline_neox
from rlhf.types import Ints

ATTENTION = "rlhf_packed"
_TESTED_TYPES = ("gpt_neox", "gpt2", "llama", "mistral", "qwen2", "qwen3")
_WORTH_SKIPPING = 0.9

_Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class Layout(Protocol):
    positions: Tensor
    read_rows: Tensor | None  # if given, the output is right only in these rows

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All tensors are [tokens, heads, head size]."""


def can_pack(config: Any) -> bool:
    """Whether all that the model does between tokens is plain causal attention."""
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    unusual = ("sliding_window", "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    return (
        config.model_type in _TESTED_TYPES
        and rope_type not in ("dynamic", "longrope")  # these depend on the longest sequence in the batch
        and not any(getattr(config, name, None) for name in unusual)
    )


def enable_packing(model: Any) -> None:
    model.set_attn_implementation(ATTENTION)
    streamline_neox(model)
    skip_repeated_tokens(model)
    skip_unread_rows(model)


def run_body(model: Any, ids: Tensor, layout: Layout) -> Tensor:
    """The last hidden states, [tokens, hidden size]."""
    output = model.base_model(input_ids=ids[None], position_ids=layout.positions[None], use_cache=False, layout=layout)
    return output.last_hidden_state.squeeze(0)


def shared_rows(sequences: Sequence[Ints]) -> list[Ints]:
    """Gives each token a row. Sequences that begin alike get the same rows that far, since their states are equal."""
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
    """Unsharded sequences. `reads` may say which positions of each will be read in the output of `last_layer`."""

    def __init__(
        self, sequences: Sequence[Ints], device: torch.device, reads: Sequence[Ints] = (), last_layer: int = -1
    ) -> None:
        self.rows, self._last_layer = shared_rows(sequences), last_layer
        ids, positions = np.empty((2, max(rows[-1] for rows in self.rows) + 1), np.int64)
        for rows, sequence in zip(self.rows, sequences, strict=True):
            ids[rows], positions[rows] = sequence, np.arange(len(sequence))
        self.ids, self.positions = to_device(ids, device), to_device(positions, device)
        self.repeats = repeats_in(ids, device)
        self.read_rows: Tensor | None = None
        if reads:
            read = np.unique(self.rows_at(reads))
            self.read_rows = to_device(read, device) if len(read) < _WORTH_SKIPPING * len(ids) else None
        self._attend: _Attend
        self._attend_last: _Attend
        fused = library.runs_on(device)
        if fused or (device.type == "cpu" and sum(map(len, sequences)) > attention.TILE * len(sequences)):
            kind = FusedAttention if fused else attention.TiledAttention
            self._attend, self._attend_last = kind(self.rows), kind(self.rows, [min(within) for within in reads])
        else:
            self._attend = self._attend_last = attention.PaddedAttention(self.rows, device)

    def rows_at(self, positions: Sequence[Ints]) -> Ints:
        return np.concatenate([rows[within] for rows, within in zip(self.rows, positions, strict=True)])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return (self._attend_last if layer == self._last_layer else self._attend)(query, key, value, scale)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return layout.attend(module.layer_idx, query, key, value, scale)[None], None


AttentionInterface.register(ATTENTION, _attention)
