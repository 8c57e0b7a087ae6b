"""What is reported of a set of episodes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from reward_models.contract import Sample
from reward_models.totals import score_means
from rlhf.algorithms.rl.controls import Moments
from rlhf.rollout.episode import Episode
from rlhf.rollout.running_episode import ENDINGS
from rlhf.rollout.tools import FAULTS
from rlhf.types import Json, Metrics


def describe(rollouts: Sequence[Episode]) -> Metrics:
    """The means leave out what is not scored. If nothing is, there is no `mean` and no `std`."""
    scored = [episode for episode in rollouts if episode.score.scored] or rollouts
    summary = {
        **score_means([episode.score for episode in rollouts]),
        "kl": np.mean([episode.kl.sum() for episode in scored]),
        "entropy": -np.concatenate([episode.logprobs for episode in scored]).mean(),
        "length": np.mean([len(episode.logprobs) for episode in scored]),
        "finished": np.mean([episode.sample.finished for episode in rollouts]),
        "unscored": np.mean([not episode.score.scored for episode in rollouts]),
        "distinct": len({episode.sample.output for episode in scored}) / len(scored),
        **turn_metrics([episode.sample for episode in rollouts]),
    }
    return {key: float(value) for key, value in summary.items()}


def turn_metrics(samples: Sequence[Sample]) -> Metrics:
    """Means over the episodes. None if they had no tools and no environment."""
    if not (turns := [sample.turns for sample in samples if sample.turns]):
        return {}
    columns: dict[str, Sequence[int]] = {
        "episodes/turns": [len(each.lengths) for each in turns],
        **{f"episodes/ended/{ending}": [each.ending == ending for each in turns] for ending in ENDINGS},
        **{f"tools/{event}": [each.events[event] for each in turns] for event in ("calls", *FAULTS, "cut")},
    }
    return {name: float(np.mean(values)) for name, values in columns.items()}


def off_policy_metrics(episodes: Sequence[Episode], version: int, cap: float) -> Metrics:
    """How far the samples are from the policy that trains on them."""
    weights = np.concatenate([episode.importance(cap) for episode in episodes])
    metrics = {
        "rollout/staleness": np.mean([version - episode.versions.min() for episode in episodes]),
        "policy/importance": weights.mean(),
        "policy/importance_capped": np.mean(weights >= cap - 1e-9),
    }
    if gaps := [e.logprobs - e.sampler_logprobs for e in episodes if e.sampler_logprobs is not None]:
        metrics["policy/sampler_drift"] = np.abs(np.concatenate(gaps)).mean()
    return {key: float(value) for key, value in metrics.items()}


def uniform_groups(episodes: Sequence[Episode], size: int) -> NDArray[np.bool_]:
    """Which groups have one score throughout, and so nothing to teach."""
    return are_alike([episode.score.value for episode in episodes], size)


def are_alike(values: Sequence[float | None], size: int) -> NDArray[np.bool_]:
    """For each group of `size` values: whether those that are not None are all the same."""
    groups = np.array(values, float).reshape(-1, size)
    return ~(np.fmax.reduce(groups, 1) - np.fmin.reduce(groups, 1) >= 1e-9)


def rollout_metrics(summary: Metrics, moments: Moments, kl_coef: float, seconds: Metrics) -> Metrics:
    kl = summary.get("kl")
    return {
        **{
            f"rollout_scores/{key}": value
            for key, value in summary.items()
            if key.startswith(("mean", "std", "parts/"))
        },
        **{key: value for key, value in summary.items() if key.startswith(("episodes/", "tools/"))},
        "rollout_scores/running_mean": moments.mean,
        "rollout_scores/running_std": moments.std,
        **({} if kl is None else {"policy/kl": kl, "policy/sqrt_kl": math.sqrt(max(kl, 0))}),
        "policy/entropy": summary["entropy"],
        "kl_ctl_value": kl_coef,
        **{f"rollout/{key}": summary[key] for key in ("length", "finished", "distinct", "unscored")},
        "rollout/cut": 1 - summary["finished"],
        **{f"time/rollout_{phase}": value for phase, value in seconds.items()},
        "time/rollout_time": sum(seconds[phase] for phase in ("generate", "score", "reference")),
    }


def episode_rows(episodes: Sequence[Episode], group_size: int, count: int) -> list[dict[str, Json]]:
    """Lines for rollouts.jsonl: about `count`, in whole groups. The first are a fair sample."""
    return [
        {
            "group": index // group_size,
            "messages": replace(episode.sample, prompt=episode.sample.prompt.as_seen).messages,
            "reward": episode.score.value,
            "parts": episode.score.parts,
            "finished": episode.sample.finished,
            **({"ending": episode.sample.turns.ending} if episode.sample.turns else {}),
            **({"notes": episode.score.notes} if episode.score.notes else {}),
        }
        for index, episode in enumerate(episodes[: math.ceil(count / group_size) * group_size])
    ]
