"""What the trainer asks of whatever samples for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from reward_models.contract import Sample
from rlhf.config.schema import DecodeRows, Sampling
from rlhf.data.chat import ChatFormat
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.rollout.stops import Ending, StopRules
from rlhf.types import Prompt, Tokens


@dataclass
class Response:
    prompt: Sequence[int]
    generator: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the temperature, before top-k and top-p
    cutoffs: list[float] = field(
        default_factory=list
    )  # optional: the least probability that top-k and top-p let through
    ending: Ending | None = None
    text: str = ""
    hidden: Tensor | None = None  # optional: [tokens, size], which spares the trainer a pass
    version: int = 0  # of the weights

    @property
    def tokens(self) -> Tokens:
        return Tokens.of(self.prompt, self.ids)

    def as_sample(self, prompt: Prompt) -> Sample:
        return Sample(prompt, self.text, self.ids, self.ending != "length")


class Sampler(Protocol):
    """Prompt ids in; sampled ids, their log-probs and why each response ended out. A subclass adds `generate`."""

    settings: Sampling
    distribution: Distribution  # which the log-probs must be under
    stops: StopRules
    rows: DecodeRows  # how many responses to decode at once
    model: LanguageModel
    version: int = 0

    def __init__(self, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: DecodeRows) -> None:
        self.settings, self.rows = settings, rows
        self.distribution = Distribution(len(chat.tokenizer), settings.temperature, end_ids, settings.min_new_tokens)
        self.stops = StopRules(chat, end_ids, settings.stop, settings.min_new_tokens, settings.max_new_tokens)

    def load_weights(self, model: LanguageModel, version: int) -> None:
        """Comes before each `generate`, on every rank. `model` is unsharded until that returns."""
        self.model, self.version = model, version

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        """One response for each prompt. `poll` may raise to stop early."""


def kept_states(responses: Sequence[Response]) -> Tensor | None:
    """The hidden states of all their tokens, if their sampler was the local one."""
    states = [response.hidden for response in responses if response.hidden is not None]
    return torch.cat(states) if len(states) == len(responses) else None
