"""From rewards to advantages. An episode that is not scored is part of no mean, and its own advantage is not used."""

import itertools
from collections.abc import Sequence

import numpy as np

from rlhf.config.schema import RL
from rlhf.rollout.episode import Episode
from rlhf.types import Floats, Ints


def from_critic(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """PPO."""
    advantages = [critic_errors(episode, settings) for episode in episodes]
    return whiten(advantages, _scored(episodes)) if settings.whiten_advantages else advantages


def from_group_scores(episodes: Sequence[Episode], settings: RL) -> Floats:
    """GRPO. Only scores are normalised. Else, in a group that scores alike, the penalty would be blown up to size 1."""
    scores, penalties = _by_group(episodes, settings)
    return np.nan_to_num(group_normalized(scores) - leave_one_out(penalties)).flatten()


def from_other_responses(episodes: Sequence[Episode], settings: RL) -> Floats:
    """RLOO."""
    scores, penalties = _by_group(episodes, settings)
    return np.nan_to_num(leave_one_out(scores - penalties)).flatten()


def from_group_mean(episodes: Sequence[Episode], settings: RL) -> Floats:
    """Dr. GRPO (Liu et al. 2025). Dividing by the deviation would favour prompts that are nearly always solved."""
    scores, penalties = _by_group(episodes, settings)
    return np.nan_to_num(_centred(scores - penalties)).flatten()


def from_returns(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """REINFORCE++ (Hu et al. 2025): what is still to be earned at each token, whitened over the iteration."""
    whole_return = settings.model_copy(update={"lam": 1.0})
    return whiten([critic_errors(episode, whole_return) for episode in episodes], _scored(episodes))


def critic_errors(episode: Episode, settings: RL) -> Floats:
    rewards = episode.rewards - settings.kl_coef * episode.penalty
    return generalized_advantages(rewards, episode.values, settings.gamma, settings.lam)


def explained_variance(episodes: Sequence[Episode], settings: RL) -> float:
    """Of what was really earned from each token on: 1 for a perfect critic, and 0 for a constant one."""
    errors = np.concatenate([critic_errors(episode, settings.model_copy(update={"lam": 1.0})) for episode in episodes])
    variance = np.var(errors + np.concatenate([episode.values for episode in episodes]))
    return float(1 - errors.var() / variance) if variance > 1e-12 else 0.0


def _by_group(episodes: Sequence[Episode], settings: RL) -> Floats:
    """The total rewards and the total penalties, [2, groups, size]. They are NaN for an episode that is not scored."""
    totals = [(episode.rewards.sum(), settings.kl_coef * episode.penalty.sum()) for episode in episodes]
    return np.where(_scored(episodes), np.transpose(totals), np.nan).reshape(2, -1, settings.group_size)


def _scored(episodes: Sequence[Episode]) -> list[bool]:
    return [episode.score.scored for episode in episodes]


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """GAE (Schulman et al. 2016) for one response: [tokens], [tokens] -> [tokens]. Its last token is terminal."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages = np.empty_like(errors)
    later = 0.0
    for position in reversed(range(len(errors))):
        advantages[position] = later = errors[position] + gamma * lam * later
    return advantages


def whiten(responses: Sequence[Floats], counted: Sequence[bool] | None = None) -> list[Floats]:
    """Mean 0 and variance 1 over all tokens of the `counted` responses. Values that are all the same become 0."""
    everything = np.concatenate(list(itertools.compress(responses, counted or ())) or responses)
    mean, deviation = everything.mean(), np.sqrt(everything.var() + 1e-8)
    return [(values - mean) / deviation for values in responses]


def group_normalized(totals: Floats) -> Floats:
    """GRPO (Shao et al. 2024): each total in standard deviations from its group's mean, [groups, size]."""
    variances = np.nansum(_centred(totals) ** 2, 1, keepdims=True) / np.maximum(_counts(totals) - 1, 1)
    return _centred(totals) / (np.sqrt(variances) + 1e-4)


def leave_one_out(totals: Floats) -> Floats:
    """RLOO (Ahmadian et al. 2024): each total less the mean of the others in its group, [groups, size]."""
    others = _counts(totals) - 1
    return (totals - (np.nansum(totals, 1, keepdims=True) - totals) / np.maximum(others, 1)) * (others > 0)


def _centred(totals: Floats) -> Floats:
    return totals - np.nansum(totals, 1, keepdims=True) / np.maximum(_counts(totals), 1)


def _counts(totals: Floats) -> Ints:
    return (~np.isnan(totals)).sum(1, keepdims=True)
