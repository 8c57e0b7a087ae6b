"""Trains a reward model on ranked replies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reward_models.verdict import summary
from rlhf.algorithms.base import Term
from rlhf.algorithms.supervised.base import EVAL_EXAMPLES, Supervised
from rlhf.algorithms.supervised.losses import margins, pair_accuracy_sum, ranking_loss
from rlhf.intervals import rate_with_interval
from rlhf.models.scalar import ScalarModel
from rlhf.types import Evaluation, Json, Metrics, Ranking


def evaluation_of(rankings: Sequence[Ranking], scores: Sequence[Tensor]) -> Evaluation:
    """Accuracy over all pairs, where a tie counts half, and the mean Kendall's tau of the lists."""
    metrics = {"eval/loss": float(np.mean([float(ranking_loss(row, 0)) for row in scores]))}
    lengths = [torch.tensor(ranking.reply_characters, dtype=torch.float32) for ranking in rankings]
    for prefix, rows in (("eval/", scores), ("eval/longer_", lengths)):
        signs = [margins(row).sign() for row in rows]
        metrics[f"{prefix}accuracy"] = float(torch.cat(signs).mean() + 1) / 2
        metrics[f"{prefix}kendall_tau"] = float(np.mean([float(row.mean()) for row in signs]))
    wins = [(margins(row).sign().numpy() + 1) / 2 for row in scores]
    lists = [str(index) for index, row in enumerate(wins) for _ in row]  # a list's pairs are not independent
    interval = rate_with_interval(np.concatenate(wins, dtype=np.float64), lists)
    metrics |= {"eval/accuracy_low": interval["low"], "eval/accuracy_high": interval["high"]}
    return Evaluation(metrics, metrics["eval/accuracy"], scores=[float(row.mean()) for row in wins])


def _scores(model: ScalarModel, batch: list[Ranking]) -> Sequence[Tensor]:
    replies = [reply for ranking in batch for reply in ranking.replies]
    scores = model([reply.ids for reply in replies], images=[reply.images for reply in replies])[:, 0]
    return scores.split([len(ranking.replies) for ranking in batch])


class RewardModeling(Supervised):
    model: ScalarModel
    evaluated: Evaluation | None = None  # the latest evaluation, until the weights change

    def term(self, batch: list[Ranking]) -> Term:
        self.evaluated = None
        return Term(batch, self.loss, len(batch), targets=0)

    def loss(self, micro_batch: list[Ranking]) -> tuple[Tensor, dict[str, Tensor]]:
        scores = _scores(self.model, micro_batch)
        total = torch.stack([ranking_loss(row, self.config.rm.score_l2) for row in scores]).sum()
        return total, {"train/loss": total, "train/accuracy": pair_accuracy_sum(scores)}

    def measure(self, model: ScalarModel, examples: list[Ranking]) -> list[list[float]]:
        return self.for_each(examples, lambda batch: [row.tolist() for row in _scores(model, batch)])

    def summarize(self, examples: list[Ranking], rows: list[list[float]]) -> Evaluation:
        return evaluation_of(examples, [torch.tensor(row) for row in rows])

    def evaluate_on(self, model: ScalarModel) -> Evaluation:
        self.evaluated = super().evaluate_on(model)
        return self.evaluated

    def verdict(self, model: ScalarModel) -> Metrics | None:
        if not self.held_out:
            return None
        return summary((self.evaluated or self.evaluate_on(model)).metrics)

    def forget_evaluations(self, rewards_changed: bool = False) -> None:
        self.evaluated = None

    def load_state_dict(self, state: dict[str, Json]) -> None:
        self.evaluated = None

    def mean_score(self, model: ScalarModel) -> float:
        """Returns the mean score over an evenly spaced sample of the training data."""
        sample = self.train.take(range(0, len(self.train), -(-len(self.train) // (EVAL_EXAMPLES // 4))))
        return float(torch.tensor([score for row in self.measure(model, sample) for score in row]).mean())
