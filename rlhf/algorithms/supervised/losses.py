"""The ranking and distillation losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def ranking_loss(scores: Tensor, l2: float) -> Tensor:
    """Bradley-Terry, as the mean over all pairs of one ranked list: scores [replies], best first -> []."""
    return -F.logsigmoid(margins(scores)).mean() + l2 * scores.square().mean()


def margins(scores: Tensor) -> Tensor:
    """Better minus worse: scores [replies], best first -> [pairs]."""
    better, worse = torch.triu_indices(len(scores), len(scores), 1, device=scores.device)
    return scores[better] - scores[worse]


def pair_accuracy_sum(scores: Sequence[Tensor]) -> Tensor:
    """The fraction of each list's pairs that are ranked correctly, summed over the lists. A tie counts half."""
    return torch.stack([(margins(row).sign().mean() + 1) / 2 for row in scores]).sum()


def distillation_losses(student: Tensor, teacher: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """Logits [tokens, vocabulary] -> the sums of cross-entropy, KL(teacher || student) and the logits' squared error.

    The KL is taken at `temperature` and multiplied by its square (Hinton et al. 2015). Only differences between
    logits matter, so they are centred before the squared error is taken.
    """
    soft_student, soft_teacher = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    kl = F.kl_div(soft_student, soft_teacher, reduction="sum", log_target=True) * temperature**2
    return F.cross_entropy(student, targets, reduction="sum"), kl, (student - teacher).var(-1, correction=0).sum()
