"""KTO (Ethayarajh et al. 2024): learns from single replies that are marked desirable or undesirable."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import InferenceContext, Term, joint_loss
from rlhf.algorithms.supervised.base import Supervised
from rlhf.algorithms.supervised.dpo import reply_logprobs, summed_logprobs
from rlhf.algorithms.supervised.preference_losses import kto_loss
from rlhf.backends import to_device
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.types import Evaluation, Floats, Ints, Labelled, Ranking, Tokens, shifted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared(Labelled):
    reference: float  # the reply's log-prob under the starting model
    mismatched: Ranking  # its prompt with another record's reply, on which the KL is estimated
    mismatched_reference: float


def partners(count: int) -> Ints:
    """Gives each index another one. They form one random cycle, since neighbours in a file often share a prompt."""
    order, found = np.random.default_rng(0).permutation(count), np.empty(count, int)
    found[order] = np.roll(order, 1)
    return found


def with_reply_of(own: Tokens, other: Tokens, limit: int) -> Tokens:
    start, other_start = int(own.targets[0]), int(other.targets[0])
    ids, targets = np.concatenate([own.ids[:start], other.ids[other_start:]]), other.targets - other_start + start
    images = [each for each in own.images if each.start < start]
    images += shifted((each for each in other.images if each.start >= other_start), start - other_start)
    return Tokens(ids[:limit], targets[targets < limit], images=tuple(each for each in images if each.stop <= limit))


def class_weights(desirable_share: float) -> dict[bool, float]:
    """Both classes get half of the total weight. With equal classes, or only one, each reply weighs 1."""
    if min(desirable_share, 1 - desirable_share) < 1e-9:
        return {True: 1.0, False: 1.0}
    return {True: 0.5 / desirable_share, False: 0.5 / (1 - desirable_share)}


def pair_accuracy(good: Floats, bad: Floats) -> float:
    """The share of (desirable, undesirable) pairs in which the first has the higher reward. A tie counts half."""
    below, up_to = np.searchsorted(np.sort(bad), good, "left"), np.searchsorted(np.sort(bad), good, "right")
    return float((below + up_to).sum() / (2 * len(good) * len(bad)))


class KTO(Supervised):
    model: LanguageModel

    def __init__(self, *arguments: Any) -> None:
        """Precomputes the reference log-probs while the model is still untrained, so no reference copy is needed."""
        super().__init__(*arguments)
        labels = np.array([example.is_desirable for example in self.train])
        self.weights = class_weights(float(self.train.probabilities @ labels))
        counts, weights = (labels.sum(), (~labels).sum()), (self.weights[True], self.weights[False])
        log.info("%d replies are desirable and %d are not; they weigh %.3g and %.3g.", *counts, *weights)
        if labels.all() or not labels.any():
            log.warning("All the training replies have the same label. Check the `label` column.")
        self.train = self.train.mapped(partial(self._prepared, self.train.take, partners(len(self.train))))
        held_out, count = self.eval_examples, len(self.eval_examples)
        self.eval_examples = self._prepared(lambda at: [held_out[i] for i in at], partners(count), range(count))

    def term_for_step(self, batch: list[Prepared], inference_model: InferenceContext) -> Term:
        """The KL is that of the global batch, so it takes a pass of its own before the micro-batches."""
        with inference_model() as model:
            found = self.for_each([example.mismatched for example in batch], partial(reply_logprobs, model))
        return self.term(batch, _kl(batch, [logprob for (logprob,) in found]))

    def term(self, batch: list[Prepared], kl: float = 0.0) -> Term:
        return Term(batch, partial(self.loss, kl), len(batch), sum(len(each.replies[0].targets) for each in batch))

    def loss(self, kl: float, micro_batch: list[Prepared]) -> tuple[Tensor, dict[str, Tensor]]:
        prediction = self.model(replies := [example.replies[0] for example in micro_batch])

        def summed(logprobs: Tensor, _: slice) -> Tensor:
            return self._losses(micro_batch, summed_logprobs(replies, logprobs), kl, self.weights).sum()

        total, _ = joint_loss(prediction, Distribution(self.model.vocabulary), summed)
        return total, {"train/loss": total, "train/kl": total.new_full((), kl * len(micro_batch))}

    def measure(self, model: LanguageModel, examples: list[Prepared]) -> list[list[float]]:
        both = [Ranking([*example.replies, *example.mismatched.replies], []) for example in examples]
        return self.for_each(both, partial(reply_logprobs, model))

    def summarize(self, examples: list[Prepared], rows: list[list[float]]) -> Evaluation:
        (logprobs, mismatched), labels = np.transpose(rows), np.array([example.is_desirable for example in examples])
        kl, weights = _kl(examples, mismatched.tolist()), class_weights(float(labels.mean()))
        losses = self._losses(examples, torch.tensor(logprobs), kl, weights)
        metrics = {"eval/loss": float(losses.mean())}
        if labels.any() and not labels.all():
            # Rounding must not decide between replies whose log-probs have not moved.
            rewards = (logprobs - [example.reference for example in examples]).round(3)
            metrics["eval/accuracy"] = pair_accuracy(rewards[labels], rewards[~labels])
        return Evaluation(metrics, -metrics["eval/loss"], scores=losses.neg().tolist())

    def _losses(self, batch: Sequence[Prepared], logprobs: Tensor, kl: float, weights: dict[bool, float]) -> Tensor:
        columns = [(each.reference, 1 if each.is_desirable else -1, weights[each.is_desirable]) for each in batch]
        reference, signs, weight = to_device(np.transpose(columns), logprobs.device, torch.float32)
        return weight * kto_loss(logprobs - reference, signs, kl, self.config.dpo.beta)

    def _prepared(
        self, take: Callable[[Sequence[int]], list[Labelled]], partner: Ints, indices: Sequence[int]
    ) -> list[Prepared]:
        own, others, limit = take(indices), take(partner[list(indices)].tolist()), self.config.train.max_tokens
        mixed = [with_reply_of(a.replies[0], b.replies[0], limit) for a, b in zip(own, others, strict=True)]
        unread = [
            Prepared(each.replies, each.reply_characters, each.is_desirable, 0.0, Ranking([tokens], []), 0.0)
            for each, tokens in zip(own, mixed, strict=True)
        ]
        rows = self.measure(self.model, unread) if unread else []
        return [replace(each, reference=a, mismatched_reference=b) for each, (a, b) in zip(unread, rows, strict=True)]


def _kl(batch: Sequence[Prepared], mismatched_logprobs: Sequence[float]) -> float:
    return max(0.0, float(np.mean(mismatched_logprobs) - np.mean([each.mismatched_reference for each in batch])))
