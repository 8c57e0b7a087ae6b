"""The values of `dpo.loss`. A ranked loss takes one list of replies, and averages over all of its pairs."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from rlhf.algorithms.supervised.losses import margins
from rlhf.config.schema import Dpo


class Replies(NamedTuple):
    """One prompt's replies, best first. Each tensor is [replies]."""

    logprobs: Tensor  # summed over the reply's tokens
    reference: Tensor  # the same under the starting model, or zeros if the loss needs no reference
    lengths: Tensor

    @property
    def log_ratios(self) -> Tensor:
        return self.logprobs - self.reference


class RankedLoss(NamedTuple):
    rewards: Callable[[Replies], Tensor]  # the implicit reward of each reply, before beta
    loss: Callable[[Tensor, Dpo], Tensor]  # of each pair, from the margins of those rewards


def per_token(replies: Replies) -> Tensor:
    return replies.log_ratios / replies.lengths


def log_odds(replies: Replies) -> Tensor:
    """log(p / (1 - p)), where p is the geometric mean of the tokens' probabilities."""
    mean = replies.logprobs / replies.lengths
    return mean - mean.clamp(max=-1e-7).expm1().neg().log()


def sigmoid_loss(margin: Tensor, settings: Dpo) -> Tensor:
    """DPO (Rafailov et al. 2023)."""
    return -F.logsigmoid(settings.beta * margin)


def ipo_loss(margin: Tensor, settings: Dpo) -> Tensor:
    """IPO (Azar et al. 2023). The margin has a target, so it does not grow without end."""
    return (margin - 1 / (2 * settings.beta)).square()


def simpo_loss(margin: Tensor, settings: Dpo) -> Tensor:
    """SimPO (Meng et al. 2024)."""
    return -F.logsigmoid(settings.beta * margin - settings.simpo_gamma)


def orpo_loss(margin: Tensor, settings: Dpo) -> Tensor:
    """ORPO's odds-ratio term (Hong et al. 2024). The trainer adds the language-model loss of the best reply."""
    return -settings.beta * F.logsigmoid(margin)


def kto_loss(log_ratios: Tensor, signs: Tensor, kl: float, beta: float) -> Tensor:
    """KTO (Ethayarajh et al. 2024), all [replies]. A sign is 1 for a desirable reply, and -1 for an undesirable one."""
    return (-signs * beta * (log_ratios - kl)).sigmoid()


RANKED_LOSSES = {
    "sigmoid": RankedLoss(lambda replies: replies.log_ratios, sigmoid_loss),
    "ipo": RankedLoss(per_token, ipo_loss),
    "simpo": RankedLoss(per_token, simpo_loss),
    "orpo": RankedLoss(log_odds, orpo_loss),
}


def ranked_loss(replies: Replies, settings: Dpo) -> tuple[Tensor, Tensor]:
    """Returns the list's loss, [], and its implicit rewards, [replies]."""
    rewards, loss = RANKED_LOSSES[settings.loss]
    return loss(margins(found := rewards(replies)), settings).mean(), found
