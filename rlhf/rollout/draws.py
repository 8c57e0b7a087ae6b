"""Draws tokens from random numbers that each rollout brings, several times faster than `torch.multinomial`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends import backend_for
from rlhf.models.prediction import Distribution

_BLOCK = 128


@dataclass(frozen=True)
class Choice:
    """From logits to tokens, their log-probs and the cutoffs, in fixed shapes and with no wait for the device."""

    distribution: Distribution
    truncation: tuple[int, float] | None  # top-k and top-p

    def __call__(self, logits: Tensor, steps: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probabilities = self.distribution.probabilities_(logits, steps)
        cutoffs = truncate_(probabilities, *self.truncation) if self.truncation else logits.new_zeros(len(logits))
        tokens = draw(probabilities, noise).clamp_(max=self.distribution.vocabulary - 1)
        return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log(), cutoffs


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
    """Zeroes the tokens outside top-k, then top-p. Returns the least probability [n] that stays; ties stay if k > 1."""
    backend = backend_for(probabilities.device)
    if not top_k:
        return backend.keep_nucleus_(probabilities, top_p)
    if top_k == 1:  # greedy, which must not leave a tie to chance
        highest, first = probabilities.max(-1, keepdim=True)
        probabilities.zero_().scatter_(1, first, highest)
        return highest[:, 0]
    best = probabilities.topk(min(top_k, probabilities.shape[1])).values
    needed = (best.cumsum(-1) - best < top_p * best.sum(-1, keepdim=True)) | (top_p == 1)
    return backend.keep_from_(probabilities, best.where(needed, torch.inf).amin(-1, keepdim=True))
