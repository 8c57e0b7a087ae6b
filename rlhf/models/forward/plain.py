"""The plain path, for any other causal model: padding, and the model's own attention, cache and logits."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from rlhf.backends import to_device
from rlhf.models.families import family_of
from rlhf.models.language_model import Decoder, LanguageModel, inputs_of
from rlhf.models.layers.head import OwnLogits
from rlhf.models.structure import text_config
from rlhf.types import Ints, Tokens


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


class PlainModel(LanguageModel):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.head = OwnLogits(len(model.get_input_embeddings().weight))

    def read(self, batch: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        ids, mask = pad([inputs_of(tokens) for tokens in batch], self.device)
        output = self.model(input_ids=ids, attention_mask=mask, use_cache=False, output_hidden_states=True)
        positions = [tokens.targets - 1 for tokens in batch]
        return select(output.hidden_states[-1], positions), select(output.logits, positions)

    def decoder(self, rows: int, max_tokens: int) -> Decoder:
        if family_of(self.model.config).has_batch_cache:
            return PlainDecoder(self.model, rows)
        return UncachedDecoder(self, rows)


class PlainDecoder:
    """Uses static batching, which suits every kind of cache: finished rows keep running until all have finished."""

    def __init__(self, model: PreTrainedModel, slots: int) -> None:
        self.model, self.slots = model, slots
        self.live: list[int] = []
        self.arguments = inspect.signature(model.forward).parameters
        self.cache_name = next(
            (name for name in ("cache", "cache_params") if name in self.arguments), "past_key_values"
        )

    @property
    def room(self) -> int:
        return 0 if self.live else self.slots

    def add(self, prompts: Sequence[Sequence[int]]) -> None:
        self.ids, self.mask = pad(prompts, self.model.device, left=True)
        self.live, self.cache = list(range(len(prompts))), None

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        live = to_device(self.live, tokens.device)
        self.ids[live, -1] = tokens
        hidden, output = self.run({self.cache_name: self.cache, "use_cache": True, "output_hidden_states": True})
        self.cache = getattr(output, self.cache_name)
        self.ids = self.ids[:, -1:].clone()
        return hidden[live, -1], output.logits[live, -1].float()

    def run(self, options: dict[str, Any]) -> tuple[Tensor, ModelOutput]:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        options |= {name: value for name, value in optional.items() if name in self.arguments}
        if getattr(text_config(self.model.config), "output_router_logits", False):
            options["output_router_logits"] = False  # the balancing loss fails on a cache
        # Only the model knows which inputs it needs at each step. Mamba misreads a mask after the first step.
        inputs = self.model.prepare_inputs_for_generation(
            self.ids, attention_mask=self.mask, is_first_iteration=self.cache is None, **options
        )
        output = self.model(**inputs)
        self.mask = torch.cat([self.mask, torch.ones_like(self.mask[:, :1])], 1)
        return output.hidden_states[-1], output

    def keep(self, rows: Sequence[int]) -> None:
        self.live = [self.live[row] for row in rows]


class UncachedDecoder:
    """Reruns each full sequence for every token. This is slow, but correct for any model."""

    def __init__(self, model: PlainModel, slots: int) -> None:
        self.model, self.slots = model, slots
        self.sequences: list[list[int]] = []

    @property
    def room(self) -> int:
        return self.slots - len(self.sequences)

    def add(self, prompts: Sequence[Sequence[int]]) -> None:
        self.sequences += [list(prompt[:-1]) for prompt in prompts]

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        for sequence, token in zip(self.sequences, tokens.tolist(), strict=True):
            sequence.append(token)
        hidden, logits = self.model.read([Tokens.of(sequence, [0]) for sequence in self.sequences])
        return hidden, logits.float()

    def keep(self, rows: Sequence[int]) -> None:
        self.sequences = [self.sequences[row] for row in rows]
