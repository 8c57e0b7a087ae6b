"""Direct preference optimization and its relatives: a loss on the implicit rewards of ranked replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import Term, joint_loss
from rlhf.algorithms.supervised.base import Supervised
from rlhf.algorithms.supervised.losses import pair_accuracy_sum
from rlhf.algorithms.supervised.preference_losses import Replies, ranked_loss
from rlhf.algorithms.supervised.reward_modeling import evaluation_of
from rlhf.backends import to_device
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.types import Evaluation, Ranking, Tokens


@dataclass(frozen=True)
class Referenced(Ranking):
    reference: list[float]  # each reply's log-prob under the starting model, or 0 if the loss needs none


def summed_logprobs(batch: Sequence[Tokens], token_logprobs: Tensor) -> Tensor:
    return torch.stack([part.sum() for part in token_logprobs.split([len(tokens.targets) for tokens in batch])])


def reply_logprobs(model: LanguageModel, batch: Sequence[Ranking]) -> list[list[float]]:
    replies = [reply for ranking in batch for reply in ranking.replies]
    sums = summed_logprobs(replies, model(replies).logprobs(Distribution(model.vocabulary))).cpu()
    return [row.tolist() for row in sums.split([len(ranking.replies) for ranking in batch])]


class DPO(Supervised):
    model: LanguageModel

    def __init__(self, *arguments: Any) -> None:
        """Precomputes the reference log-probs while the model is still untrained, so no reference copy is needed."""
        super().__init__(*arguments)
        self.settings = self.config.dpo
        self.train = self.train.mapped(lambda indices: self._referenced(self.train.take(indices)))
        self.eval_examples = self._referenced(self.eval_examples)

    def term(self, batch: list[Referenced]) -> Term:
        targets = [[len(tokens.targets) for tokens in self._sequences(ranking)] for ranking in batch]
        # ORPO's language-model loss is a mean over the batch's tokens, while the engine divides by its rankings.
        lm_weight = len(batch) / sum(own[0] for own in targets) if self.settings.loss == "orpo" else 0.0
        return Term(batch, partial(self.loss, lm_weight), len(batch), sum(map(sum, targets)))

    def loss(self, lm_weight: float, micro_batch: list[Referenced]) -> tuple[Tensor, dict[str, Tensor]]:
        sequences = [tokens for ranking in micro_batch for tokens in self._sequences(ranking)]
        replies = [reply for ranking in micro_batch for reply in ranking.replies]
        prediction = self.model(sequences)
        masks = [np.isin(own.targets, reply.targets) for own, reply in zip(sequences, replies, strict=True)]
        in_reply = to_device(np.concatenate(masks), prediction.targets.device, torch.float32)
        best = np.cumsum([0, *(len(ranking.replies) for ranking in micro_batch[:-1])])

        def losses_and_rewards(logprobs: Tensor) -> tuple[Tensor, list[Tensor]]:
            losses, rewards = self._ranked(micro_batch, summed_logprobs(sequences, logprobs * in_reply))
            if not lm_weight:
                return losses.sum(), rewards
            sums = summed_logprobs(sequences, logprobs)
            return losses.sum() - lm_weight * torch.stack([sums[index] for index in best]).sum(), rewards

        distribution = Distribution(self.model.vocabulary)
        total, logprobs = joint_loss(prediction, distribution, lambda logprobs, _: losses_and_rewards(logprobs)[0])
        return total, {"train/loss": total, "train/accuracy": pair_accuracy_sum(losses_and_rewards(logprobs)[1])}

    def measure(self, model: LanguageModel, examples: list[Referenced]) -> list[list[float]]:
        return self.for_each(examples, partial(reply_logprobs, model))

    def summarize(self, examples: list[Referenced], rows: list[list[float]]) -> Evaluation:
        losses, rewards = self._ranked(examples, torch.tensor([value for row in rows for value in row]))
        evaluation = evaluation_of(examples, rewards)
        evaluation.metrics["eval/loss"] = float(losses.double().mean())
        return evaluation

    def _ranked(self, batch: Sequence[Referenced], logprobs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Takes each reply's log-prob. Returns each ranking's loss, and its implicit rewards."""
        pairs = [
            (old, len(own.targets)) for item in batch for old, own in zip(item.reference, item.replies, strict=True)
        ]
        columns = logprobs, *to_device(np.transpose(pairs), logprobs.device, torch.float32)
        rows = zip(*(column.split([len(item.replies) for item in batch]) for column in columns), strict=True)
        losses, rewards = zip(*(ranked_loss(Replies(*row), self.settings) for row in rows), strict=True)
        return torch.stack(losses), list(rewards)

    def _sequences(self, ranking: Ranking) -> list[Tokens]:
        """ORPO's language-model loss covers the text of the best reply's prompt too, as TRL's does."""
        best, *others = ranking.replies
        if self.settings.loss != "orpo" or self.model.model.config.is_encoder_decoder:
            return ranking.replies
        return [replace(best, targets=np.flatnonzero(best.is_text[1:]).astype(best.targets.dtype) + 1), *others]

    def _referenced(self, rankings: list[Ranking]) -> list[Referenced]:
        if self.settings.needs_reference and rankings:
            references = self.for_each(rankings, partial(reply_logprobs, self.model))
        else:
            references = [[0.0] * len(ranking.replies) for ranking in rankings]
        return [Referenced(r.replies, r.reply_characters, own) for r, own in zip(rankings, references, strict=True)]
