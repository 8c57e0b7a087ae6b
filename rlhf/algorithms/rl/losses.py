"""Losses for each token. The caller sums them, and the engine divides by the global count."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from rlhf.config.schema import RL

if TYPE_CHECKING:  # a user's loss is checked before PyTorch is imported
    from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp finite


class LossInputs(NamedTuple):
    """The chosen tokens of a micro-batch, episode after episode. Each tensor is [tokens]."""

    logprobs: Tensor  # under the weights that are being trained
    old_logprobs: Tensor  # when they were sampled
    advantages: Tensor
    episode: Tensor  # which episode each belongs to, counted from 0


def clipped_surrogate(inputs: LossInputs, settings: RL) -> tuple[Tensor, dict[str, Tensor]]:
    losses, clipped = clipped_policy_loss(inputs.logprobs, inputs.old_logprobs, inputs.advantages, settings.clip_range)
    return losses, {"clipfrac": clipped}


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate (Schulman et al. 2017), all [tokens]. Also returns which tokens the clip silenced."""
    ratios = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    free, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + clip)
    return free.maximum(clipped), clipped > free


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Half the squared error, all [tokens], with no credit for moving further than `clip` from the old value."""
    errors = (values - returns).square()
    if clip is not None:
        errors = errors.maximum((values.clamp(old_values - clip, old_values + clip) - returns).square())
    return errors / 2


def approximate_kl(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """An estimate of KL(old || new) that is never negative, all [tokens]."""
    log_ratios = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios
