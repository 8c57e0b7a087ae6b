"""Watches the rollouts, and warns or stops the run if they show that something has gone wrong."""

import logging
from collections.abc import Sequence

import numpy as np

from rlhf.algorithms.rl.dead_ends import DeadEnds
from rlhf.algorithms.rl.old_logprobs import kl_since
from rlhf.algorithms.rl.over_optimisation import Reading
from rlhf.algorithms.rl.summaries import Summary
from rlhf.config.schema import Config
from rlhf.errors import Diverged
from rlhf.models.policy import Policy
from rlhf.rollout.collector import Collector
from rlhf.rollout.episode import Episode

log = logging.getLogger(__name__)

_COLLAPSED = 0.25  # of the first iteration's figure
_GUARD_EPISODES = 4


class Health:
    """It changes nothing that training reads."""

    def __init__(self, config: Config, collector: Collector) -> None:
        self.config, self.collector, self._dead_ends = config, collector, DeadEnds(config)
        self._warned: set[str] = set()
        self.restart(None)

    def restart(self, first_variety: list[float] | None) -> None:
        self.first_variety = first_variety  # the first iteration's mean length and share of distinct responses
        self._latest: Sequence[Episode] = []  # a few of the last iteration's, if there is no reference

    def observe(self, episodes: Sequence[Episode], summary: Summary, is_last: bool) -> None:
        self._dead_ends.check(episodes, is_last)
        self._warn_of_collapse(summary)
        self._warn_of_cuts(summary)
        if unscored := [episode.sample for episode in episodes if not episode.is_trained]:
            self._warn(
                "unscored",
                True,
                f"{len(unscored)} of {len(episodes)} responses were not scored, so they are in no loss and no mean. "
                f"`rollout/unscored` has their share. The first: {unscored[0]}."
                + (f" Its agent failed, since {unscored[0].failure}." if unscored[0].failure else ""),
            )
        if not self.collector.reference and self.config.guards.max_kl is not None:
            sampled = [episode for episode in episodes if episode.segments]
            self._latest = sampled[:: -(-len(sampled) // _GUARD_EPISODES)]

    def check_kl(self, episodes: Sequence[Episode], as_trained: bool = True) -> None:
        """`as_trained` is false for responses sampled with other settings, where a user's limit may be too tight."""
        if self.collector.reference:
            kl, length = np.mean([(episode.kl.sum(), len(episode.kl)) for episode in episodes], 0)
            self._limit_kl(kl, length, as_trained, "the reference")

    def check_last_update(self, policy: Policy) -> None:
        """Without a reference, the guard measures the KL from the policy of the iteration before."""
        if episodes := self._latest:
            collector, self._latest = self.collector, []
            kl = kl_since(episodes, policy.language_model, collector.sampler.distribution, collector.token_budget)
            length = float(np.mean([len(episode.logprobs) for episode in episodes]))
            self._limit_kl(collector.world.gather(kl)[0], length, True, "the policy before the last iteration")

    def _limit_kl(self, kl: float, length: float, as_trained: bool, to: str) -> None:
        if (chosen := self.config.guards.max_kl) is None:
            return
        automatic = max(50.0, 4 * length)
        limit = automatic if chosen == "auto" else chosen if as_trained else max(chosen, automatic)
        if not kl <= limit:
            raise Diverged(f"the KL to {to} is {kl:.4g} nats a response, past `guards.max_kl` ({limit:.4g})")

    def _warn_of_collapse(self, summary: Summary) -> None:
        length, distinct = self.first_variety = self.first_variety or [summary.length, summary.distinct]
        mean = summary.scores.get("mean", 0)
        self._warn(
            "constant",
            summary.scores.get("std", 1) <= 1e-9 * max(1, abs(mean)) and not self.collector.teacher,
            f"Every rollout got the same reward ({mean:g}), so the policy has nothing to learn from.",
        )
        self._warn(
            "length",
            summary.length < _COLLAPSED * length,
            f"Responses have collapsed in length, from {length:.1f} tokens to {summary.length:.1f}. "
            "Check that the reward does not favour short ones, or set `sampling.min_new_tokens`.",
        )
        self._warn(
            "variety",
            summary.distinct <= _COLLAPSED * distinct,
            f"Responses have collapsed in variety: {summary.distinct:.0%} are distinct, against {distinct:.0%} at "
            "first. Raise `rl.kl_coef`.",
        )

    def _warn_of_cuts(self, summary: Summary) -> None:
        config = self.config
        limits = [
            "max_new_tokens",
            "max_episode_tokens",
            *([] if config.for_episodes("environment") else ["max_turns"]),
        ]
        key = max(limits, key=lambda key: summary.turns.get(f"episodes/ended/{key}", 0))
        value = f" ({limit})" if (limit := getattr(config.sampling, key)) else ""
        masked = ", and `rl.mask_truncated` keeps those from being trained on" if config.rl.mask_truncated else ""
        self._warn(
            "cut",
            summary.cut > 0.5 and config.sampling.min_new_tokens < config.sampling.max_new_tokens,
            f"{summary.cut:.0%} of the responses were cut at `sampling.{key}`{value}{masked}. Raise it, "
            "unless they are meant to be unfinished.",
        )

    def warn_of_no_score(self, holds: bool, name: str) -> None:
        self._warn(
            "no score",
            holds,
            f"`train.best_by` is `{name}`, which scored none of the held-out prompts. Until it does, no checkpoint "
            "counts as the best, and `train.patience` waits.",
        )

    def warn_of_over_optimisation(self, holds: bool, name: str, peak: Reading, now: Reading) -> None:
        self._warn(
            f"over-optimised {name}",
            holds,
            f"Over-optimisation: since iteration {peak.iteration} the trained reward rose by "
            f"{now.means[0] - peak.means[0]:.3g} and `{name}` got worse by {peak.means[1] - now.means[1]:.3g}, both "
            "beyond their noise. The policy may be exploiting its reward: read its samples. Start again with a "
            f"higher `rl.kl_coef`, or with `train.best_by: {name}` and `train.export: best`.",
        )

    def _warn(self, kind: str, holds: bool, message: str) -> None:
        if holds and kind not in self._warned:
            self._warned.add(kind)
            log.warning(message)
