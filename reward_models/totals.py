"""Sums a sample's weighted rewards, some of which may not apply to it, and averages scores over samples."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from reward_models.contract import Outcome, Reward, Sample, Score
from rlhf.types import Metrics


def summed(rewards: Sequence[Reward], outcomes: Sequence[Outcome], sample: Sample) -> Score:
    if sample.failure:
        return Score(np.zeros(len(sample.output_ids)), {}, {"agent/error": sample.failure}, False, {"agent"})
    pairs = list(zip(rewards, outcomes, strict=True))
    trained = [(reward, outcome) for reward, outcome in pairs if not reward.watched]
    # Summing without a failed reward would treat it as a grade of 0.
    any_failed = any(outcome.failed and outcome.per_token is None for _, outcome in trained)
    terms = [reward.weight * outcome.per_token for reward, outcome in trained if outcome.per_token is not None]
    scored = bool(terms) and not any_failed
    total = Score(sum(terms if scored else [], np.zeros(len(sample.output_ids))), {}, scored=scored)
    for reward, outcome in pairs:
        if outcome.per_token is not None and (scored or reward.watched):
            total.parts[reward.name] = float(outcome.per_token.sum())
        if scored or reward.watched or outcome.per_token is None:
            total.parts |= {f"{reward.name}/{key}": value for key, value in outcome.parts.items()}
        total.notes |= {f"{reward.name}/{key}": text for key, text in outcome.notes.items()}
        if outcome.failed:
            total.failed.add(reward.name)
    return total


def score_means(scores: Sequence[Score]) -> Metrics:
    """Returns `mean` and `std` over the scored samples, if any, and each part's mean over the samples that have it."""
    totals, parts = [score.total for score in scores if score.scored], defaultdict(list)
    for name, value in (part for score in scores for part in score.parts.items()):
        parts[f"parts/{name}"].append(value)
    means = {"mean": np.mean(totals), "std": np.std(totals)} if totals else {}
    return {name: float(value) for name, value in (means | {name: np.mean(v) for name, v in parts.items()}).items()}
