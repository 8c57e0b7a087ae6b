"""From rewards to advantages. Responses are never padded, so nothing here needs a mask."""

from collections.abc import Sequence

import numpy as np

from rlhf.config.schema import RL
from rlhf.rollout.episode import Episode
from rlhf.types import Floats


def from_critic(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """PPO."""
    advantages = [critic_errors(episode, settings) for episode in episodes]
    return whiten(advantages) if settings.whiten_advantages else advantages


def from_group_scores(episodes: Sequence[Episode], settings: RL) -> Floats:
    """GRPO. Only scores are normalised. Else, in a group that scores alike, the penalty would be blown up to size 1."""
    scores, penalties = _by_group(episodes, settings)
    return (group_normalized(scores) - leave_one_out(penalties)).flatten()


def from_other_responses(episodes: Sequence[Episode], settings: RL) -> Floats:
    """RLOO."""
    scores, penalties = _by_group(episodes, settings)
    return leave_one_out(scores - penalties).flatten()


def from_group_mean(episodes: Sequence[Episode], settings: RL) -> Floats:
    """Dr. GRPO (Liu et al. 2025). Dividing by the deviation would favour prompts that are nearly always solved."""
    scores, penalties = _by_group(episodes, settings)
    return (scores - penalties - (scores - penalties).mean(1, keepdims=True)).flatten()


def from_returns(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """REINFORCE++ (Hu et al. 2025): what is still to be earned at each token, whitened over the iteration."""
    return whiten([critic_errors(episode, settings.model_copy(update={"lam": 1.0})) for episode in episodes])


def critic_errors(episode: Episode, settings: RL) -> Floats:
    rewards = episode.rewards - settings.kl_coef * episode.penalty
    return generalized_advantages(rewards, episode.values, settings.gamma, settings.lam)


def explained_variance(episodes: Sequence[Episode], settings: RL) -> float:
    """Of what was really earned from each token on: 1 for a perfect critic, and 0 for a constant one."""
    errors = np.concatenate([critic_errors(episode, settings.model_copy(update={"lam": 1.0})) for episode in episodes])
    variance = np.var(errors + np.concatenate([episode.values for episode in episodes]))
    return float(1 - errors.var() / variance) if variance > 1e-12 else 0.0


def _by_group(episodes: Sequence[Episode], settings: RL) -> Floats:
    """The total rewards and the total penalties, [2, groups, size]."""
    totals = [(episode.rewards.sum(), settings.kl_coef * episode.penalty.sum()) for episode in episodes]
    return np.transpose(totals).reshape(2, -1, settings.group_size)


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """GAE (Schulman et al. 2016) for one response: [tokens], [tokens] -> [tokens]. Its last token is terminal."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages = np.empty_like(errors)
    later = 0.0
    for position in reversed(range(len(errors))):
        advantages[position] = later = errors[position] + gamma * lam * later
    return advantages


def whiten(responses: Sequence[Floats]) -> list[Floats]:
    """Mean 0 and variance 1 over all tokens of all responses. Values that are all the same become 0."""
    everything = np.concatenate(responses)
    mean, deviation = everything.mean(), np.sqrt(everything.var() + 1e-8)
    return [(values - mean) / deviation for values in responses]


def group_normalized(totals: Floats) -> Floats:
    """GRPO (Shao et al. 2024): each total in standard deviations from its group's mean, [groups, size]."""
    return (totals - totals.mean(1, keepdims=True)) / (totals.std(1, ddof=1, keepdims=True) + 1e-4)


def leave_one_out(totals: Floats) -> Floats:
    """RLOO (Ahmadian et al. 2024): each total less the mean of the others in its group, [groups, size]."""
    return totals - (totals.sum(1, keepdims=True) - totals) / (totals.shape[1] - 1)
