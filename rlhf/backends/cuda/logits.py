"""Operations on rows of logits, written for `torch.compile`. Once compiled, they make no fp32 copy of the logits."""

import torch
from torch import Tensor
from torch.nn import functional as F

DIGIT_BITS = 4


def score(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the targets' log-probs, and each row's largest logit and log-partition. `scale` is 1 / temperature."""
    peak = logits.amax(-1, keepdim=True).float()
    shifted = (logits - peak) * scale
    partition = shifted.exp().sum(-1, keepdim=True).log()
    return shifted.gather(1, targets) - partition, peak, partition


def probabilities_(logits: Tensor, peak: Tensor, partition: Tensor, scale: Tensor) -> None:
    """It is apart from `score`, since the compiler may overwrite the logits before it gathers from them."""
    logits.copy_(((logits - peak) * scale - partition).exp())


def draw(logits: Tensor, noise: Tensor, temperature: float, block: int) -> tuple[Tensor, Tensor]:
    """See `Backend.draw`. It reads the logits once, for the log of each block's mass."""
    padded = F.pad(logits, (0, -logits.shape[1] % block), value=-torch.inf)
    masses = (padded.float() / temperature).unflatten(1, (-1, block)).logsumexp(-1)
    gumbel = -noise.clamp(min=1e-30).log()
    first = (masses + gumbel[:, block:]).argmax(-1, keepdim=True) * block
    within = padded.gather(1, first + torch.arange(block, device=logits.device)).float() / temperature
    offset = (within + gumbel[:, :block]).argmax(-1, keepdim=True)
    return (first + offset)[:, 0], within.gather(1, offset)[:, 0] - masses.logsumexp(-1)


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
