"""Trains a reward model on ranked replies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import Term
from rlhf.algorithms.supervised.base import EVAL_EXAMPLES, Supervised
from rlhf.algorithms.supervised.losses import margins, pairs_right, ranking_loss
from rlhf.models.scalar import ScalarModel
from rlhf.types import Evaluation, Ranking


def evaluation_of(rankings: Sequence[Ranking], scores: Sequence[Tensor]) -> Evaluation:
    """Accuracy over all pairs, where a tie counts half, and the mean Kendall's tau of the lists."""
    metrics = {"eval/loss": float(np.mean([float(ranking_loss(row, 0)) for row in scores]))}
    lengths = [torch.tensor(ranking.reply_characters, dtype=torch.float32) for ranking in rankings]
    for prefix, rows in (("eval/", scores), ("eval/longer_", lengths)):
        signs = [margins(row).sign() for row in rows]
        metrics[f"{prefix}accuracy"] = float(torch.cat(signs).mean() + 1) / 2
        metrics[f"{prefix}kendall_tau"] = float(np.mean([float(row.mean()) for row in signs]))
    return Evaluation(metrics, metrics["eval/accuracy"])


def _scores(model: ScalarModel, batch: list[Ranking]) -> Sequence[Tensor]:
    scores = model([reply.ids for ranking in batch for reply in ranking.replies])[:, 0]
    return scores.split([len(ranking.replies) for ranking in batch])


class RewardModeling(Supervised):
    model: ScalarModel

    def term(self, batch: list[Ranking]) -> Term:
        return Term(batch, self.loss, len(batch), targets=0)

    def loss(self, micro_batch: list[Ranking]) -> tuple[Tensor, dict[str, Tensor]]:
        scores = _scores(self.model, micro_batch)
        total = torch.stack([ranking_loss(row, self.config.rm.score_l2) for row in scores]).sum()
        return total, {"train/loss": total, "train/accuracy": pairs_right(scores)}

    def assess(self, model: ScalarModel, examples: list[Ranking]) -> Evaluation:
        return evaluation_of(examples, self._all_scores(model, examples))

    def mean_score(self, model: ScalarModel) -> float:
        """Over an even sample of the training data."""
        sample = self.train.take(range(0, len(self.train), -(-len(self.train) // (EVAL_EXAMPLES // 4))))
        return float(torch.cat(self._all_scores(model, sample)).mean())

    def _all_scores(self, model: ScalarModel, examples: list[Ranking]) -> list[Tensor]:
        rows = self.for_each(examples, lambda batch: [row.tolist() for row in _scores(model, batch)])
        return [torch.tensor(row) for row in rows]
