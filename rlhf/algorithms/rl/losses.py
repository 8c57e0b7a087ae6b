"""Per-token losses. The caller sums them, and the engine divides by the global count."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlhf.config.schema import RL
from rlhf.types import Floats, Ints

if TYPE_CHECKING:  # a user's loss is checked before PyTorch is imported
    from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp finite


class LossInputs(NamedTuple):
    """The sampled tokens of a micro-batch, one episode after another. Each tensor is [tokens]."""

    logprobs: Tensor  # under the weights that are being trained
    old_logprobs: Tensor  # before this iteration's updates
    advantages: Tensor
    episode: Tensor  # the index of each token's episode, from 0


def policy_loss(inputs: LossInputs, settings: RL) -> tuple[Tensor, dict[str, Tensor]]:
    log_ratios = inputs.logprobs - inputs.old_logprobs
    if settings.ratio == "sequence":
        log_ratios = episode_means(log_ratios, inputs.episode)
    high = settings.clip_range_high or settings.clip_range
    if settings.surrogate == "cispo":
        losses, clipped = cispo_loss(inputs.logprobs, log_ratios, inputs.advantages, high)
    else:
        losses, clipped = clipped_policy_loss(log_ratios, inputs.advantages, settings.clip_range, high)
    return losses, {"clipfrac": clipped}


def clipped_policy_loss(
    log_ratios: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's surrogate (Schulman et al. 2017), all [tokens]. Also returns which tokens were clipped."""
    ratios = log_ratios.clamp(max=_MAX_LOG_RATIO).exp()
    unclipped, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + (clip_high or clip))
    return unclipped.maximum(clipped), clipped > unclipped


def cispo_loss(logprobs: Tensor, log_ratios: Tensor, advantages: Tensor, clip_high: float) -> tuple[Tensor, Tensor]:
    """CISPO (MiniMax 2025), all [tokens]. The ratio is a capped weight, so no token loses its gradient."""
    ratios = log_ratios.detach().clamp(max=_MAX_LOG_RATIO).exp()
    return -ratios.clamp(max=1 + clip_high) * advantages * logprobs, ratios > 1 + clip_high


def episode_means(values: Tensor, episode: Tensor) -> Tensor:
    """Each token gets its episode's mean, as in GSPO's ratio (Zheng et al. 2025). All [tokens]."""
    sums, counts = (
        values.new_zeros(len(values)).index_add(0, episode, v) for v in (values, values.new_ones(len(values)))
    )
    return sums[episode] / counts[episode]


def kl_loss(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference), all [tokens]. The ratio makes its gradient that of this KL."""
    return approximate_kl(reference_logprobs, logprobs) * (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()


def entropies(logits: Tensor) -> Tensor:
    """[tokens, vocabulary] -> [tokens]. A banned token's logit is minus infinity."""
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs.nan_to_num(neginf=0.0)).sum(-1)


def token_weights(lengths: Ints, trained: Ints, average: str, longest: int) -> Floats:
    """Returns each episode's per-token weight in the batch's loss, [episodes]. `trained` is 0 for a masked episode."""
    divisors = {
        "token": np.maximum(lengths @ trained, 1),
        "sequence": len(lengths) * lengths,
        "constant": len(lengths) * longest,
    }
    return trained / divisors[average]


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
