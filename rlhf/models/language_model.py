"""A language model as the trainers see it. The shift by one between inputs and targets lives only here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends import to_device
from rlhf.models.layers.head import FusedHead, OwnLogits
from rlhf.models.prediction import Prediction
from rlhf.types import Images, Ints, Tokens


class Decoder(Protocol):
    """Decodes a changing set of rows, one token at a time."""

    @property
    def room(self) -> int:
        """How many prompts `add` can accept now."""

    def add(self, prompts: Sequence[Sequence[int]], images: Sequence[Images] = ()) -> None:
        """Appends rows, with each one's images. The next `step` must be given the last token of each prompt."""

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Feeds each row a token. Returns the hidden states and the fp32 logits for the next token."""

    def keep(self, rows: Sequence[int]) -> None:
        """Drops the other rows. Row i becomes the old row `rows[i]`; rows that stay in place cost nothing."""


class LanguageModel(nn.Module, ABC):
    head: FusedHead | OwnLogits

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def vocabulary(self) -> int:
        """The number of real tokens. The embeddings may have padding rows beyond it."""
        return getattr(self.model, "token_count", self.head.width)

    @abstractmethod
    def read(self, batch: Sequence[Tokens]) -> Prediction:
        """Runs the body."""

    @abstractmethod
    def decoder(self, rows: int, max_tokens: int) -> Decoder: ...

    @property
    def bytes_per_row(self) -> int:
        """The memory that a sequence takes while it is decoded, whatever its length."""
        return 0

    def bytes_per_token(self, with_states: bool) -> int | None:
        """Returns the memory that a token takes while its sequence is decoded, if that is known."""
        return None

    def forward(self, batch: Sequence[Tokens], hidden: Tensor | None = None) -> Prediction:
        """Pass the sampler's `hidden` states to skip the body. They are ignored unless the head is fused."""
        if hidden is None or not isinstance(self.head, FusedHead):
            return self.read(batch)
        return prediction_of(batch, hidden, hidden, self.head)


def prediction_of(batch: Sequence[Tokens], hidden: Tensor, features: Tensor, head: FusedHead | OwnLogits) -> Prediction:
    targets = to_device(np.concatenate([tokens.ids[tokens.targets] for tokens in batch]), hidden.device)
    steps = to_device(np.concatenate([tokens.steps for tokens in batch]), hidden.device)
    return Prediction(hidden, features, targets, steps, head)


def with_routes_of(batch: Sequence[Tokens], prediction: Prediction) -> list[Tokens]:
    """Returns the batch with the routes that `prediction` took, so that a later pass differs only by rounding."""
    if not prediction.routing or prediction.rerouted is not None:
        return list(batch)
    return [replace(each, routes=routes) for each, routes in zip(batch, prediction.routing.download()(), strict=True)]


def inputs_of(tokens: Tokens) -> Ints:
    """Returns the input ids. The last target is predicted, but never fed to the model."""
    return tokens.ids[: tokens.targets[-1]]


def input_images(batch: Sequence[Tokens]) -> list[Images]:
    """Returns the images among each sequence's `inputs_of`."""
    return [tuple(each for each in tokens.images if each.stop <= tokens.targets[-1]) for tokens in batch]
