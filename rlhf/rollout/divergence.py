"""The per-token KL divergence of sampled responses from the reference model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.backends import backend_for, to_device
from rlhf.models.layers.head import chunks
from rlhf.models.prediction import Distribution, Prediction

_CUTOFF_SLACK = 0.999  # the head is run again here, and rounding must not push the last kept token out


def truncated_kl(
    policy: Prediction, reference: Prediction, distribution: Distribution, cutoffs: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The penalty and the exact KL at each token, for tokens drawn under top-k or top-p.

    The log-ratio of such a token can have a negative mean, which a policy learns to exploit. So it is shifted, at each
    position, by the amount that makes its mean over the tokens that could be drawn equal the exact KL.
    """
    floors = to_device(cutoffs, policy.targets.device, torch.float32) * _CUTOFF_SLACK
    sampled, exact, drawn_mean = _divergences(policy, reference, distribution, floors)
    return sampled - drawn_mean + exact, exact


def exact_kl(policy: Prediction, reference: Prediction, distribution: Distribution) -> Tensor:
    """Returns the KL over the full vocabulary at each token."""
    return _divergences(policy, reference, distribution, torch.zeros_like(policy.targets, dtype=torch.float32))[1]


def _divergences(
    policy: Prediction, reference: Prediction, distribution: Distribution, floors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """At each position: the target's log-ratio, the KL, and the mean log-ratio of the tokens that reach the floor."""
    found, backend = floors.new_empty(len(floors), 3), backend_for(floors.device)
    # Both models' logits exist at once, so chunks are half the usual size.
    for chunk in chunks(len(floors), 2 * policy.head.width):
        logits = [
            distribution.ban_(side.head(side.features[chunk]), policy.steps[chunk]) for side in (policy, reference)
        ]
        for block in backend.cache_blocks(logits[0]):
            targets, least = policy.targets[chunk][block], floors[chunk][block]
            found[chunk][block] = backend.divergences_(
                [side[block] for side in logits], distribution.vocabulary, targets, least, distribution.temperature
            )
        del logits
    return found[:, 0], found[:, 1].clamp(min=0), found[:, 2]
