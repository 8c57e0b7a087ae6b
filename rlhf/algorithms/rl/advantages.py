"""From scores to rewards to advantages. An unscored episode is part of no mean, and its own advantage is not used."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rlhf.algorithms.rl.controls import Scale
from rlhf.algorithms.rl.critic import bootstrapped_share, discounted_sums, penalized_rewards
from rlhf.config.schema import RL
from rlhf.rollout.episode import Episode, by_group
from rlhf.types import Floats, Ints

_SHORT_LAM = 0.8


def with_rewards(episodes: Sequence[Episode], settings: RL, scales: Mapping[str, Scale]) -> list[Episode]:
    """Scales and clips each score, and subtracts `rl.no_eos_penalty` from a response that was cut."""
    limit, episodes = settings.clip_reward or np.inf, [replace(episode) for episode in episodes]
    for episode in (episode for episode in episodes if episode.is_scored_by_teacher):
        episode.score = replace(episode.score, scored=False)  # or the teacher would count twice
    for episode in episodes:  # one whose agent failed may have no tokens
        episode.reward_shift, episode.reward_divisor, _ = scales[episode.dataset]
        episode.rewards = episode.scaled_scores.clip(-limit, limit)
        episode.rewards[-1:] -= 0.0 if episode.sample.finished else settings.no_eos_penalty
    for group in by_group(episodes).values():
        # A user's advantage function may not look for unscored episodes. Their group's mean disturbs it least.
        mean = _mean_reward(group)
        for episode in (episode for episode in group if not episode.score.scored):
            episode.rewards[-1:] = mean
    return episodes


def with_advantages(
    episodes: Sequence[Episode], advantage: Callable[[Sequence[Episode], RL], list[Floats]], settings: RL
) -> list[Episode]:
    """`advantage` is the user's own function, or a `from_` function below."""
    groups = by_group(episodes)
    found = advantage([e if len(e.logprobs) else _stand_in(e, groups[e.group]) for e in episodes], settings)
    return [replace(e, advantages=own[: len(e.logprobs)]) for e, own in zip(episodes, found, strict=True)]


def _stand_in(episode: Episode, group: Sequence[Episode]) -> Episode:
    """An agent that fails before its first reply leaves no token, and an advantage function expects at least one."""
    zero, mean = np.zeros(1), np.array([_mean_reward(group)])
    return replace(episode, logprobs=zero, values=zero, penalty=zero, kl=zero, rewards=mean, returns=mean)


def _mean_reward(group: Sequence[Episode]) -> float:
    return float(np.mean([episode.rewards.sum() for episode in group if episode.score.scored] or [0.0]))


def from_critic(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """PPO: GAE from the critic's values, whitened over the iteration's tokens."""
    if settings.lam == "auto":
        # GAE with a short horizon has little noise, but passes on only what the critic knows. The rest keeps lambda 1.
        share = bootstrapped_share(episodes)
        advantages = [
            share * episode_gae(e, settings, _SHORT_LAM) + (1 - share) * episode_gae(e, settings, 1.0) for e in episodes
        ]
    else:
        advantages = [episode_gae(episode, settings, settings.lam) for episode in episodes]
    return whiten(advantages, _scored(episodes)) if settings.whiten_advantages else advantages


def from_group_scores(episodes: Sequence[Episode], settings: RL) -> Floats:
    """GRPO. Only the rewards are normalised, or a group that scores alike would have its KL penalty scaled up to 1."""
    return _within_groups(episodes, settings, lambda reward, kl: group_normalized(reward) - leave_one_out(kl))


def from_other_responses(episodes: Sequence[Episode], settings: RL) -> Floats:
    """RLOO."""
    return _within_groups(episodes, settings, lambda reward, kl: leave_one_out(reward - kl))


def from_group_mean(episodes: Sequence[Episode], settings: RL) -> Floats:
    """Dr. GRPO (Liu et al. 2025). Dividing by the deviation would favour prompts that are nearly always solved."""
    return _within_groups(episodes, settings, lambda reward, kl: _centred(reward - kl))


def from_returns(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """REINFORCE++ (Hu et al. 2025): the return from each token on, whitened over the iteration."""
    return whiten([episode.returns for episode in episodes], _scored(episodes))


def from_nothing(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
    """On-policy distillation. No reward counts, so only `with_teacher` and any KL penalty give an advantage."""
    return [-settings.kl_coef * episode.penalty for episode in episodes]


def with_teacher(episodes: Sequence[Episode], settings: RL, coef: float) -> list[Episode]:
    """A token gains what the teacher finds it likelier than the student does. That descends the reverse KL there."""

    def taught(episode: Episode, teacher_kl: Floats) -> Episode:
        if not episode.score.scored:  # the teacher alone trains it, and the critic learns nothing from it
            episode = replace(episode, advantages=from_nothing([episode], settings)[0], returns=episode.values)
        return replace(episode, advantages=episode.advantages - coef * teacher_kl)

    return [episode if episode.teacher_kl is None else taught(episode, episode.teacher_kl) for episode in episodes]


def episode_gae(episode: Episode, settings: RL, lam: float) -> Floats:
    """GAE of the rewards after the KL penalty."""
    return generalized_advantages(penalized_rewards(episode, settings), episode.values, settings.gamma, lam)


def _within_groups(episodes: Sequence[Episode], settings: RL, compare: Callable[[Floats, Floats], Floats]) -> Floats:
    """Calls `compare` with each group's total rewards and total KL penalties, which are NaN where it is unscored."""
    rewards = np.where(_scored(episodes), [episode.rewards.sum() for episode in episodes], np.nan)
    penalties = np.where(_scored(episodes), [settings.kl_coef * e.penalty.sum() for e in episodes], np.nan)
    groups, advantages = np.array([episode.group for episode in episodes]), np.empty(len(episodes))
    for members in (groups == group for group in np.unique(groups)):
        advantages[members] = compare(rewards[members], penalties[members])
    return np.nan_to_num(advantages)


def _scored(episodes: Sequence[Episode]) -> list[bool]:
    return [episode.score.scored for episode in episodes]


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """GAE (Schulman et al. 2016) for one response: [tokens], [tokens] -> [tokens]. Its last token is terminal."""
    return discounted_sums(rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lam)


def whiten(responses: Sequence[Floats], counted: Sequence[bool] | None = None) -> list[Floats]:
    """Mean 0 and variance 1 over all tokens of the `counted` responses. Values that are all the same become 0."""
    everything = np.concatenate(list(itertools.compress(responses, counted or ())) or responses)
    mean, deviation = everything.mean(), np.sqrt(everything.var() + 1e-8)
    return [(values - mean) / deviation for values in responses]


def group_normalized(totals: Floats) -> Floats:
    """GRPO (Shao et al. 2024): each total in standard deviations from its group's mean, along the last axis."""
    variances = np.nansum(_centred(totals) ** 2, -1, keepdims=True) / np.maximum(_counts(totals) - 1, 1)
    return _centred(totals) / (np.sqrt(variances) + 1e-4)


def leave_one_out(totals: Floats) -> Floats:
    """RLOO (Ahmadian et al. 2024): each total less the mean of the others in its group, along the last axis."""
    others = _counts(totals) - 1
    return (totals - (np.nansum(totals, -1, keepdims=True) - totals) / np.maximum(others, 1)) * (others > 0)


def _centred(totals: Floats) -> Floats:
    return totals - np.nansum(totals, -1, keepdims=True) / np.maximum(_counts(totals), 1)


def _counts(totals: Floats) -> Ints:
    return (~np.isnan(totals)).sum(-1, keepdims=True)
