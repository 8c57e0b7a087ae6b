"""Whether some episodes have anything to teach."""

from collections.abc import Sequence

import numpy as np

from rlhf.algorithms.rl.controls import Moments
from rlhf.config.schema import RL
from rlhf.models.weights.precision import TOLERANCE
from rlhf.rollout.episode import Episode, by_group


def uniform_groups(episodes: Sequence[Episode]) -> list[int]:
    """The groups whose scored episodes all have the same score."""
    groups = by_group(episodes).items()
    return [number for number, group in groups if _are_equal([e.score.total for e in group if e.score.scored])]


def has_signal(episodes: Sequence[Episode], settings: RL, moments: Sequence[Moments]) -> bool:
    """Whether any rewards differ. Until they do, the KL penalty is only rounding noise, which Adam would scale up."""
    if settings.advantage or settings.loss or settings.entropy_coef or settings.ptx.datasets:
        return True
    if to_teacher := [episode.teacher_kl for episode in episodes if episode.teacher_kl is not None]:
        differs = np.abs(np.concatenate(to_teacher)).max() > 1e-3
        if differs or settings.algorithm == "distill":
            return bool(differs)
    scored = [episode for episode in episodes if episode.score.scored]
    if any(episode.rewards[:-1].any() or (settings.gamma < 1 and episode.rewards.any()) for episode in scored):
        return True
    if np.abs(np.concatenate([episode.penalty for episode in episodes])).mean() > 2 * TOLERANCE:
        return True  # a served reference may be another model
    if not settings.objective.uses_groups and any(each.std > 1e-9 * max(1, abs(each.mean)) for each in moments):
        return True
    compared = list(by_group(scored).values()) if settings.objective.uses_groups else [scored]
    return not all(_are_equal([episode.rewards.sum() for episode in group]) for group in compared)


def _are_equal(values: Sequence[float]) -> bool:
    return not values or max(values) - min(values) < 1e-9
