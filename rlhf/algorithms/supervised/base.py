"""The base class of the methods that train on a fixed data set."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from rlhf.algorithms.base import (
    Algorithm,
    InferenceContext,
    RoundResult,
    Step,
    Term,
    note_partial_evaluation,
    with_balancing,
)
from rlhf.backends.out_of_memory import each_batch
from rlhf.config.schema import Config
from rlhf.data.batching import by_token_budget
from rlhf.data.examples import Examples
from rlhf.data.order import Seeds
from rlhf.types import Evaluation, Metrics
from rlhf.world import World

T = TypeVar("T")

EVAL_EXAMPLES = 1000
_SHOWN_APART = ("eval/loss", "eval/accuracy", "eval/teacher_kl")


class Supervised(Algorithm):
    more_metrics: Callable[[Any], Metrics] | None = None  # computes extra metrics from the model, on rank 0

    def __init__(self, config: Config, model: nn.Module, train: Examples, held_out: Examples, world: World) -> None:
        self.config, self.model, self.train, self.held_out, self.world = config, model, train, held_out, world
        chosen = held_out.for_evaluation(config.train.eval_size or EVAL_EXAMPLES)
        note_partial_evaluation(len(chosen), len(held_out))
        self.eval_examples = held_out.take(chosen)
        self.eval_datasets = held_out.by_dataset(chosen) if held_out.shows_datasets else {}
        self.steps_per_epoch = math.ceil(len(train) / config.train.batch_size)
        steps = math.ceil(config.train.epochs * self.steps_per_epoch)
        self.rounds = self.total_steps = min(steps, config.train.max_steps or steps)

    @property
    def samples_here(self) -> bool:
        return self.more_metrics is not None

    @abstractmethod
    def term(self, batch: list[Any]) -> Term: ...

    @abstractmethod
    def measure(self, model: Any, examples: list[Any]) -> list[list[float]]:
        """Returns a row of numbers for each example."""

    @abstractmethod
    def summarize(self, examples: list[Any], rows: list[list[float]]) -> Evaluation:
        """Turns the rows of some examples into their metrics."""

    def term_for_step(self, batch: list[Any], inference_model: InferenceContext) -> Term:
        """For a loss that must first read the entire batch."""
        return self.term(batch)

    def evaluate_on(self, model: Any) -> Evaluation:
        examples = self.eval_examples
        evaluation = self.summarize(examples, rows := self.measure(model, examples))
        for name, own in self.eval_datasets.items():
            found = self.summarize([examples[index] for index in own], [rows[index] for index in own]).metrics
            evaluation.metrics |= {f"{key}/datasets/{name}": found[key] for key in _SHOWN_APART if key in found}
        return evaluation

    def run_round(self, index: int, seeds: Seeds, inference_model: InferenceContext, step: Step) -> RoundResult:
        epoch, batch = divmod(index, self.steps_per_epoch)
        size, total = self.config.train.batch_size, len(self.train)
        indices = self.train.draw(seeds, "examples", epoch * total + batch * size, min(size, total - batch * size))
        term = self.term_for_step(self.train.take(indices), inference_model)
        return RoundResult(step([with_balancing(term, self.model.model)]) or {})

    @property
    def evaluated_examples(self) -> int:
        return len(self.eval_examples)

    def evaluate(self, seeds: Seeds, inference_model: InferenceContext) -> Evaluation | None:
        if not self.held_out and not self.more_metrics:
            return None
        with inference_model() as model:
            evaluation = self.evaluate_on(model) if self.eval_examples else Evaluation({}, eval_score=None)
            if measure := self.more_metrics:
                evaluation.metrics |= self.world.on_main(lambda: measure(model))
        return evaluation

    @torch.no_grad()
    def for_each(self, examples: Sequence[Any], read: Callable[[list[Any]], Sequence[T]]) -> list[T]:
        """Returns `read`'s result for every example. The work is split across ranks and into micro-batches."""
        mine = self.world.share(examples)
        found: dict[int, T] = {}
        groups = by_token_budget([len(example) for example in mine], self.config.memory.micro_batch_tokens)
        # A forward pass may gather weights, so every rank must run the same number of them.
        for _ in range(self.world.padding_passes(len(groups))):
            read([min(examples, key=len)])
        can_split = self.world.size == 1  # on more ranks, a pass may be a collective
        for group, results in each_batch(lambda group: read([mine[index] for index in group]), groups, can_split):
            found.update(zip(group, results, strict=True))
        return self.world.collect([found[index] for index in range(len(mine))])
