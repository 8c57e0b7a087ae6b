"""Draws tokens from random numbers that each rollout brings, several times faster than `torch.multinomial`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.models.native import library
from rlhf.models.products import cache_blocks

_BLOCK = 128
_DIGIT_BITS = 10


def noise_size(vocabulary: int) -> int:
    return _BLOCK + -(-vocabulary // _BLOCK)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """One index for each row of `probabilities` [n, vocabulary], given exponential `noise` [n, noise_size].

    The largest probability / noise wins with just that probability. One such race picks a block of tokens, and
    another a token in it, so little noise is needed. Rounding almost never changes a winner, whereas it moves the
    edges of a cumulative sum by more than a rare token's width: a rollout is the same in any batch and on any rank.
    """
    spare = -probabilities.shape[1] % _BLOCK
    blocks = (F.pad(probabilities, (0, spare)) if spare else probabilities).unflatten(1, (-1, _BLOCK))
    noise = noise.clamp(min=1e-30)
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * _BLOCK + (within / noise[:, :_BLOCK]).argmax(-1)


def truncate_(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes the tokens outside top-k, then top-p. Returns the least probability [n] that stays; ties stay too."""
    if top_k:
        best = probabilities.topk(min(top_k, probabilities.shape[1])).values
        needed = (best.cumsum(-1) - best < top_p * best.sum(-1, keepdim=True)) | (top_p == 1)
        cutoffs = best.where(needed, torch.inf).amin(-1, keepdim=True)
    elif library.takes(probabilities) and probabilities.stride(1) == 1:
        cutoffs = probabilities.new_empty(len(probabilities))
        library.call("keep_nucleus", probabilities, cutoffs, float(top_p))
        return cutoffs
    else:
        cutoffs = (_nucleus_by_shortlist if probabilities.is_cpu else _nucleus_by_histograms)(probabilities, top_p)
    for rows in cache_blocks(probabilities):
        probabilities[rows].mul_(at_least(probabilities[rows], cutoffs[rows]))
    return cutoffs[:, 0]


def at_least(probabilities: Tensor, cutoffs: Tensor) -> Tensor:
    """Ones and zeros, as floats: a CPU makes and applies a mask of booleans several times more slowly."""
    return torch.ge(probabilities, cutoffs, out=torch.empty_like(probabilities))


def _nucleus_by_shortlist(probabilities: Tensor, top_p: float) -> Tensor:
    """For each row, the largest value whose tokens, with all likelier ones, hold `top_p` of the mass.

    The tokens under (1 - top_p) / vocabulary hold less than the rest of the mass, so only those above it are sorted.
    """
    cutoffs = []
    for row, mass in zip(probabilities.numpy(), probabilities.sum(-1).tolist(), strict=True):
        likely = np.sort(row.compress(row > (1 - top_p) * mass / len(row)))[::-1]
        last = likely[:-1].cumsum(dtype=np.float64).searchsorted(top_p * mass)
        cutoffs.append(float(likely[last]) if len(likely) else 0.0)
    return probabilities.new_tensor(cutoffs)[:, None]


def _nucleus_by_histograms(probabilities: Tensor, top_p: float) -> Tensor:
    """The same in fixed shapes, for a GPU. Positive floats order as their bits do, so three histograms are exact."""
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
