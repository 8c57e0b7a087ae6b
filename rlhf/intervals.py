"""Confidence intervals and paired significance tests."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rlhf.types import Floats

_Z = 1.959964  # for 95%


def rate_with_interval(wins: Floats, groups: Sequence[str]) -> dict[str, float]:
    """The mean of `wins`, which lie between 0 and 1, and a 95% Wilson interval.

    Samples from one conversation tree are not independent, so the interval uses the effective sample size.
    """
    rate = float(wins.mean())
    excess: dict[str, float] = defaultdict(float)
    for group, win in zip(groups, wins, strict=True):
        excess[group] += win - rate
    trees = len(excess)
    variance = sum(value**2 for value in excess.values()) / len(wins) ** 2 * trees / max(trees - 1, 1)
    size = min(len(wins), rate * (1 - rate) / variance) if variance > 1e-15 else trees
    centre = (rate + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    margin = _Z * math.sqrt(rate * (1 - rate) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return {"rate": rate, "low": max(0.0, centre - margin), "high": min(1.0, centre + margin)}


def beats_clearly(scores: Sequence[float | None], than: Sequence[float | None], errors: float = 2.0) -> bool:
    """Like `is_higher`, but with Student's t correction for small samples."""
    count = sum(first is not None and second is not None for first, second in zip(scores, than, strict=False))
    return is_higher(scores, than, errors + (errors**3 + errors) / (4 * max(1, count - 1)))


def is_higher(
    scores: Sequence[float | None], than: Sequence[float | None], errors: float = 2.0, least: int = 2
) -> bool:
    """Whether the paired mean difference exceeds `errors` standard errors. Under `least` scored pairs, it is False."""
    if len(scores) != len(than):
        return False
    gaps = np.array(scores, float) - np.array(than, float)
    if len(gaps := gaps[~np.isnan(gaps)]) < least:
        return False
    return bool(gaps.mean() > errors * gaps.std(ddof=1) / np.sqrt(len(gaps)) + 1e-9)
