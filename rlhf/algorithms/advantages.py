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
