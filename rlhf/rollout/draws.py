"""Draws tokens by inverting the cumulative distribution, which is far faster than `torch.multinomial` and lets each
rollout bring its own random numbers."""

import torch
from torch import Tensor

_DIGIT_BITS = 10


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """One index for each row of `probabilities` [n, vocabulary], which need not sum to 1, and is overwritten."""
    # A GPU's parallel sum is not monotonic in fp32, and could land on a token of probability 0.
    totals = probabilities.cumsum(-1, dtype=torch.float64) if probabilities.is_cuda else probabilities.cumsum_(-1)
    whole = totals[:, -1:]
    points = torch.minimum(uniforms[:, None] * whole, whole.nextafter(torch.zeros_like(whole)))
    return torch.searchsorted(totals, points, right=True)[:, 0].clamp_(max=totals.shape[1] - 1)


def truncate_(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes the tokens outside top-k, then top-p. Returns the least probability [n] that stays; ties stay too."""
    if top_k:
        best = probabilities.topk(min(top_k, probabilities.shape[1])).values
        needed = (best.cumsum(-1) - best < top_p * best.sum(-1, keepdim=True)) | (top_p == 1)
        cutoffs = best.where(needed, torch.inf).amin(-1, keepdim=True)
    else:
        cutoffs = _nucleus_cutoffs(probabilities, top_p)
    probabilities.mul_(probabilities >= cutoffs)
    return cutoffs[:, 0]


def _nucleus_cutoffs(probabilities: Tensor, top_p: float) -> Tensor:
    """The largest value whose tokens, with all likelier ones, hold `top_p` of the mass.

    Positive floats order as their bits do, so three histograms of ten bits each find it exactly, with no sort.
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
