"""Notices when rollouts show that the policy has gone wrong."""

import logging
from collections.abc import Sequence
from typing import Literal

from rlhf.algorithms.rl.over_optimisation import Reading
from rlhf.config.schema import Config
from rlhf.errors import Diverged
from rlhf.rollout.episode import Episode
from rlhf.types import Metrics

log = logging.getLogger(__name__)

_COLLAPSED = 0.25  # of the first iteration's figure


class Health:
    def __init__(self, max_kl: Literal["auto"] | float | None) -> None:
        self.max_kl = max_kl
        self._warned: set[str] = set()

    def check_kl(self, kl: float, length: float, as_trained: bool = True, to: str = "the reference") -> None:
        """A limit that the user chose for training rollouts may be too tight for responses sampled in another way."""
        if self.max_kl is None:
            return
        automatic = max(50.0, 4 * length)
        limit = automatic if self.max_kl == "auto" else self.max_kl if as_trained else max(self.max_kl, automatic)
        if not kl <= limit:
            raise Diverged(f"the KL to {to} is {kl:.4g} nats a response, past `guards.max_kl` ({limit:.4g})")

    def warn_of_collapse(self, summary: Metrics, first: list[float] | None) -> list[float]:
        """Returns the first iteration's length and variety, which later calls take as `first`."""
        length, distinct = first or (summary["length"], summary["distinct"])
        self._warn(
            "constant",
            summary.get("std", 1) <= 1e-9 * max(1, abs(mean := summary.get("mean", 0))),
            f"Every rollout got the same reward ({mean:g}), so the policy has nothing to learn from.",
        )
        self._warn(
            "length",
            summary["length"] < _COLLAPSED * length,
            f"Responses have collapsed in length, from {length:.1f} tokens to {summary['length']:.1f}. "
            "Check that the reward does not favour short ones, or set `sampling.min_new_tokens`.",
        )
        self._warn(
            "variety",
            summary["distinct"] <= _COLLAPSED * distinct,
            f"Responses have collapsed in variety: {summary['distinct']:.0%} are distinct, against {distinct:.0%} at "
            "first. Raise `rl.kl_coef`.",
        )
        return [length, distinct]

    def warn_of_cuts(self, summary: Metrics, config: Config) -> None:
        limits = ["max_new_tokens", "max_episode_tokens", *["max_turns"] * (not config.environment)]
        key = max(limits, key=lambda key: summary.get(f"episodes/ended/{key}", 0))
        value = f" ({limit})" if (limit := getattr(config.sampling, key)) else ""
        self._warn(
            "cut",
            summary["finished"] < 0.5 and config.sampling.min_new_tokens < config.sampling.max_new_tokens,
            f"{1 - summary['finished']:.0%} of the responses were cut at `sampling.{key}`{value}"
            + ", and `rl.mask_truncated` keeps those from being trained on" * config.rl.mask_truncated
            + ". Raise it, unless they are meant to be unfinished.",
        )

    def warn_of_unscored(self, episodes: Sequence[Episode]) -> None:
        if unscored := [episode.sample for episode in episodes if not episode.score.scored]:
            self._warn(
                "unscored",
                True,
                f"{len(unscored)} of {len(episodes)} responses were not scored, so they are in no loss and no mean. "
                f"`rollout/unscored` has their share. The first: {unscored[0]}.",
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
