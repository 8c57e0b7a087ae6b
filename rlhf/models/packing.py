"""Runs a Hugging Face body on sequences laid end to end: no padding, and a shared beginning only once.

The model sees one long row. Its attention layers call back into a `Layout`, which knows where the sequences are.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface

from rlhf.data.batching import by_similar_length
from rlhf.types import Ints

ATTENTION = "rlhf_packed"
_TESTED_TYPES = ("gpt_neox", "gpt2", "llama", "mistral", "qwen2", "qwen3")


class Layout(Protocol):
    positions: Tensor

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


def run_body(model: Any, ids: Tensor, layout: Layout) -> Tensor:
    """The last hidden states, [tokens, hidden size]."""
    output = model.base_model(input_ids=ids[None], position_ids=layout.positions[None], use_cache=False, layout=layout)
    return output.last_hidden_state[0]


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copies from the host without waiting for the GPU."""
    tensor = torch.as_tensor(np.asarray(values)).to(dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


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
    """Whole sequences. Attention runs on groups of similar length, padded on the right, where no mask is needed."""

    def __init__(self, sequences: Sequence[Ints], device: torch.device) -> None:
        self.rows = shared_rows(sequences)
        ids, positions, places = np.empty((3, max(rows[-1] for rows in self.rows) + 1), np.int64)
        self._shapes: list[tuple[int, int]] = []
        gathers, offset = [], 0
        for group in by_similar_length([len(sequence) for sequence in sequences]):
            width = len(sequences[group[0]])
            self._shapes.append((len(group), width))
            for index in group:
                rows, within = self.rows[index], np.arange(len(sequences[index]))
                ids[rows], positions[rows], places[rows] = sequences[index], within, offset + within
                gathers.append(rows.take(np.arange(width), mode="clip"))
                offset += width
        self.ids, self.positions = to_device(ids, device), to_device(positions, device)
        self._gather, self._places = to_device(np.concatenate(gathers), device), to_device(places, device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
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
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    if query.device.type != "cpu" or not (query.requires_grad or key.requires_grad or value.requires_grad):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    # The CPU's fused backward pass is wrong by tens of percent where scores are as large as pythia-14m's.
    length = query.shape[2]
    future = torch.full((length, length), -torch.inf).triu_(1)
    scores = torch.baddbmm(future, query.float().flatten(0, 1), key.float().flatten(0, 1).mT, alpha=scale)
    return (scores.softmax(-1) @ value.float().flatten(0, 1)).view(value.shape).to(value.dtype)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return layout.attend(module.layer_idx, query, key, value, scale)[None], None


AttentionInterface.register(ATTENTION, _attention)
