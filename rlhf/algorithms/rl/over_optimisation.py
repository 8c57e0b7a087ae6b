"""Detects over-optimisation: the trained reward rises while an evaluation-only reward falls (Gao et al. 2022)."""

from typing import NamedTuple

import numpy as np

from rlhf.intervals import is_higher

# In standard errors. The fall is measured from the best of many evaluations, so it needs a stricter threshold.
_RISE, _FALL = 2.0, 3.0


class Reading(NamedTuple):
    """The per-prompt scores of one evaluation."""

    iteration: int
    trained: list[float | None]  # None where it is not scored
    watched: list[float | None]  # higher is better; None where it does not apply

    @property
    def means(self) -> tuple[float, float]:
        trained, watched = ([score for score in own if score is not None] for own in (self.trained, self.watched))
        return float(np.mean(trained or [-np.inf])), float(np.mean(watched or [-np.inf]))


def higher_of(peak: Reading, now: Reading) -> Reading:
    return peak if len(peak.trained) == len(now.trained) and peak.means[1] > now.means[1] else now


def is_over_optimised(peak: Reading, now: Reading) -> bool:
    """Evaluations share their prompts and their random draws, so they are compared prompt by prompt."""
    return is_higher(now.trained, peak.trained, _RISE, least=4) and is_higher(peak.watched, now.watched, _FALL, least=4)
