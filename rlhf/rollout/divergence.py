"""How far sampled responses are from the reference, token by token."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from rlhf.models.buffers import to_device
from rlhf.models.head import chunks
from rlhf.models.prediction import Distribution, Prediction, probabilities_
from rlhf.models.products import cache_blocks
from rlhf.rollout.draws import at_least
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
    for rows, probabilities, ratios in _probabilities_and_log_ratios(policy, reference, distribution):
        sampled = policy.pick(ratios, rows)
        terms = ratios.mul_(probabilities)
        exact.append(terms.sum(-1).clamp_(min=0))
        kept = at_least(probabilities, torch.minimum(floors[rows], probabilities.amax(-1, keepdim=True)))
        drawn_mean = terms.mul_(kept).sum(-1) / probabilities.mul_(kept).sum(-1)
        penalties.append(sampled - drawn_mean + exact[-1])
    return torch.cat(penalties), torch.cat(exact)


def exact_kl(policy: Prediction, reference: Prediction, distribution: Distribution) -> Tensor:
    """Over the whole vocabulary, at each token."""
    blocks = _probabilities_and_log_ratios(policy, reference, distribution)
    return torch.cat([ratios.mul_(probabilities).sum(-1).clamp_(min=0) for _, probabilities, ratios in blocks])


def _probabilities_and_log_ratios(
    policy: Prediction, reference: Prediction, distribution: Distribution
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    # Both sides' logits exist at once, so each gets half the usual room.
    for chunk in chunks(len(policy.targets), 2 * policy.head.width):
        logits = [side.head(side.features[chunk]) for side in (policy, reference)]
        for block in cache_blocks(logits[0]):
            rows = slice(chunk.start + block.start, chunk.start + block.stop)
            own, other = (
                distribution.logprobs_(side[block].float(), policy.steps[rows])[:, : distribution.vocabulary]
                for side in logits
            )
            ratios = torch.sub(own, other, out=other).nan_to_num_(0, 0, 0)  # a banned token is -inf in both
            yield rows, probabilities_(own), ratios
        del logits
