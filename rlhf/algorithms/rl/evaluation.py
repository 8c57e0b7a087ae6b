"""Evaluates a policy on held-out prompts: its metrics, the watched rewards' alarms, and the best checkpoint's score."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reward_models.contract import Reward, Sample, TrainerState
from reward_models.reward_set import score
from rlhf.algorithms.rl.dead_ends import AgentFailures, check_most_finish
from rlhf.algorithms.rl.health import Health
from rlhf.algorithms.rl.over_optimisation import Reading, higher_of, is_over_optimised
from rlhf.algorithms.rl.summaries import Summary, dataset_metrics, summarize
from rlhf.config.schema import Config
from rlhf.data.order import Seeds
from rlhf.images import thumbnail
from rlhf.models.policy import Policy
from rlhf.rollout.collector import Collector, Request
from rlhf.rollout.episode import Episode, by_dataset
from rlhf.types import Evaluation, Json, Metrics, Prompt, images_of

EVAL_PROMPTS = 64
_KEPT_SAMPLES = 16


def default_eval_size(datasets: int) -> int:
    return EVAL_PROMPTS * max(2, datasets) // 2


class KeptSample(NamedTuple):
    """A checkpoint stores a few, so that a resumed run can tell whether its rewards still score alike."""

    output: str
    output_ids: list[int]
    finished: bool
    score: float | None


@dataclass
class Evaluator:
    config: Config
    prompts: list[Prompt]
    collector: Collector  # it has the watched rewards too, and the evaluation's sampler
    metric_fn: Callable[[Sequence[Sample]], Metrics] | None
    stops_at_cuts: bool  # the run stops if most of its first evaluation is cut
    shows_datasets: bool = False
    has_own_scales: bool = False  # the data sets have different rewards
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # each data set's first least score and width
    peaks: dict[str, Reading] = field(default_factory=dict)  # each watched reward's best evaluation
    kept_samples: list[KeptSample] = field(default_factory=list)

    def sample(self, policy: Policy, seeds: Seeds, version: int, progress: TrainerState) -> list[Episode]:
        # The random draws are the same every time, so that a change in the reward comes from the model.
        fixed = Seeds(seeds.seed)
        requests = [Request(prompt, fixed.generator("eval", index), index) for index, prompt in enumerate(self.prompts)]
        return self.collector.collect(policy, requests, version, progress).episodes

    def read(self, episodes: list[Episode], iteration: int, health: Health) -> Evaluation:
        samples = [episode.sample for episode in episodes]
        if not iteration:
            AgentFailures(is_training=True).check(samples)
        if self.stops_at_cuts and not iteration:
            check_most_finish(samples, self.config.sampling.max_new_tokens)
        health.check_kl(episodes, as_trained=self.config.eval_sampling == self.config.sampling)
        metrics = _metrics(summarize(episodes, has_reference=bool(self.collector.reference)))
        if self.shows_datasets:
            metrics |= dataset_metrics(episodes, is_evaluation=True)
        if metric_fn := self.metric_fn:
            metrics |= self.collector.world.on_main(lambda: metric_fn(samples))
        metrics |= self._alarms(episodes, iteration, health)
        kept = itertools.takewhile(lambda episode: not episode.sample.turns, episodes[:_KEPT_SAMPLES])
        self.kept_samples = [
            KeptSample(e.sample.output, e.sample.output_ids, e.sample.finished, e.score.value) for e in kept
        ]

        scores = self._comparable_scores(episodes)
        if best_by := self.config.train.best_by:
            scores = _signed_scores(episodes, next(each for each in self.collector.rewards if each.name == best_by))
            health.warn_of_no_score(all(each is None for each in scores), best_by)
        given = [each for each in scores if each is not None]
        shown: list[dict[str, Json]] = [
            {"prompt": e.sample.prompt.as_seen.text, "output": e.sample.shown, "reward": e.score.value}
            for e in episodes
        ]
        # The report shows the pictures of the first evaluation, since every one has the same prompts.
        for row, episode in zip(shown, () if iteration else episodes, strict=False):
            if images := images_of(episode.sample.prompt.as_seen.record.messages):
                row["images"] = list(map(thumbnail, images))
        return Evaluation(metrics, float(np.mean(given)) if given else None, shown, scores)

    def scores_as_before(self, stored: Sequence[KeptSample]) -> bool:
        """Whether the rewards still give a checkpoint's samples their scores. Every rank must call this."""
        kept, world = [KeptSample(*each) for each in stored], self.collector.world
        samples = [Sample(p, k.output, k.output_ids, k.finished) for p, k in zip(self.prompts, kept, strict=False)]
        rewards = [reward for reward in self.collector.rewards if not reward.watched]
        scores = world.collect(score(rewards, world.share(samples), self.collector.chat, world))
        now, then = np.array([each.value for each in scores], float), np.array([each.score for each in kept], float)
        varies = len(set(then[~np.isnan(then)])) > 1  # many rewards agree where all the scores are 0
        return len(now) == len(then) and varies and np.allclose(now, then, rtol=1e-3, atol=1e-6, equal_nan=True)

    def _comparable_scores(self, episodes: list[Episode]) -> list[float | None]:
        """Puts different rewards on one scale, so that the largest does not pick the best checkpoint alone.

        A first range may be tiny, as when only a length penalty varies, so scores beyond it grow only as a logarithm.
        """
        if not self.has_own_scales:
            return [episode.score.value for episode in episodes]
        for name, own in by_dataset(episodes).items():
            if scores := [episode.score.total for episode in own if episode.score.scored]:
                self.ranges.setdefault(name, (min(scores), max(scores) - min(scores) or 1.0))
        return [
            math.asinh((e.score.total - self.ranges[e.dataset][0]) / self.ranges[e.dataset][1])
            if e.score.scored
            else None
            for e in episodes
        ]

    def _alarms(self, episodes: list[Episode], iteration: int, health: Health) -> Metrics:
        metrics = {}
        for reward in (reward for reward in self.collector.rewards if reward.watched):
            now = Reading(iteration, self._comparable_scores(episodes), _signed_scores(episodes, reward))
            peak = Reading(*self.peaks.get(reward.name, now))
            alarm = is_over_optimised(peak, now)
            health.warn_of_over_optimisation(alarm, reward.name, peak, now)
            self.peaks[reward.name], metrics[f"over_optimised/{reward.name}"] = higher_of(peak, now), float(alarm)
        return metrics


def _metrics(summary: Summary) -> Metrics:
    found = {
        "unscored": summary.unscored or None,
        "kl": summary.kl,
        "teacher_kl": summary.teacher_kl,
        "length": summary.length,
        "finished": summary.finished,
        **{key: summary.turns.get(key) for key in ("episodes/turns", "tools/calls")},
    }
    metrics = {f"reward/{key}": value for key, value in summary.scores.items()}
    return metrics | {f"eval/{key}": value for key, value in found.items() if value is not None}


def _signed_scores(episodes: list[Episode], reward: Reward) -> list[float | None]:
    """One reward's scores, with the sign that makes higher better."""
    sign, scores = math.copysign(1, reward.weight), [episode.score.parts.get(reward.name) for episode in episodes]
    return [each and sign * each for each in scores]
