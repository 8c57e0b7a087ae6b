"""What the training loop asks of a method."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.data.order import Seeds
from rlhf.models.layers.experts import balancing_coef, recording_balance
from rlhf.models.prediction import Distribution, Prediction, TokenLoss
from rlhf.types import Evaluation, Json, Metrics

log = logging.getLogger(__name__)

# Takes a micro-batch. Returns its summed loss, and statistics that are summed in the same way.
Loss = Callable[[list[Any]], tuple[Tensor, dict[str, Tensor]]]

# Lends a model whose parameters are whole on this rank, for passes that the ranks do not make in step.
Unsharded = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Term:
    """One term of an optimizer step's loss. Every rank holds all its examples; the engine deals them out."""

    examples: Sequence[Any]  # each has a length in tokens
    loss: Loss
    count: int  # what the summed loss and statistics are divided by
    targets: int | None = None  # the tokens that pass through the output head, where `count` counts something else


def with_balancing(term: Term, model: PreTrainedModel) -> Term:
    """Adds the balancing loss that a mixture of experts asks for: each micro-batch's own, by its share of tokens."""
    if not (coef := balancing_coef(model.config)):
        return term
    per_token = term.count / sum(map(len, term.examples))

    def loss(micro_batch: list[Any]) -> tuple[Tensor, dict[str, Tensor]]:
        with recording_balance(model) as recorded:
            total, statistics = term.loss(micro_batch)
        (balance,) = recorded
        balance = balance * per_token * sum(map(len, micro_batch))
        return total + coef * balance, statistics | {"losses/balancing_loss": balance}

    return replace(term, loss=loss)


def joint_loss(prediction: Prediction, distribution: Distribution, loss: TokenLoss) -> tuple[Tensor, Tensor]:
    """`Prediction.loss` for a loss that is no sum over tokens. Its slopes take a pass of their own."""
    logprobs = prediction.logprobs(distribution).requires_grad_()
    total = loss(logprobs, slice(None))
    (slopes,) = torch.autograd.grad(total, logprobs)
    linear, _ = prediction.loss(distribution, lambda chunk, rows: (chunk * slopes[rows]).sum())
    return linear - linear.detach() + total.detach(), logprobs.detach()


def note_partial_evaluation(size: int, available: int) -> None:
    if size < available:
        log.info(
            "Evaluation uses only %d of the %d examples set aside. Raise `train.eval_size` for more.", size, available
        )


class Algorithm(ABC):
    """A run is a series of rounds: iterations in RL, single optimizer steps otherwise."""

    model: nn.Module
    rounds: int
    total_steps: int
    steps_per_round = 1
    round_name = "step"
    evaluates_on_training_data = False
    logged: Sequence[dict[str, Json]] = ()  # the latest round's lines for rollouts.jsonl

    @property
    def samples_here(self) -> bool:
        """If not, all ranks make their passes in step, and none needs the whole model at once."""
        return True

    @abstractmethod
    def plan(self, round_index: int, seeds: Seeds, unsharded: Unsharded) -> Iterator[list[Term]]:
        """Does the round's preparation at once, and returns its optimizer steps. One with no terms moves nothing.

        If this raises, the method's state must be as it was, so that the run can still be saved.
        """

    @abstractmethod
    def evaluate(self, seeds: Seeds, unsharded: Unsharded) -> Evaluation | None:
        """None if nothing is held out."""

    def summarize(self, steps: list[Metrics]) -> Metrics:
        """The round's metrics, from those of its optimizer steps."""
        return {key: sum(step[key] for step in steps) / len(steps) for key in steps[0]} if steps else {}

    @property
    def evaluated_examples(self) -> int | None:
        return None

    def forget_evaluations(self, rewards_changed: bool = False) -> None:  # noqa: B027
        """Later ones cannot be compared with them."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold besides weights and optimizer, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Undoes `state_dict`."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever it runs in the background."""
