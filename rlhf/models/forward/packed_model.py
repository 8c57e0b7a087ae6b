"""The fast path: packed sequences, a fused head, and a KV cache that is allocated once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from rlhf.backends import backend_for, to_device
from rlhf.backends.attention import KVCache
from rlhf.data.batching import by_token_budget
from rlhf.models.families import family_of
from rlhf.models.forward.plain import PlainDecoder
from rlhf.models.language_model import Decoder, LanguageModel, input_images, inputs_of, prediction_of
from rlhf.models.layers.head import FusedHead, OwnLogits, fused_head
from rlhf.models.layers.image_attention import BidirectionalImages, bidirectional_images
from rlhf.models.layers.layout import ATTENTION, Packed, can_pack, enable_packing, rotary_settings, run_body
from rlhf.models.layers.linear import compute_copies
from rlhf.models.layers.logit_transform import LogitTransform, observed_transform
from rlhf.models.layers.routing import Routing
from rlhf.models.layers.skipped_rows import skipping_layer
from rlhf.models.prediction import Prediction
from rlhf.models.structure import layer_kinds, state_bytes, text_body, text_config
from rlhf.models.vision.rows import ImageRows, position_shift
from rlhf.types import Images, Ints, Tokens

PREFILL_TOKENS = 2048

Past = dict[int, Tensor]  # the result of `KVCache.read`
Routes = Callable[[], Ints]  # waits for the routes of a row's prefilled tokens

# Each model's last cache and its tensors' addresses. It is stored here so that copying a model does not copy it.
_finished: WeakKeyDictionary[nn.Module, tuple[KVCache, list[Hashable]]] = WeakKeyDictionary()


def logit_transform(config: PreTrainedConfig) -> LogitTransform | None:
    """Returns None if only the model itself can compute its logits."""
    if not can_pack(config):
        return observed_transform(config)
    family, text = family_of(config), text_config(config)
    return LogitTransform(family.logit_scale(text), family.logit_cap(text))


class PackedModel(LanguageModel):
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, attention_dtype: torch.dtype | None = None) -> None:
        super().__init__(model)
        enable_packing(model, attention_dtype)
        self.attention_dtype = attention_dtype
        head, self.transform = model.get_output_embeddings(), logit_transform(model.config) or LogitTransform()
        self.head = fused_head(head, dtype, self.transform) or OwnLogits(head.out_features)

    def features(self, hidden: Tensor) -> Tensor:
        if isinstance(self.head, FusedHead):
            return hidden
        return self.transform(self.model.get_output_embeddings()(hidden))

    def read(self, batch: Sequence[Tokens]) -> Prediction:
        routes = [tokens.routes for tokens in batch if tokens.routes is not None]
        sequences, positions = [inputs_of(t) for t in batch], [t.targets - 1 for t in batch]
        routes = routes if len(routes) == len(batch) else []
        layout, rows = _layout(self.model, sequences, positions, input_images(batch), routes)
        hidden = run_body(self.model, layout.ids, layout).index_select(0, rows)
        prediction = prediction_of(batch, hidden, self.features(hidden), self.head)
        if layout.routing.chosen:
            rerouted = layout.routing.rerouted()
            prediction.routing, prediction.rerouted = layout.routing, None if rerouted is None else rerouted[rows]
        return prediction

    @property
    def bytes_per_row(self) -> int:
        return state_bytes(self.model.config)

    def bytes_per_token(self, with_states: bool) -> int:
        keys = sum(layer.kv_width for layer in layer_kinds(self.model.config))
        cached = 2 * keys * (self.attention_dtype or self.model.dtype).itemsize
        return cached + (8 * text_config(self.model.config).hidden_size if with_states else 0)

    def decoder(self, rows: int, max_tokens: int) -> Decoder:
        longrope = rotary_settings(self.model.config, "longrope")
        if any(max_tokens > settings["original_max_position_embeddings"] for settings in longrope):
            return _LongRopeDecoder(self, rows)
        return CachedDecoder(self, rows, max_tokens)


def packed_states(
    model: PreTrainedModel, sequences: Sequence[Ints], positions: Sequence[Ints], images: Sequence[Images] = ()
) -> Tensor:
    """Returns the last hidden states at the given positions of each sequence."""
    layout, rows = _layout(model, sequences, positions, images)
    return run_body(model, layout.ids, layout).index_select(0, rows)


def _layout(
    model: PreTrainedModel,
    sequences: Sequence[Ints],
    positions: Sequence[Ints],
    images: Sequence[Images],
    routes: Sequence[Ints] = (),
) -> tuple[Packed, Tensor]:
    """Returns the layout, and the rows of the given positions."""
    layout = Packed(sequences, model.device, positions, skipping_layer(model), routes, images, model.config)
    return layout, to_device(layout.rows_at(positions), model.device)


class CachedDecoder:
    """Prefills the backend's KV cache, once for each distinct prompt, and then decodes a token at a time."""

    def __init__(self, language_model: PackedModel, slots: int, max_tokens: int) -> None:
        self.model, self.head, self.features = language_model.model, language_model.head, language_model.features
        self.cache = backend_for(language_model.device).kv_cache(slots, max_tokens)
        self._owner = language_model
        self._routes: dict[int, Routes] = {}  # by slot, until `take_routes`
        self._shifts: list[int] = []  # each slot's `position_shift`
        self._uploaded_shifts: tuple[Tensor, ...] | None = None
        earlier, addresses = _finished.pop(language_model, (None, None))
        if earlier and addresses == self._addresses():
            self.cache.take_over(earlier)

    @property
    def room(self) -> int:
        return self.cache.slots - len(self.cache.lengths)

    def add(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> None:
        first_slot: dict[tuple[tuple[int, ...], Images], int] = {}
        images = self._with_shifts(images or [()] * len(prompts))
        forks, first = [], len(self.cache.lengths)
        self.cache.clear_states(slice(first, first + len(prompts)))  # a prompt of one token is not prefilled
        for prompt, own in zip(prompts, images, strict=True):
            slot = len(self.cache.lengths)
            source = first_slot.setdefault((tuple(prompt[:-1]), own), slot) if len(prompt) > 1 else slot
            self.cache.lengths.append(len(prompt) - 1 if source == slot else 0)
            if source != slot:
                forks.append((source, slot))
        distinct = list(first_slot)
        for group in by_token_budget([len(prefix) for prefix, _ in distinct], PREFILL_TOKENS):
            prefixes, shown = zip(*(distinct[index] for index in group), strict=True)
            slots = [first_slot[distinct[index]] for index in group]
            self._prefill(_Prefill(self, prefixes, shown, slots), slots)
        self.cache.fork(forks)
        self._routes |= {slot: self._routes[source] for source, slot in forks if source in self._routes}

    def resume(self, contexts: Sequence[Sequence[int]], pasts: Sequence[Past], images: Sequence[Images] = ()) -> None:
        """Like `add`, for contexts whose prefix is cached in `pasts`. Only the rest passes through the model."""
        first, images = len(self.cache.lengths), self._with_shifts(images or [()] * len(contexts))
        self.cache.lengths += [len(context) - 1 for context in contexts]
        unread = [context[past[0].shape[1] : -1] for context, past in zip(contexts, pasts, strict=True)]
        for group in by_token_budget([len(context) for context in contexts], 4 * PREFILL_TOKENS):
            layout = _Resumption(self.cache, {first + index: (pasts[index], unread[index]) for index in group})
            if any(own := [images[index] for index in group]):
                layout.show(self.model.config, [np.array(contexts[index][:-1]) for index in group], own)
            self._prefill(layout, [first + index for index in group])

    def take_routes(self) -> dict[int, Routes]:
        """Returns the routes of the slots that were prefilled since the last call, if the model has experts."""
        routes, self._routes = self._routes, {}
        return routes

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        self._check(tokens, may_overrun=False)
        hidden, logits, *_ = self.cache.step(
            self._forward, tokens, *(shifts := self._step_shifts()), kind=len(shifts) or None
        )
        return hidden, logits.float()

    def step_and_choose(
        self, choose: Callable[..., tuple[Tensor, ...]], tokens: Tensor, *extras: Tensor
    ) -> tuple[Tensor, ...]:
        """Like `step`, with `choose(logits, *extras)` in the same graph. Equal `choose`s must give equal results.

        If the model has experts, the tokens' routes come last.
        """

        shifts = self._step_shifts()

        def forward(tokens: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            hidden, logits, *routes = self._forward(tokens, *others[: len(shifts)])
            return hidden, *choose(logits, *others[len(shifts) :]), *routes

        self._check(tokens, self.cache.overruns)
        return self.cache.step(forward, tokens, *shifts, *extras, kind=(choose, len(shifts)))

    def keep(self, rows: Sequence[int]) -> None:
        self.cache.keep(rows)
        self._shifts, self._uploaded_shifts = [self._shifts[row] for row in rows], None

    def finish(self) -> None:
        """Keeps the CUDA graphs for the model's next decoder."""
        if self.cache.finish():
            _finished[self._owner] = self.cache, self._addresses()

    def _with_shifts(self, images: Sequence[Images]) -> Sequence[Images]:
        """Notes the shifts of the slots that these images are about to fill."""
        self._shifts += [position_shift(self.model.config, own) for own in images]
        self._uploaded_shifts = None
        return images

    def _step_shifts(self) -> tuple[Tensor, ...]:
        """They are one more input of a step, if any is not 0."""
        if self._uploaded_shifts is None:
            self._uploaded_shifts = (self.cache.backend.upload(self._shifts),) if any(self._shifts) else ()
        return self._uploaded_shifts

    def _addresses(self) -> list[Hashable]:
        """Returns what must be unchanged for a captured CUDA graph to stay valid."""
        tensors = (*self._owner.parameters(), *self._owner.buffers(), *compute_copies(self._owner))
        places = ((StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr()) for tensor in tensors)
        return [self.cache.backend.switch_state(), *places]

    def _check(self, tokens: Tensor, may_overrun: bool) -> None:
        cache, lengths = self.cache, self.cache.lengths
        # The kernels would catch neither error.
        if len(tokens) != len(lengths) or min(lengths) < 0:
            raise ValueError(f"A step takes one token for each of the {len(lengths)} prompts, none of them empty.")
        if len(lengths) > cache.slots or (max(lengths) >= cache.width and not may_overrun):
            raise IndexError(f"The cache has room for {cache.slots} sequences of {cache.width} tokens.")

    def _prefill(self, layout: "_Prefill | _Resumption", slots: list[int]) -> None:
        run_body(self.model, layout.ids, layout)
        if layout.routing.chosen:
            routes = functools.cache(layout.routing.download())
            self._routes |= {slot: functools.partial(lambda i: routes()[i], i) for i, slot in enumerate(slots)}

    def _forward(self, tokens: Tensor, shifts: Tensor | None = None) -> tuple[Tensor, ...]:
        self.cache.routing = routing = Routing()
        hidden = run_body(self.model, tokens, self.cache, shifts)
        return hidden, self.head(self.features(hidden)), *([routing.routes()] if routing.chosen else [])


class _Prefill(Packed):
    def __init__(
        self, decoder: CachedDecoder, prefixes: Sequence[tuple[int, ...]], images: Sequence[Images], slots: list[int]
    ) -> None:
        reads = [np.zeros(1, np.int64)] * len(prefixes)  # only the cache is needed, but the last layer needs a row
        device, last_layer = decoder.model.device, skipping_layer(decoder.model)
        super().__init__(
            [np.array(prefix) for prefix in prefixes], device, reads, last_layer, (), images, decoder.model.config
        )
        self.cache, self.own_slots = decoder.cache, slots
        self.slots = to_device(np.repeat(slots, [len(prefix) for prefix in prefixes]), device)
        self.sources = to_device(np.concatenate(self.rows), device)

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
        self.cache.write(layer, self.slots, *(tensor[self.sources] for tensor in (self.positions, key, value)))
        return super().attend(layer, query, key, value, scale, window, sinks)

    def keep_states(self, layer: int, states: Callable[[], Sequence[Tensor]]) -> None:
        found, slots = states(), self.cache.backend.upload(self.own_slots)
        stored = self.cache.states_for(layer, [each.shape[1:] for each in found], [each.dtype for each in found])
        for state, new in zip(stored, found, strict=True):
            state[slots] = new


class _Resumption:
    """The layout for new tokens that also attend to earlier turns. Both old and new keys are written to the cache."""

    def __init__(self, cache: KVCache, by_slot: dict[int, tuple[Past, Sequence[int]]]) -> None:
        self.cache, self.pasts, upload = cache, [past for past, _ in by_slot.values()], cache.backend.upload
        known, self.counts = [past[0].shape[1] for past in self.pasts], [len(ids) for _, ids in by_slot.values()]
        lengths = np.add(known, self.counts)
        positions = np.concatenate([np.arange(length) for length in lengths])
        is_new = positions >= np.repeat(known, lengths)
        self.ids = upload(np.concatenate([ids for _, ids in by_slot.values()]))
        self.positions, self.new_rows = upload(positions[is_new]), upload(np.flatnonzero(is_new))
        self.places = upload(np.repeat(list(by_slot), lengths)), upload(positions)
        self.routing = Routing(np.split(np.arange(sum(self.counts)), np.cumsum(self.counts)[:-1]))
        rows = np.split(np.arange(len(positions)), lengths.cumsum()[:-1])
        self._attend = cache.backend.attention(rows, known)
        self._with_sinks = functools.cache(lambda: cache.backend.attention_with_sinks(rows))
        self._rows, self._is_new = rows, is_new
        self._bidirectional: BidirectionalImages | None = None

    def show(self, config: PreTrainedConfig, contexts: Sequence[Ints], images: Sequence[Images]) -> None:
        """Adds each context's images. Those of its earlier turns only move the positions."""
        among_new = np.where(self._is_new, np.cumsum(self._is_new) - 1, -1)
        self.images = ImageRows(contexts, images, [among_new[own] for own in self._rows], len(self.ids))
        self._bidirectional = bidirectional_images(config, self.images, self._rows, self.ids.device)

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
        added = torch.stack([key.to(value.dtype), value]).split(self.counts, 1)
        keys, values = torch.cat([t for past, kv in zip(self.pasts, added, strict=True) for t in (past[layer], kv)], 1)
        self.cache.write(layer, *self.places, keys, values)
        queries = values.new_zeros(len(values), *query.shape[1:]).index_copy_(0, self.new_rows, query.to(value.dtype))
        inputs = queries, keys, values, scale, window
        causal = self._attend(*inputs) if sinks is None else self._with_sinks()(*inputs, sinks)
        return (self._bidirectional(causal, *inputs) if self._bidirectional else causal)[self.new_rows]


class _LongRopeDecoder(PlainDecoder):
    """Past a certain length, LongRoPE changes the frequencies of the entire batch, so rows cannot join or leave it."""

    def run(self, options: dict[str, Any]) -> tuple[Tensor, Tensor, ModelOutput]:
        text_body(self.model).set_attn_implementation("sdpa")
        try:
            return super().run(options)
        finally:
            text_body(self.model).set_attn_implementation(ATTENTION)
