"""Plain arithmetic on rows as wide as the vocabulary, for every backend."""

import math

import torch
from torch import Tensor

_NEGLIGIBLE = -50.0  # smaller log-probs would make denormal numbers, which slow a CPU's matmul a hundredfold
_DIGIT_BITS = 10


def logprobs_(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return torch.log_softmax(logits if temperature == 1 else logits.div_(temperature), -1, out=logits)


def probabilities_(logprobs: Tensor) -> Tensor:
    """For gradients and expectations, where 1e-22 is as good as 0."""
    return logprobs.clamp_(min=_NEGLIGIBLE).mul_(1 / math.log(2)).exp2_()  # MKL's `exp` is three times slower on AMD


def at_least(probabilities: Tensor, cutoffs: Tensor) -> Tensor:
    """Ones and zeros, as floats: a CPU makes and applies a mask of booleans several times more slowly."""
    return torch.ge(probabilities, cutoffs, out=torch.empty_like(probabilities))


def nucleus_by_histograms(probabilities: Tensor, top_p: float) -> Tensor:
    """For each row, the largest value whose tokens, with all likelier ones, hold `top_p` of the mass.

    The shapes are fixed, for a GPU. Positive floats order as their bits do, so three histograms are exact.
    """
    bits = probabilities.view(torch.int32)
    base = 1 << _DIGIT_BITS
    found = bits.new_zeros(len(bits), 1)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        found *= base
        # Bin 0 takes what lies above the digits found so far, and the last bin what lies below.
        bins = (bits >> shift).neg_().add_(found + base).clamp_(0, base + 1)
        mass = probabilities.new_zeros(len(bits), base + 2).scatter_add_(1, bins.long(), probabilities).cumsum_(-1)
        found += base - (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp_(1, base).int()
    return torch.minimum(found.view(torch.float32), probabilities.amax(-1, keepdim=True))
