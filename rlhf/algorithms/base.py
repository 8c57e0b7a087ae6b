"""What the training loop asks of a method."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.data.order import Seeds
from rlhf.models.layers.balancing import balancing_coef, recording_balance
from rlhf.models.prediction import Distribution, Prediction, TokenLoss
from rlhf.types import Evaluation, Json, Metrics

log = logging.getLogger(__name__)

# Takes a micro-batch. Returns its summed loss, and statistics that are summed in the same way.
Loss = Callable[[list[Any]], tuple[Tensor, dict[str, Tensor]]]

# Gives the model for use without gradients. If its weights are sharded, they are gathered meanwhile.
InferenceContext = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Term:
    """One term of an optimizer step's loss. Every rank holds all its examples; the engine splits them."""

    examples: Sequence[Any]  # each has a length in tokens
    loss: Loss
    count: int  # what the summed loss and statistics are divided by
    targets: int | None = None  # the tokens that pass through the output head, where `count` counts something else


# Takes one optimizer step on the sum of the terms. Returns its metrics, or None if it had no terms or was skipped.
Step = Callable[[list[Term]], Metrics | None]


@dataclass(frozen=True)
class RoundResult:
    metrics: Metrics
    rollouts: Sequence[dict[str, Json]] = ()  # the lines for rollouts.jsonl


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
    """`Prediction.loss` for a loss that is no sum over tokens. Its gradient takes a pass of its own."""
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

    @property
    def samples_here(self) -> bool:
        """If not, all ranks make their passes together, and none needs the entire model at once."""
        return True

    def during_round(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def run_round(self, index: int, seeds: Seeds, inference_model: InferenceContext, step: Step) -> RoundResult:
        """If this raises before its first step, the method's state must be unchanged, so that the run can be saved."""

    @abstractmethod
    def evaluate(self, seeds: Seeds, inference_model: InferenceContext) -> Evaluation | None:
        """Returns None if nothing is held out."""

    @property
    def evaluated_examples(self) -> int | None:
        return None

    def follow_token_budget(self, tokens: int) -> None:  # noqa: B027
        """Called after each step with the size of the engine's micro-batches, which shrinks if memory runs out."""

    def forget_evaluations(self, rewards_changed: bool = False) -> None:  # noqa: B027
        """Called when later evaluations cannot be compared with the earlier ones."""

    def state_dict(self) -> dict[str, Json]:
        """What a checkpoint must hold besides weights and optimizer, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Json]) -> None:  # noqa: B027
        """Undoes `state_dict`."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever it runs in the background."""
