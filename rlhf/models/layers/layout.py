"""Runs a Hugging Face body on packed sequences, with no padding, and computes a shared prefix only once.

The model sees one long row. Its attention layers call back into a `Layout`, which knows where the sequences are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from rlhf.backends import backend_for
from rlhf.backends.attention import AttendWithSinks
from rlhf.models.families import family_of
from rlhf.models.layers.image_attention import bidirectional_images
from rlhf.models.layers.routing import RouterHooks, Routing, with_routes_hashed
from rlhf.models.layers.skipped_rows import skip_rows
from rlhf.models.structure import layer_kinds, text_body, text_config
from rlhf.models.vision.rows import ImageRows, sharing_keys
from rlhf.types import Images, Ints

ATTENTION = "rlhf_packed"
_WORTH_SKIPPING = 0.9


class Layout(Protocol):
    positions: Tensor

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
        """All tensors are [tokens, heads, head size]."""


def can_pack(config: PreTrainedConfig) -> bool:
    # Dynamic rotary embeddings depend on the batches that came before.
    return family_of(config).packs(text_config(config)) and not rotary_settings(config, "dynamic")


def can_split(config: PreTrainedConfig) -> bool:
    """Whether tensor parallelism and pipelines can divide the model."""
    is_dense = can_pack(config) and all(each.mlp == "dense" and each.mixer != "linear" for each in layer_kinds(config))
    return is_dense and family_of(config).splits


def rotary_settings(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    """Returns the RoPE settings whose `rope_type` is `kind`. Each layer type may have its own."""
    settings = getattr(text_config(config), "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and each.get("rope_type") == kind]


def enable_packing(model: PreTrainedModel, attention_dtype: torch.dtype | None = None) -> None:
    """Attention and its cache use `attention_dtype`, or else the activations' dtype."""
    text_body(model).set_attn_implementation(ATTENTION)
    (family := family_of(model.config)).streamline(model)
    routers = 0
    for layer, kind in zip(text_body(model).get_submodule(family.layers), layer_kinds(model.config), strict=False):
        mixer = layer.get_submodule(family.mixer(kind))
        layer.attention_dtype = mixer.attention_dtype = attention_dtype
        if kind.mlp != "dense" and not hasattr(layer, "router_hooks"):
            router = layer.get_submodule(family.router)
            router = getattr(router, "base_layer", router)  # under an adapter
            layer.router_hooks, routers = RouterHooks(routers, family.router_weights, mixer, router), routers + 1
    skip_rows(model)


def run_body(model: PreTrainedModel, ids: Tensor, layout: Layout, shifts: Tensor | None = None) -> Tensor:
    """Returns the last hidden states, [tokens, hidden size]. `shifts` are added to the positions, for RoPE alone."""
    positions = layout.positions if shifts is None else layout.positions + shifts
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False, "layout": layout}
    if not (images := getattr(layout, "images", None)):
        return text_body(model)(**inputs).last_hidden_state.squeeze(0)
    with images.shown_to(model, ids[None]) as own:
        return text_body(model)(**inputs | own).last_hidden_state.squeeze(0)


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


class Apart(NamedTuple):
    """Indices that lay the sequences end to end, with nothing shared, for a recurrent layer."""

    lengths: list[int]
    rows: Tensor  # each token's packed row
    places: Tensor  # each packed row's place among those tokens
    spaced: Tensor  # `rows`, with a gap before each sequence that points one past the last packed row
    unspaced: Tensor  # each token's place in `spaced`
    tails: Tensor  # [sequences, gap]: the last places of each sequence in `spaced`


class Packed:
    """The layout of complete sequences. `reads` may list each one's positions whose `last_layer` output is needed.

    With `routes` to replay, a prefix is shared only as far as its routes are equal too. The same holds for `images`,
    which need the model's `config`.
    """

    def __init__(
        self,
        sequences: Sequence[Ints],
        device: torch.device,
        reads: Sequence[Ints] = (),
        last_layer: int = -1,
        routes: Sequence[Ints] = (),
        images: Sequence[Images] = (),
        config: PreTrainedConfig | None = None,
    ) -> None:
        keys = sharing_keys(sequences, images) if any(images) else sequences
        self.rows = shared_rows(list(map(with_routes_hashed, keys, routes)) or keys)
        self._last_layer, self._apart = last_layer, dict[int, Apart]()
        ids, positions = np.empty((2, max(rows[-1] for rows in self.rows) + 1), np.int64)
        for rows, sequence in zip(self.rows, sequences, strict=True):
            ids[rows], positions[rows] = sequence, np.arange(len(sequence))
        self._backend = backend = backend_for(device)
        self.routing = Routing(self.rows)
        if routes:
            replayed = np.empty((len(ids), *routes[0].shape[1:]), np.int16)
            replayed[np.concatenate(self.rows)] = np.concatenate(routes)
            self.routing.replayed = backend.upload(replayed, torch.int16)
        self.ids, self.positions = backend.upload(ids), backend.upload(positions)
        self.images = ImageRows(sequences, images, self.rows, len(ids)) if any(images) else None
        self._bidirectional = bidirectional_images(config, self.images, self.rows, device)
        if self.images:
            ids = np.empty_like(ids)
            ids[np.concatenate(self.rows)] = np.concatenate(keys)
        self.repeats = backend.repeats_in(ids)
        self.read_rows: Tensor | None = None  # if set, the output is valid only in these rows
        self._attend = self._attend_last = backend.attention(self.rows)
        if reads:
            read = np.flatnonzero(np.bincount(self.rows_at(reads)))
            self.read_rows = backend.upload(read) if len(read) < _WORTH_SKIPPING * len(ids) else None
            self._attend_last = backend.attention(self.rows, [min(within) for within in reads])

    def rows_at(self, positions: Sequence[Ints]) -> Ints:
        return np.concatenate([rows[within] for rows, within in zip(self.rows, positions, strict=True)])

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
        if sinks is not None:
            return self._attend_with_sinks(query, key, value, scale, window, sinks)
        causal = (self._attend_last if layer == self._last_layer else self._attend)(query, key, value, scale, window)
        return self._bidirectional(causal, query, key, value, scale, window) if self._bidirectional else causal

    def uses(self) -> Tensor:
        """Returns how many sequences have each row."""
        return self._backend.upload(np.bincount(np.concatenate(self.rows)))

    def apart(self, gap: int) -> Apart:
        if gap not in self._apart:
            rows, lengths = np.concatenate(self.rows), list(map(len, self.rows))
            unspaced = np.arange(len(rows)) + gap * np.repeat(np.arange(1, len(lengths) + 1), lengths)
            spaced = np.full(unspaced[-1] + 1, len(self.ids))
            spaced[unspaced] = rows
            tails = unspaced[np.cumsum(lengths) - 1, None] + np.arange(1 - gap, 1)
            indices = rows, np.unique(rows, return_index=True)[1], spaced, unspaced, tails
            self._apart[gap] = Apart(lengths, *map(self._backend.upload, indices))
        return self._apart[gap]

    def keep_states(self, layer: int, states: Callable[[], Sequence[Tensor]]) -> None:
        """A recurrent layer offers each sequence's last states here. Only a prefill takes them."""

    @functools.cached_property
    def _attend_with_sinks(self) -> AttendWithSinks:
        return self._backend.attention_with_sinks(self.rows)


def attend(
    module: nn.Module,
    layout: Layout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Runs attention for a layer's attention `module`, in that module's `attention_dtype`."""
    # A layer that uses an earlier one's keys and values writes them to that one's cache again, and so needs none.
    layer = cast(int, vars(module).get("cache_layer", module.layer_idx))
    if (dtype := cast("torch.dtype | None", module.attention_dtype)) is None:
        return layout.attend(layer, query, key, value, scale, window, sinks)
    return layout.attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), scale, window, sinks).to(value.dtype)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    settings = options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window"), options.get("s_aux")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(module, layout, query, key, value, *settings)[None], None


AttentionInterface.register(ATTENTION, _attention)
