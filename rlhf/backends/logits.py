"""Plain PyTorch operations on rows of logits, shared by all backends."""

import math

import torch
from torch import Tensor

_NEGLIGIBLE = -50.0  # smaller log-probs would make denormal numbers, which slow a CPU's matmul a hundredfold
_DIGIT_BITS = 10


def logprobs_(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return torch.log_softmax(logits if temperature == 1 else logits.div_(temperature), -1, out=logits)


def probabilities_(logprobs: Tensor) -> Tensor:
    """Exponentiates in place, with a floor of about 1e-22, which is as good as 0 for gradients and expectations."""
    return logprobs.clamp_(min=_NEGLIGIBLE).mul_(1 / math.log(2)).exp2_()  # MKL's `exp` is three times slower on AMD


def at_least(probabilities: Tensor, cutoffs: Tensor) -> Tensor:
    """Returns a mask of float ones and zeros, since a CPU is several times slower with a boolean mask."""
    return torch.ge(probabilities, cutoffs, out=torch.empty_like(probabilities))


def nucleus_by_histograms(probabilities: Tensor, top_p: float) -> Tensor:
    """Returns each row's top-p cutoff: the largest probability such that tokens at or above it hold `top_p` of it.

    Shapes are static, which suits a GPU. Positive floats sort like their bit patterns, so three histograms are exact.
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
