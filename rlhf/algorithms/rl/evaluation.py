"""What is read from the episodes of an evaluation: metrics, alarms, the best checkpoint's scores, and samples."""

import math
from collections.abc import Sequence

import numpy as np

from reward_models.contract import Reward, Sample
from reward_models.reward_set import score
from rlhf.algorithms.rl.health import Health
from rlhf.algorithms.rl.over_optimisation import Reading, higher_of, is_over_optimised
from rlhf.data.corpus import Examples
from rlhf.rollout.collector import Collector
from rlhf.rollout.episode import Episode
from rlhf.types import Evaluation, Json, Metrics

_KEPT_SAMPLES = 16


def metrics_of(summary: Metrics) -> Metrics:
    metrics = {f"reward/{key}": value for key, value in summary.items() if key.startswith(("mean", "std", "parts/"))}
    metrics |= {"eval/unscored": summary["unscored"]} if summary["unscored"] else {}
    shown = ("kl", "length", "finished", "episodes/turns", "tools/calls")
    return metrics | {f"eval/{key}": summary[key] for key in shown if key in summary}


def watch(
    episodes: list[Episode], watched: Sequence[Reward], peaks: dict[str, Reading], iteration: int, health: Health
) -> tuple[Metrics, dict[str, Reading]]:
    """Each watched reward's alarm, and its best evaluation now."""
    metrics, peaks = {}, dict(peaks)
    for reward in watched:
        now = Reading(iteration, [episode.score.value for episode in episodes], _signed_scores(episodes, reward))
        peak = Reading(*peaks[reward.name]) if reward.name in peaks else now
        fooled = is_over_optimised(peak, now)
        health.warn_of_over_optimisation(fooled, reward.name, peak, now)
        peaks[reward.name], metrics[f"over_optimised/{reward.name}"] = higher_of(peak, now), float(fooled)
    return metrics, peaks


def deciding_scores(
    episodes: list[Episode], rewards: Sequence[Reward], best_by: str | None, health: Health
) -> list[float | None]:
    """What the best checkpoint goes by, for each prompt."""
    if not best_by:
        return [episode.score.value for episode in episodes]
    scores = _signed_scores(episodes, next(reward for reward in rewards if reward.name == best_by))
    health.warn_of_no_score(all(each is None for each in scores), best_by)
    return scores


def result(episodes: list[Episode], metrics: Metrics, scores: list[float | None]) -> Evaluation:
    samples = [
        {"prompt": e.sample.prompt.as_seen.text, "output": e.sample.shown, "reward": e.score.value} for e in episodes
    ]
    given = [each for each in scores if each is not None]
    return Evaluation(metrics, float(np.mean(given)) if given else None, samples, scores)


def kept_samples(episodes: list[Episode]) -> list[Json]:
    """The few that a checkpoint stores for `scores_as_before`."""
    kept = [episode for episode in episodes[:_KEPT_SAMPLES] if not episode.sample.turns]
    return [[e.sample.output, e.sample.output_ids, e.sample.finished, e.score.value] for e in kept]


def scores_as_before(kept: list[Json], prompts: Examples, collector: Collector) -> bool:
    """Whether the rewards still give a checkpoint's samples the scores that they had. It takes every rank."""
    pairs = zip(prompts.first(len(kept)), kept, strict=False)
    samples = collector.world.share([Sample(prompt, text, ids, finished) for prompt, (text, ids, finished, _) in pairs])
    scores = collector.world.collect(score(collector.rewards, samples, collector.chat, collector.world))
    now, then = np.array([each.value for each in scores], float), np.array([row[-1] for row in kept], float)
    tells_apart = len(set(then[~np.isnan(then)])) > 1  # many rewards agree where all the scores are 0
    return len(now) == len(then) and tells_apart and np.allclose(now, then, rtol=1e-3, atol=1e-6, equal_nan=True)


def _signed_scores(episodes: list[Episode], reward: Reward) -> list[float | None]:
    """Higher is better."""
    sign, scores = math.copysign(1, reward.weight), [episode.score.parts.get(reward.name) for episode in episodes]
    return [each and sign * each for each in scores]
