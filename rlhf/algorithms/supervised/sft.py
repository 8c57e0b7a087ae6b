"""Supervised fine-tuning: the negative log-likelihood of the assistant's tokens."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.algorithms.base import Term
from rlhf.algorithms.supervised.base import Supervised
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.types import Evaluation, Tokens


def language_model_term(model: LanguageModel, batch: list[Tokens], name: str = "loss", coef: float = 1.0) -> Term:
    def loss(micro_batch: list[Tokens]) -> tuple[Tensor, dict[str, Tensor]]:
        total, _ = model(micro_batch).loss(Distribution(model.vocabulary), lambda logprobs, _: -logprobs.sum())
        return coef * total, {name: total}

    return Term(batch, loss, sum(len(tokens.targets) for tokens in batch))


class SFT(Supervised):
    model: LanguageModel

    def term(self, batch: list[Tokens]) -> Term:
        term = language_model_term(self.model, batch, "train/loss")
        return replace(term, loss=self._smoothed_loss) if self.config.sft.label_smoothing else term

    def _smoothed_loss(self, micro_batch: list[Tokens]) -> tuple[Tensor, dict[str, Tensor]]:
        prediction, vocabulary = self.model(micro_batch), self.model.vocabulary
        loss = partial(F.cross_entropy, reduction="sum", label_smoothing=self.config.sft.label_smoothing)
        total = prediction.loss_of_logits(lambda logits, rows: loss(logits[:, :vocabulary], prediction.targets[rows]))
        return total, {"train/loss": total}

    def measure(self, model: LanguageModel, examples: list[Tokens]) -> list[list[float]]:
        def read(batch: list[Tokens]) -> list[list[float]]:
            prediction = model(batch)
            sums = []
            for rows in prediction.chunks():
                logprobs = prediction.all_logprobs(Distribution(model.vocabulary), rows)
                right = logprobs.argmax(-1) == prediction.targets[rows]
                sums.append(torch.stack([-prediction.pick(logprobs, rows), right.float()], 1))
            parts = torch.cat(sums).cpu().double().split([len(tokens.targets) for tokens in batch])
            return [part.sum(0).tolist() for part in parts]

        return self.for_each(examples, read)

    def summarize(self, examples: list[Tokens], rows: list[list[float]]) -> Evaluation:
        sums, tokens = np.array(rows), sum(len(tokens.targets) for tokens in examples)
        loss, accuracy = sums.sum(0) / tokens
        scores = (-sums[:, 0] * len(examples) / tokens).tolist()
        return Evaluation({"eval/loss": float(loss), "eval/accuracy": float(accuracy)}, -float(loss), scores=scores)
