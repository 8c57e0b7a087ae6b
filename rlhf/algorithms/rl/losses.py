"""Losses per token or per pair. The caller sums them, and the engine divides by the global count."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp finite


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate (Schulman et al. 2017), all [tokens]. Also returns which tokens the clip silenced."""
    ratios = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    free, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip)
    return torch.maximum(free, clipped), clipped > free


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Half the squared error, all [tokens], with no credit for moving further than `clip` from the old value."""
    errors = (values - returns).square()
    if clip is not None:
        errors = torch.maximum(errors, (values.clamp(old_values - clip, old_values + clip) - returns).square())
    return errors / 2


def approximate_kl(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """An estimate of KL(old || new) that is never negative, all [tokens]."""
    log_ratios = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios
