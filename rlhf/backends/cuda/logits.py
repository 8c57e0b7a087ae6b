"""Operations on rows of logits, written for `torch.compile`. Once compiled, they make no fp32 copy of the logits."""

import torch
from torch import Tensor

DIGIT_BITS = 4


def score_(logits: Tensor, targets: Tensor, scale: Tensor, leave_gradient: bool) -> Tensor:
    """See `Backend.score_`. `scale` is 1 / temperature."""
    logprobs = _logprobs(logits, scale)
    picked = logprobs.gather(1, targets)
    if leave_gradient:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        logits.copy_(torch.where(is_target, picked.expm1(), logprobs.exp()))
    return picked[:, 0]


def divergences(policy: Tensor, reference: Tensor, targets: Tensor, floors: Tensor, scale: Tensor) -> Tensor:
    """See `Backend.divergences_`. `targets` and `floors` are [n, 1]."""
    own, other = _logprobs(policy, scale), _logprobs(reference, scale)
    ratios, probabilities = (own - other).nan_to_num(0, 0, 0), own.exp()  # a banned token is -inf in both
    is_likeliest = policy == policy.amax(-1, keepdim=True)
    kept = probabilities.where((probabilities >= floors) | is_likeliest, 0)
    sums = [(probabilities * ratios).sum(-1), (kept * ratios).sum(-1) / kept.sum(-1)]
    return torch.stack([ratios.gather(1, targets)[:, 0], *sums], 1)


def next_digit(probabilities: Tensor, found: Tensor, needed: Tensor, unit: Tensor) -> Tensor:
    """Adds to `found` the most `unit`s that leave a mass of `needed` at or above it. `found` is a bit pattern."""
    bits = probabilities.view(torch.int32) - found
    masses = [probabilities.where(bits >= digit * unit, 0).sum(-1, keepdim=True) for digit in range(1, 1 << DIGIT_BITS)]
    return found + unit * sum((mass >= needed).int() for mass in masses)


def _logprobs(logits: Tensor, scale: Tensor) -> Tensor:
    shifted = (logits.float() - logits.amax(-1, keepdim=True)) * scale
    return shifted - shifted.exp().sum(-1, keepdim=True).log()
