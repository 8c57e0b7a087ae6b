"""Distillation: a student learns from the data's tokens and from a frozen teacher's full distribution."""

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import Term
from rlhf.algorithms.supervised.base import Supervised
from rlhf.algorithms.supervised.losses import distillation_losses
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.rollout.divergence import exact_kl
from rlhf.rollout.references import Reference
from rlhf.types import Evaluation, Tokens


class Distillation(Supervised):
    model: LanguageModel
    teacher: Reference

    def term(self, batch: list[Tokens]) -> Term:
        return Term(batch, self.loss, sum(len(tokens.targets) for tokens in batch))

    def loss(self, micro_batch: list[Tokens]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, vocabulary = self.config.distill, self.model.vocabulary
        alphas = {"lm": settings.alpha_lm, "kld": settings.alpha_kld, "mse": settings.alpha_mse}
        student = self.model(micro_batch)
        sums: dict[str, Tensor] = {}

        def chunk_loss(logits: Tensor, rows: slice) -> Tensor:
            teacher_logits = teacher.head(teacher.features[rows])[:, :vocabulary].float()
            parts = distillation_losses(
                logits[:, :vocabulary], teacher_logits, student.targets[rows], settings.temperature
            )
            for name, part in zip(alphas, parts, strict=True):
                sums[f"losses/{name}"] = sums.get(f"losses/{name}", 0) + part.detach()
            return torch.stack(
                [alpha * part for alpha, part in zip(alphas.values(), parts, strict=True) if alpha]
            ).sum()

        with self.teacher.in_use():
            teacher = self.teacher.predict(micro_batch)
            with torch.enable_grad():
                total = student.loss_of_logits(chunk_loss)
        return total, sums | {"train/loss": total}

    def measure(self, model: LanguageModel, examples: list[Tokens]) -> list[list[float]]:
        def read(batch: list[Tokens]) -> list[list[float]]:
            student, distribution = model(batch), Distribution(model.vocabulary)
            table = [-student.logprobs(distribution), exact_kl(self.teacher.predict(batch), student, distribution)]
            return [part.sum(0).tolist() for part in torch.stack(table, 1).cpu().split([len(t.targets) for t in batch])]

        with self.teacher.in_use():
            return self.for_each(examples, read)

    def summarize(self, examples: list[Tokens], rows: list[list[float]]) -> Evaluation:
        sums, tokens = np.array(rows), sum(len(tokens.targets) for tokens in examples)
        (loss, kl), scores = sums.sum(0) / tokens, (-sums[:, 1] * len(examples) / tokens).tolist()
        return Evaluation({"eval/loss": float(loss), "eval/teacher_kl": float(kl)}, -float(kl), scores=scores)
