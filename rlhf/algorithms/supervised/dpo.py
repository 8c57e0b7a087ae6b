"""Direct preference optimization (Rafailov et al. 2023): the ranking loss, on the policy's implicit reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms.base import Term, joint_loss
from rlhf.algorithms.supervised.base import Supervised
from rlhf.algorithms.supervised.losses import pair_accuracy_sum, ranking_loss
from rlhf.algorithms.supervised.reward_modeling import evaluation_of
from rlhf.backends import to_device
from rlhf.data.corpus import Examples
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.types import Evaluation, Ranking

_CACHED_AT_ONCE = 4096


@dataclass(frozen=True)
class Referenced(Ranking):
    reference: list[float]  # each reply's log-prob under the starting model


def _reply_logprobs(batch: Sequence[Ranking], token_logprobs: Tensor) -> Tensor:
    lengths = [len(reply.targets) for ranking in batch for reply in ranking.replies]
    return torch.stack([part.sum() for part in token_logprobs.split(lengths)])


class DPO(Supervised):
    model: LanguageModel

    def __init__(self, *arguments: Any) -> None:
        """Precomputes the reference log-probs while the model is still untrained, so no reference copy is needed."""
        super().__init__(*arguments)
        self.train = self._with_reference_logprobs(self.train, len(self.train))
        self.held_out = self._with_reference_logprobs(self.held_out, self.eval_size)

    def term(self, batch: list[Referenced]) -> Term:
        return Term(batch, self.loss, len(batch), sum(len(r.targets) for item in batch for r in item.replies))

    def loss(self, micro_batch: list[Referenced]) -> tuple[Tensor, dict[str, Tensor]]:
        prediction = self.model([reply for ranking in micro_batch for reply in ranking.replies])

        def rewards(logprobs: Tensor) -> Sequence[Tensor]:
            return self._implicit_rewards(micro_batch, _reply_logprobs(micro_batch, logprobs))

        total, logprobs = joint_loss(
            prediction,
            Distribution(self.model.vocabulary),
            lambda logprobs, _: torch.stack([ranking_loss(row, 0) for row in rewards(logprobs)]).sum(),
        )
        return total, {"train/loss": total, "train/accuracy": pair_accuracy_sum(rewards(logprobs))}

    def evaluate_on(self, model: LanguageModel, examples: list[Referenced]) -> Evaluation:
        logprobs = torch.tensor([value for row in self._logprobs(model, examples) for value in row])
        return evaluation_of(examples, self._implicit_rewards(examples, logprobs))

    def _implicit_rewards(self, batch: Sequence[Referenced], logprobs: Tensor) -> Sequence[Tensor]:
        reference = to_device([value for item in batch for value in item.reference], logprobs.device, torch.float32)
        return (self.config.dpo.beta * (logprobs - reference)).split([len(item.replies) for item in batch])

    def _logprobs(self, model: LanguageModel, examples: Sequence[Ranking]) -> list[list[float]]:
        def read(batch: list[Ranking]) -> list[list[float]]:
            prediction = model([reply for ranking in batch for reply in ranking.replies])
            sums = _reply_logprobs(batch, prediction.logprobs(Distribution(model.vocabulary))).cpu()
            return [row.tolist() for row in sums.split([len(ranking.replies) for ranking in batch])]

        return self.for_each(examples, read)

    def _with_reference_logprobs(self, examples: Examples[Ranking], count: int) -> Examples[Referenced]:
        result, count = Examples[Referenced](), min(count, len(examples))
        for start in range(0, count, _CACHED_AT_ONCE):
            rankings = examples.take(range(start, min(count, start + _CACHED_AT_ONCE)))
            for ranking, reference in zip(rankings, self._logprobs(self.model, rankings), strict=True):
                result.store.append(Referenced(ranking.replies, ranking.reply_characters, reference))
        return result
