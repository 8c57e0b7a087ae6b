"""Losses per token or per pair. The caller sums them, and the engine divides by the global count."""

import torch
from torch import Tensor
from torch.nn import functional as F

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


def ranking_loss(scores: Tensor, l2: float) -> Tensor:
    """Bradley-Terry, as the mean over all pairs of one ranked list: scores [replies], best first -> []."""
    return -F.logsigmoid(margins(scores)).mean() + l2 * scores.square().mean()


def margins(scores: Tensor) -> Tensor:
    """Better minus worse: scores [replies], best first -> [pairs]."""
    better, worse = torch.triu_indices(len(scores), len(scores), 1, device=scores.device)
    return scores[better] - scores[worse]


def distillation_losses(student: Tensor, teacher: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """Logits [tokens, vocabulary] -> the sums of cross-entropy, KL(teacher || student) and the logits' squared error.

    The KL is taken at `temperature` and multiplied by its square (Hinton et al. 2015). Logits mean nothing but their
    differences, so the squared error is of centred ones.
    """
    soft_student, soft_teacher = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    kl = F.kl_div(soft_student, soft_teacher, reduction="sum", log_target=True) * temperature**2
    return F.cross_entropy(student, targets, reduction="sum"), kl, (student - teacher).var(-1, correction=0).sum()
