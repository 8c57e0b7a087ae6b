"""The plain path, for any other causal model: padding, and the model's own attention and cache."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from rlhf.backends import to_device
from rlhf.models.families import family_of
from rlhf.models.language_model import Decoder, LanguageModel, input_images, inputs_of, prediction_of
from rlhf.models.layers.head import FusedHead, OwnLogits, fused_head
from rlhf.models.layers.logit_transform import observed_transform
from rlhf.models.prediction import Prediction
from rlhf.models.structure import text_config
from rlhf.models.vision.rows import ImageRows, position_shift
from rlhf.types import Images, Ints, Tokens


def pad(
    sequences: Sequence[Ints | Sequence[int]], device: torch.device, left: bool = False, fill: int = 0
) -> tuple[Tensor, Tensor]:
    """Returns ids and their mask, both [sequences, longest]. The mask comes from the lengths, never from the ids."""
    width = max(map(len, sequences))
    ids, mask = np.full((len(sequences), width), fill), np.zeros((len(sequences), width), np.int64)
    for row, sequence in enumerate(sequences):
        columns = slice(width - len(sequence), width) if left else slice(len(sequence))
        ids[row, columns], mask[row, columns] = sequence, 1
    return to_device(ids, device), to_device(mask, device)


def select(states: Tensor, positions: Sequence[Ints]) -> Tensor:
    """Selects the given positions of each sequence from [sequences, length, size]."""
    flat = np.concatenate([row * states.shape[1] + within for row, within in enumerate(positions)])
    return states.flatten(0, 1).index_select(0, to_device(flat, states.device))


def showing(
    model: PreTrainedModel,
    ids: Tensor,
    sequences: Sequence[Ints | Sequence[int]],
    images: Sequence[Images],
    left: bool = False,
) -> AbstractContextManager[dict[str, Any]]:
    """Yields the inputs that stand for the padded `ids`, and makes the model see the images during the block."""
    if not any(images):
        return nullcontext({"input_ids": ids})
    width = ids.shape[1]
    rows = [row * width + np.arange(len(own)) + (width - len(own) if left else 0) for row, own in enumerate(sequences)]
    return ImageRows(list(map(np.asarray, sequences)), images, rows, ids.numel()).shown_to(model, ids)


def run_padded(language_model: LanguageModel, **inputs: object) -> tuple[Tensor, Tensor, ModelOutput]:
    """Returns the hidden states and the head's features, both [sequences, length, size], and the model's output."""
    model, seen = language_model.model, []
    if not isinstance(language_model.head, FusedHead):
        output = model(**inputs | {"output_hidden_states": True})
        return output.hidden_states[-1], output.logits, output

    def divert(head: nn.Linear, given: tuple[Tensor]) -> Tensor:
        """Takes the input of the model's own head, and leaves that head no position to compute."""
        seen.append(given[0])
        return given[0].detach()[:, :0].to(head.weight.dtype)

    with model.get_output_embeddings().register_forward_pre_hook(divert):
        output = model(**inputs)
    return seen[0], seen[0], output


class PlainModel(LanguageModel):
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__(model)
        fused = fused_head(model.get_output_embeddings(), dtype, observed_transform(model.config))
        self.head = fused or OwnLogits(len(model.get_input_embeddings().weight))

    def read(self, batch: Sequence[Tokens]) -> Prediction:
        ids, mask = pad(sequences := [inputs_of(tokens) for tokens in batch], self.device)
        with showing(self.model, ids, sequences, input_images(batch)) as inputs:
            hidden, features, _ = run_padded(self, **inputs, attention_mask=mask, use_cache=False)
        positions = [tokens.targets - 1 for tokens in batch]
        selected = select(hidden, positions)
        return prediction_of(
            batch, selected, selected if features is hidden else select(features, positions), self.head
        )

    def decoder(self, rows: int, max_tokens: int) -> Decoder:
        if family_of(self.model.config).has_batch_cache:
            return PlainDecoder(self, rows)
        return UncachedDecoder(self, rows)


class PlainDecoder:
    """Uses static batching, which suits every kind of cache: finished rows keep running until all have finished."""

    def __init__(self, language_model: LanguageModel, slots: int) -> None:
        self.language_model, self.model, self.slots = language_model, language_model.model, slots
        self.live: list[int] = []
        self.arguments = inspect.signature(self.model.forward).parameters
        self.cache_name = next(
            (name for name in ("cache", "cache_params") if name in self.arguments), "past_key_values"
        )

    @property
    def room(self) -> int:
        return 0 if self.live else self.slots

    def add(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> None:
        self.ids, self.mask = pad(prompts, self.model.device, left=True)
        self.prompts, self.images = prompts, images
        shifts = [position_shift(self.model.config, own) for own in images]
        self.shifts = to_device(shifts, self.model.device)[:, None] if any(shifts) else 0
        self.live, self.cache = list(range(len(prompts))), None

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        live = to_device(self.live, tokens.device)
        self.ids[live, -1] = tokens
        hidden, features, output = self.run({self.cache_name: self.cache, "use_cache": True})
        self.cache = getattr(output, self.cache_name)
        self.ids = self.ids[:, -1:].clone()
        return hidden[live, -1], self.language_model.head(features[live, -1]).float()

    def run(self, options: dict[str, Any]) -> tuple[Tensor, Tensor, ModelOutput]:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.ids.shape[1] :] + self.shifts
        optional = {"position_ids": positions, "logits_to_keep": 1}
        options |= {name: value for name, value in optional.items() if name in self.arguments}
        if getattr(text_config(self.model.config), "output_router_logits", False):
            options["output_router_logits"] = False  # the balancing loss fails on a cache
        # Only the model knows which inputs it needs at each step. Mamba misreads a mask after the first step.
        inputs = self.model.prepare_inputs_for_generation(
            self.ids, attention_mask=self.mask, is_first_iteration=self.cache is None, **options
        )
        with showing(self.model, self.ids, self.prompts, self.images if self.cache is None else (), left=True) as own:
            found = run_padded(self.language_model, **inputs | (own if any(self.images) and self.cache is None else {}))
        self.mask = torch.cat([self.mask, torch.ones_like(self.mask[:, :1])], 1)
        return found

    def keep(self, rows: Sequence[int]) -> None:
        self.live = [self.live[row] for row in rows]


class UncachedDecoder:
    """Reruns each full sequence for every token. This is slow, but correct for any model."""

    def __init__(self, model: PlainModel, slots: int) -> None:
        self.model, self.slots = model, slots
        self.sequences: list[list[int]] = []
        self.images: list[Images] = []

    @property
    def room(self) -> int:
        return self.slots - len(self.sequences)

    def add(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> None:
        self.sequences += [list(prompt[:-1]) for prompt in prompts]
        self.images += images or [()] * len(prompts)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        for sequence, token in zip(self.sequences, tokens.tolist(), strict=True):
            sequence.append(token)
        prediction = self.model(
            [Tokens.of(ids, [0], own) for ids, own in zip(self.sequences, self.images, strict=True)]
        )
        return prediction.hidden, prediction.head(prediction.features).float()

    def keep(self, rows: Sequence[int]) -> None:
        self.sequences, self.images = [self.sequences[row] for row in rows], [self.images[row] for row in rows]
