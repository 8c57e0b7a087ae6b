"""The record that goes from the sampler to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reward_models.contract import Sample, Score
from rlhf.types import Floats, Ints, Message, Tokens, shifted


def _unset() -> Floats:
    return np.empty(0)


class ValueScale(NamedTuple):
    """A value is `mean + std * output`, so that the value head learns alike whatever the size of the rewards."""

    mean: float = 0.0
    std: float = 1.0


@dataclass
class Episode:
    """One rollout, with one reward. Each array has an entry for each token that the policy chose, in order."""

    segments: list[Tokens]  # a new one starts wherever a turn's context does not extend the turn before it
    group: int  # episodes that share this number answer the same prompt
    sample: Sample  # the text, as rewards read it
    score: Score
    versions: Ints  # of the weights that sampled each token
    logprobs: Floats  # under the policy, before this iteration's updates
    values: Floats  # the critic's, or zeros
    penalty: Floats  # the KL penalty in nats, before its coefficient
    kl: Floats  # the estimate that is reported; it equals `penalty` unless top-k or top-p is on
    reference_logprobs: Floats = field(default_factory=_unset)  # only for a KL term in the loss
    sampler_logprobs: Floats | None = None  # only if a server or older weights sampled the episode
    rewards: Floats = field(default_factory=_unset)  # the score, scaled and clipped, without the KL penalty
    advantages: Floats = field(default_factory=_unset)
    returns: Floats = field(default_factory=_unset)  # the rewards still to come, after the KL penalty
    answer: Ints = field(default_factory=lambda: np.empty(0, int))  # ids that the critic sees, and the policy does not
    value_scale: ValueScale = field(default_factory=ValueScale)
    reward_shift: float = 0.0  # this and the divisor are what `rl.scale_reward` applied
    reward_divisor: float = 1.0
    prompt_index: int = 0  # among the training prompts
    teacher_kl: Floats | None = None  # the reverse KL to the teacher in nats, if there is a teacher
    is_scored_by_teacher: bool = False  # no reward applies, so its score is only for the logs and for evaluation

    @property
    def is_trained(self) -> bool:
        """A teacher's grade is enough, unless the episode's agent or judge failed."""
        return self.score.scored or (self.teacher_kl is not None and not self.score.failed)

    @property
    def dataset(self) -> str:
        return self.sample.dataset

    @property
    def messages(self) -> list[Message]:
        return self.sample.messages

    @property
    def tokens(self) -> Tokens:
        """The segments end to end. `tokens.ids[tokens.targets]` are the ids that the policy chose."""
        if not self.segments:  # an agent failed before its first reply
            return Tokens.of([])
        starts = np.cumsum([0, *map(len, self.segments)])
        targets = [segment.targets + int(start) for segment, start in zip(self.segments, starts, strict=False)]
        images = [shifted(segment.images, int(start)) for segment, start in zip(self.segments, starts, strict=False)]
        ids = np.concatenate([segment.ids for segment in self.segments])
        return Tokens(ids, np.concatenate(targets), images=sum(images, ()))

    @property
    def scaled_scores(self) -> Floats:
        scores = self.score.per_token.copy()
        scores[-1:] -= self.reward_shift
        return scores / self.reward_divisor

    @property
    def sampled_logprobs(self) -> Floats:
        """The log-probs under the weights that sampled the episode."""
        return self.logprobs if self.sampler_logprobs is None else self.sampler_logprobs

    def importance(self, cap: float) -> Floats:
        return importance_weights(self.logprobs, self.sampled_logprobs, cap)

    def __len__(self) -> int:
        return sum(map(len, self.segments))


def importance_weights(logprobs: Floats, sampled_logprobs: Floats, cap: float) -> Floats:
    """How much likelier the policy finds each token than its sampler did, up to `cap`."""
    return np.exp(np.minimum(logprobs - sampled_logprobs, np.log(cap)))


def by_group(episodes: Sequence[Episode]) -> dict[int, list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return groups


def by_dataset(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    datasets: dict[str, list[Episode]] = {}
    for episode in episodes:
        datasets.setdefault(episode.dataset, []).append(episode)
    return datasets
