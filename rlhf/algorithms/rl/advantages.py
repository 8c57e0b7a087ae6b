"""From rewards to advantages. Responses are never padded, so nothing here needs a mask."""

from collections.abc import Sequence

import numpy as np

from rlhf.types import Floats


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """GAE (Schulman et al. 2016) for one response: [tokens], [tokens] -> [tokens]. Its last token is terminal."""
    errors = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages = np.empty_like(errors)
    later = 0.0
    for position in reversed(range(len(errors))):
        advantages[position] = later = errors[position] + gamma * lam * later
    return advantages


def whiten(responses: Sequence[Floats]) -> list[Floats]:
    """Mean 0 and variance 1 over all tokens of all responses. Values that are all the same become 0."""
    everything = np.concatenate(responses)
    mean, deviation = everything.mean(), np.sqrt(everything.var() + 1e-8)
    return [(values - mean) / deviation for values in responses]


def group_normalized(totals: Floats) -> Floats:
    """GRPO (Shao et al. 2024): each total in standard deviations from its group's mean, [groups, size]."""
    return (totals - totals.mean(1, keepdims=True)) / (totals.std(1, ddof=1, keepdims=True) + 1e-4)


def leave_one_out(totals: Floats) -> Floats:
    """RLOO (Ahmadian et al. 2024): each total less the mean of the others in its group, [groups, size]."""
    return totals - (totals.sum(1, keepdims=True) - totals) / (totals.shape[1] - 1)
