"""Samples tokens using each rollout's own random numbers, several times faster than `torch.multinomial`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends import backend_for
from rlhf.models.prediction import Distribution

_BLOCK = 128


@dataclass(frozen=True)
class Choice:
    """Maps logits to tokens, their log-probs and the cutoffs, with static shapes and no device sync."""

    distribution: Distribution
    truncation: tuple[int, float] | None  # top-k and top-p

    def __call__(self, logits: Tensor, steps: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        distribution, backend = self.distribution, backend_for(logits.device)
        if backend.is_launch_bound and not self.truncation:
            banned = distribution.ban_(logits, steps)
            if drawn := backend.draw(banned, noise, distribution.temperature, _BLOCK):
                return drawn[0].clamp_(max=distribution.vocabulary - 1), drawn[1], noise.new_zeros(len(noise))
        probabilities = distribution.probabilities_(logits.float(), steps)
        cutoffs = truncate_(probabilities, *self.truncation) if self.truncation else noise.new_zeros(len(noise))
        tokens = draw(probabilities, noise).clamp_(max=distribution.vocabulary - 1)
        return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log(), cutoffs


def noise_size(vocabulary: int) -> int:
    return _BLOCK + -(-vocabulary // _BLOCK)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Samples one index per row of `probabilities` [n, vocabulary], given exponential `noise` [n, noise_size].

    This is the Gumbel-max trick: argmax(probability / noise) is an exact sample. One argmax picks a block of tokens and
    another a token in it, so little noise is needed. Rounding almost never changes an argmax, whereas it moves the
    edges of a cumulative sum by more than a rare token's width. So a rollout is the same in any batch and on any rank.
    """
    padding = -probabilities.shape[1] % _BLOCK
    blocks = (F.pad(probabilities, (0, padding)) if padding else probabilities).unflatten(1, (-1, _BLOCK))
    noise = noise.clamp(min=1e-30)
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * _BLOCK + (within / noise[:, :_BLOCK]).argmax(-1)


def truncate_(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes tokens outside top-k, then top-p. Returns the lowest kept probability [n]. Ties are kept if k > 1."""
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
