"""Tells when the trained reward rises while one that is only watched falls (Gao et al. 2022)."""

from typing import NamedTuple

import numpy as np

from rlhf.types import Floats

# In standard errors. The fall is measured from the highest of many readings, so it must be clearer than the rise.
_RISE, _FALL = 2.0, 3.0


class Reading(NamedTuple):
    """An evaluation, prompt by prompt."""

    iteration: int
    trained: list[float]
    watched: list[float | None]  # higher is better; None where it does not apply

    @property
    def means(self) -> tuple[float, float]:
        scores = [score for score in self.watched if score is not None]
        return float(np.mean(self.trained)), float(np.mean(scores)) if scores else -np.inf


def higher_of(peak: Reading, now: Reading) -> Reading:
    return peak if len(peak.trained) == len(now.trained) and peak.means[1] > now.means[1] else now


def is_over_optimised(peak: Reading, now: Reading) -> bool:
    """Evaluations share their prompts and their random draws, so they are compared prompt by prompt."""
    if len(peak.trained) != len(now.trained):
        return False
    rise, fall = np.subtract(now.trained, peak.trained), np.array(peak.watched, float) - np.array(now.watched, float)
    return _is_above_noise(rise, _RISE) and _is_above_noise(fall[~np.isnan(fall)], _FALL)


def _is_above_noise(changes: Floats, errors: float) -> bool:
    return len(changes) > 3 and bool(changes.mean() > errors * changes.std(ddof=1) / np.sqrt(len(changes)) + 1e-9)
