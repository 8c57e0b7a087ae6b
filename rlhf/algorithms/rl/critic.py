"""The critic's side of an iteration: the scale of its values, its targets, and how far it can be trusted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlhf.config.schema import RL
from rlhf.rollout.episode import Episode, ValueScale
from rlhf.types import Floats

# The share of the advantages that is bootstrapped from the critic rises with its foresight, between these points.
_FORESIGHT, _SHARE = (0.1, 0.3), (0.0, 0.75)


def penalized_rewards(episode: Episode, settings: RL) -> Floats:
    return episode.rewards - settings.kl_coef * episode.penalty


def discounted_sums(terms: Floats, discount: float) -> Floats:
    """Each term plus the discounted ones after it: [tokens] -> [tokens]."""
    if discount == 1:
        return np.cumsum(terms[::-1])[::-1].copy()
    sums, later = np.empty_like(terms), 0.0
    for position in reversed(range(len(terms))):
        sums[position] = later = terms[position] + discount * later
    return sums


def with_returns(episodes: Sequence[Episode], settings: RL) -> list[Episode]:
    """The critic's targets are the actual returns. Bootstrapped ones would hide the reward from early tokens."""
    return [replace(e, returns=discounted_sums(penalized_rewards(e, settings), settings.gamma)) for e in episodes]


def with_scaled_values(episodes: Sequence[Episode], settings: RL, reward_std: float) -> list[Episode]:
    """Turns the value head's outputs into values. An untrained head thus gives the mean return, a plain baseline."""
    returns = np.concatenate([episode.returns for episode in _scored(episodes) or episodes])
    # When a batch scores all alike, its returns differ only by KL noise, which must not be magnified.
    std = max(float(returns.std()), min(reward_std, settings.clip_reward or reward_std))
    scale = ValueScale(float(returns.mean()), std if std > 1e-6 * max(1, np.abs(returns).max()) else 1.0)
    return [replace(e, values=scale.mean + scale.std * e.values, value_scale=scale) for e in episodes]


def explained_variance(episodes: Sequence[Episode]) -> float:
    """The share of the returns' variance that the values explain: 1 for a perfect critic, and 0 for a constant one."""
    returns, values = np.hstack([(episode.returns, episode.values) for episode in episodes])
    return _explained((returns - values).var(), returns.var())


def foresight(episodes: Sequence[Episode]) -> float:
    """The share of the first value's error that later values explain. It is what the critic reads from the responses.

    Knowing which prompts are hard, or that less KL penalty is left near the end, earns none.
    """
    if not (scored := _scored(episodes)):
        return 0.0
    positions = np.concatenate([np.arange(len(episode.returns)) for episode in scored])

    def variance_by_position(errors: list[Floats]) -> float:
        joined = np.concatenate(errors)
        return float((joined - (np.bincount(positions, joined) / np.bincount(positions))[positions]).var())

    later, first = [e.returns - e.values for e in scored], [e.returns - e.values[0] for e in scored]
    return _explained(variance_by_position(later), variance_by_position(first))


def bootstrapped_share(episodes: Sequence[Episode]) -> float:
    """It is measured on episodes that the critic has not trained on. It stays below 1, so every token gets credit."""
    return float(np.interp(foresight(episodes), _FORESIGHT, _SHARE))


def _explained(left: float, variance: float) -> float:
    return float(1 - left / variance) if variance > 1e-12 else 0.0


def _scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.score.scored]
