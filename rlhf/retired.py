"""What earlier releases offered in another shape, built on today's. It is reached only through `aliases`."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from reward_models.contract import Sample, Score
from rlhf.algorithms.rl.on_policy import OnPolicy
from rlhf.backends import backend_for
from rlhf.config.schema import RL
from rlhf.data.corpus import Corpus
from rlhf.data.encoding import Encoder
from rlhf.models import layout as layouts
from rlhf.rollout.episode import Episode
from rlhf.types import Floats, Ints, Prompt, Tokens


class Rollout(Episode):
    def __init__(
        self, sample: Sample, score: Score, logprobs: Floats, values: Floats, penalty: Floats, kl: Floats, **rest: Any
    ) -> None:
        tokens = rest.pop("tokens", Tokens.of(sample.prompt.ids, sample.output_ids))
        versions = rest.pop("versions", np.zeros(len(logprobs), np.int64))
        super().__init__(tokens, logprobs, versions, sample, score, values, penalty, kl, **rest)


class Experience(Episode):
    """It holds only what the loss reads."""

    def __init__(self, tokens: Tokens, table: Floats) -> None:
        self.tokens = tokens
        self.logprobs, self.values, self.advantages, self.returns = table


def table(episode: Episode) -> Floats:
    return np.stack([episode.logprobs, episode.values, episode.advantages, episode.returns])


def advantages(self: OnPolicy, rollouts: list[Episode], rewards: list[Floats]) -> tuple[list[Floats], list[Floats]]:
    """`rewards` include the KL penalty."""
    settings = self._in_force(self.state)
    pairs = zip(rollouts, rewards, strict=True)
    episodes = [replace(each, rewards=net + settings.kl_coef * each.penalty) for each, net in pairs]
    return OnPolicy._estimates(self, episodes, settings)


def estimates(self: Any, episodes: list[Episode], settings: RL) -> tuple[list[Floats], list[Floats]]:
    """Makes a run use a subclass's own `advantages`."""
    return self.advantages(episodes, [each.rewards - settings.kl_coef * each.penalty for each in episodes])


def trial_prompts(corpus: Corpus, encoder: Encoder[Prompt]) -> list[Prompt]:
    return corpus.first_examples(encoder, 4)


def run_body(model: Any, ids: torch.Tensor, layout: Any) -> torch.Tensor:
    """Its layout may know nothing of sliding windows."""
    if "window" not in inspect.signature(attend := layout.attend).parameters:
        rows = getattr(layout, "read_rows", None)
        layout = SimpleNamespace(positions=layout.positions, read_rows=rows, attend=lambda *given: attend(*given[:-1]))
    return layouts.run_body(model, ids, layout)


def has_fast_bf16(device: torch.device) -> bool:
    return "bf16" in backend_for(device).fast_precisions()


def has_fast_int16(device: torch.device) -> bool:
    return "int16" in backend_for(device).fast_precisions()


def repeats_in(ids: Ints, device: torch.device) -> object:
    return backend_for(device).repeats_in(ids)


def _on_its_backend(name: str, *arguments: Any, **named: Any) -> object:
    given = (*arguments, *named.values())
    values = [item for value in given for item in (value if isinstance(value, Sequence) else [value])]
    device = next(value.device for value in values if hasattr(value, "device"))
    return getattr(backend_for(device), name)(*arguments, **named)


_METHODS = "add_product affine cache_blocks converted copy_rotated prepack product set_product wide_product"
globals().update({name: partial(_on_its_backend, name) for name in _METHODS.split()})
