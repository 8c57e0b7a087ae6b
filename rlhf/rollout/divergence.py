"""How far sampled responses are from the reference, token by token."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from rlhf.models.packing import to_device
from rlhf.models.prediction import Distribution, Prediction, probabilities_
from rlhf.types import Tokens

_CUTOFF_SLACK = 0.999  # the head is run again here, and rounding must not push the last kept token out


class Reference(Protocol):
    """The starting policy, here or on a server."""

    def in_use(self) -> AbstractContextManager[None]: ...

    def predict(self, batch: Sequence[Tokens]) -> Prediction: ...


def sampled_kl(reference: Prediction, distribution: Distribution, logprobs: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The log-ratio of each sampled token: as the penalty, and as the estimate of the KL."""
    ratios = to_device(logprobs, reference.targets.device, torch.float32) - reference.logprobs(distribution)
    return ratios, ratios


def truncated_kl(
    policy: Prediction, reference: Prediction, distribution: Distribution, cutoffs: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The penalty and the exact KL at each token, for tokens drawn under top-k or top-p.

    The log-ratio of such a token can have a negative mean, which a policy learns to exploit. So it is shifted, at each
    position, by the amount that makes its mean over the tokens that could be drawn equal the exact KL.
    """
    floors = to_device(cutoffs, policy.targets.device, torch.float32)[:, None] * _CUTOFF_SLACK
    penalties, exact = [], []
    for rows in policy.chunks():
        probabilities, ratios = _probabilities_and_log_ratios(policy, reference, distribution, rows)
        sampled = policy.pick(ratios, rows)
        terms = ratios.mul_(probabilities)
        exact.append(terms.sum(-1).clamp_(min=0))
        cut = probabilities < torch.minimum(floors[rows], probabilities.amax(-1, keepdim=True))
        drawn_mean = terms.masked_fill_(cut, 0).sum(-1) / probabilities.masked_fill_(cut, 0).sum(-1)
        penalties.append(sampled - drawn_mean + exact[-1])
    return torch.cat(penalties), torch.cat(exact)


def exact_kl(policy: Prediction, reference: Prediction, distribution: Distribution) -> Tensor:
    """Over the whole vocabulary, at each token."""
    pairs = (_probabilities_and_log_ratios(policy, reference, distribution, rows) for rows in policy.chunks())
    return torch.cat([ratios.mul_(probabilities).sum(-1).clamp_(min=0) for probabilities, ratios in pairs])


def _probabilities_and_log_ratios(
    policy: Prediction, reference: Prediction, distribution: Distribution, rows: slice
) -> tuple[Tensor, Tensor]:
    own, other = (side.all_logprobs(distribution, rows)[:, : distribution.vocabulary] for side in (policy, reference))
    ratios = other.neg_().add_(own).nan_to_num_(0, 0, 0)  # a banned token is -inf in both
    return probabilities_(own), ratios
