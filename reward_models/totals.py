"""The weighted sum of a batch's rewards, some of which may not apply to some samples."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np

from reward_models.contract import Outcome, Reward, Sample, Score
from rlhf.world import World

log = logging.getLogger("rlhf.rewards")


def summed(rewards: Sequence[Reward], outcomes: Sequence[Outcome], sample: Sample) -> Score:
    total = Score(np.zeros(len(sample.output_ids)), {}, scored=False)
    for reward, outcome in zip(rewards, outcomes, strict=True):
        if outcome.per_token is not None:
            total.parts[reward.name] = float(outcome.per_token.sum())
        if outcome.per_token is not None and not reward.watched:
            total.per_token += reward.weight * outcome.per_token
            total.scored = True
        total.parts |= {f"{reward.name}/{key}": value for key, value in outcome.parts.items()}
        total.notes |= {f"{reward.name}/{key}": text for key, text in outcome.notes.items()}
    return total


def settle_unscored(
    rewards: Sequence[Reward], scores: Sequence[Score], samples: Sequence[Sample], world: World
) -> None:
    """A 0 among scored responses to the same prompt would be a verdict, so an unscored one gets their mean."""
    keys = [hash(tuple(sample.prompt.ids)) for sample in samples]
    rows = [
        (k, s.total, None) if s.scored else (k, None, str(x)) for k, s, x in zip(keys, scores, samples, strict=True)
    ]
    rows = world.collect(rows)
    means, unscored = group_means([row[:2] for row in rows]), [shown for _, _, shown in rows if shown]
    for key, score in zip(keys, scores, strict=True):
        if not score.scored:
            score.per_token[-1] = means.get(key, 0.0)
    if unscored and not all(reward.warned for reward in rewards):
        log.warning(
            "No reward applies to %d of %d samples, since each returned None; `rollout/unscored` has their share. "
            "The first: %s.",
            *(len(unscored), len(rows), unscored[0]),
        )
        for reward in rewards:
            reward.warned = True


def group_means(pairs: Sequence[tuple[Hashable, float | None]]) -> dict[Hashable, float]:
    groups: dict[Hashable, list[float]] = {}
    for key, value in pairs:
        if value is not None:
            groups.setdefault(key, []).append(value)
    return {key: float(np.mean(values)) for key, values in groups.items()}
