"""The one training loop: rounds of optimizer steps, with evaluation, checkpoints and rollbacks between them."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import transformers

from rlhf.algorithms.base import Algorithm, Term
from rlhf.config.schema import Config
from rlhf.data.order import Seeds
from rlhf.errors import BadSettings, Diverged, RunError, add_to, explain_file_errors
from rlhf.reporting.reporter import Reporter
from rlhf.resources import release_spare_descriptors
from rlhf.training.callbacks import Callback, notify
from rlhf.training.checkpoints.snapshots import Progress, Snapshots
from rlhf.training.engines.base import Engine, StepResult
from rlhf.training.optimizers import lr_factor
from rlhf.training.signals import StopRequest
from rlhf.types import ON_TRAINING_DATA, SCORES_RESET, Evaluation, Metrics
from rlhf.world import World

log = logging.getLogger(__name__)


@dataclass
class _Steps:
    """The optimizer steps of one round so far."""

    position: int  # the next step's position in the learning rate schedule
    lr_factor: float = 0.0
    loss_scale: float | None = None
    seconds: float = 0.0
    terms: list[Term] = field(default_factory=list)


@dataclass
class Loop:
    config: Config
    world: World
    algorithm: Algorithm
    engine: Engine
    snapshots: Snapshots
    reporter: Reporter
    stop: StopRequest
    throughput: Callable[[list[Term], float], Metrics]
    progress: Progress
    callbacks: Sequence[Callback] = ()
    _state_is_consistent: bool = True
    _rollbacks: int = 0  # counts this process only, so that a resume with fixed settings starts from 0

    def run(self) -> None:
        while not self.progress.stopped_early and (
            self.progress.unreported is not None or self.progress.round < self.algorithm.rounds
        ):
            self._state_is_consistent = True
            try:
                with explain_file_errors():
                    if self.progress.unreported is None:
                        self._train_round()
                    self._close_round()
            except Diverged as cause:
                self._roll_back(cause)
            except RunError as error:
                self._save_before(error)
                raise
        if not self.progress.has_ended:  # it was resumed with no rounds left
            self.progress.has_ended = True
            self.snapshots.save(self.progress)

    @property
    def seeds(self) -> Seeds:
        return Seeds(self.config.seed, self.progress.rollbacks)

    def inference_model(self) -> AbstractContextManager[Any]:
        self.engine.settle()
        return self.engine.unsharded() if self.algorithm.samples_here else self.engine.layerwise()

    def _poll(self) -> None:
        self.stop.poll()
        self.reporter.flush()

    def _train_round(self) -> None:
        progress, start = self.progress, time.perf_counter()
        self.world.each(self._poll)
        self.snapshots.poll()
        self._seed("round")
        steps = _Steps(position=progress.round * self.algorithm.steps_per_round)
        with self.algorithm.during_round():
            step = partial(self._step, steps)
            result = self.algorithm.run_round(progress.round, self.seeds, self.inference_model, step)
        end = time.perf_counter()
        progress.round, progress.has_ended, progress.stopped_early = progress.round + 1, False, False
        progress.eval_score, progress.eval_scores = None, []
        progress.unreported = {
            **result.metrics,
            **self.throughput(steps.terms, end - start),
            **({"loss_scale": steps.loss_scale} if steps.loss_scale else {}),
            "learning_rate": self.config.optimizer.lr * steps.lr_factor,
            "guards/skipped_steps": progress.skipped_steps,
            "guards/rollbacks": progress.rollbacks,
            "time/update": steps.seconds,
            "time/iteration": end - start,
            "time/saving": self.snapshots.paused,
        }
        # Recorded apart from the metrics, since a checkpoint saved before the evaluation holds only the metrics.
        self.reporter.record_rollouts(progress.round, result.rollouts)
        self._state_is_consistent = True
        self.snapshots.prepare()

    def _step(self, steps: _Steps, terms: list[Term]) -> Metrics | None:
        self._state_is_consistent, start = False, time.perf_counter()
        steps.lr_factor = lr_factor(steps.position, self.algorithm.total_steps, self.config.optimizer)
        steps.position += 1
        self.progress.step += 1
        if not terms:
            return None
        self._guard(result := self.engine.step(terms, steps.lr_factor))
        self.algorithm.follow_token_budget(self.engine.token_budget)
        steps.terms += terms
        steps.seconds += time.perf_counter() - start
        steps.loss_scale = result.loss_scale
        return None if result.skipped else result.metrics

    def _close_round(self) -> None:
        progress, settings = self.progress, self.config.train
        metrics = dict(progress.unreported or {})
        position = {"step": progress.step, self.algorithm.round_name: progress.round}
        last = progress.round == self.algorithm.rounds
        due = last or not progress.round or _due(progress.round, settings.eval_every)
        evaluation = self._evaluate(metrics) if due else None
        asked, is_stale = self._run_callbacks(position, metrics, evaluation), self._has_stopped_improving(evaluation)
        if stopping := (asked or is_stale) and not last:
            cause = (
                "A callback" if asked else f"`train.patience`, after {settings.patience} evaluations with no new best,"
            )
            log.info("%s stops the run at %s %d.", cause, self.algorithm.round_name, progress.round)
            evaluation = evaluation if due else self._evaluate(metrics)
            metrics["stopped"] = 1
        self.reporter.record(position, metrics, evaluation.samples if evaluation else [])
        progress.unreported, progress.eval_score = None, evaluation.eval_score if evaluation else None
        progress.eval_scores = evaluation.scores if evaluation else []
        progress.scores_are_reset &= evaluation is None
        if not progress.round:
            progress.first_score, progress.first_scores = progress.eval_score, progress.eval_scores
        progress.has_ended, progress.stopped_early = last or stopping, stopping
        wanted = _due(progress.round, settings.checkpoint_every) or self.snapshots.is_best(progress)
        if progress.has_ended or (progress.round and wanted and not progress.skips_in_a_row):
            self.snapshots.save(progress, wait=progress.has_ended)

    def _has_stopped_improving(self, evaluation: Evaluation | None) -> bool:
        progress = self.progress
        if evaluation is None or evaluation.eval_score is None or not progress.round:
            return False
        progress.evaluations_since_best += 1
        if progress.best_score is None or evaluation.eval_score > progress.best_score:
            progress.best_score, progress.evaluations_since_best = evaluation.eval_score, 0
        return progress.evaluations_since_best >= (self.config.train.patience or math.inf)

    def _run_callbacks(self, position: dict[str, int], metrics: Metrics, evaluation: Evaluation | None) -> bool:
        """Adds what rank 0's callbacks log to `metrics`, and tells every rank whether to stop."""
        if not self.callbacks:
            return False
        is_last = self.progress.round == self.algorithm.rounds
        logged, stopping = self.world.on_main(lambda: notify(self.callbacks, position, metrics, evaluation, is_last))
        metrics |= logged
        return stopping

    def _evaluate(self, metrics: Metrics) -> Evaluation | None:
        """Evaluates the model, and adds the results to `metrics`."""
        start = time.perf_counter()
        self._seed("evaluation")
        evaluation = self.algorithm.evaluate(self.seeds, self.inference_model)
        if evaluation and not math.isfinite(evaluation.metrics.get("eval/loss", 0)):
            raise Diverged("the held-out loss is not finite")
        if evaluation:
            flags = {
                ON_TRAINING_DATA: self.algorithm.evaluates_on_training_data,
                SCORES_RESET: self.progress.scores_are_reset,
            }
            metrics |= evaluation.metrics | {"time/evaluation": time.perf_counter() - start}
            metrics |= {name: 1 for name, holds in flags.items() if holds}
        return evaluation

    def _seed(self, use: str) -> None:
        """Seeds the global generators for user code. Reseeding every round means that they have no state to save."""
        transformers.set_seed(int(self.seeds.generator(use, self.progress.round, self.world.rank).integers(2**32)))

    def _guard(self, result: StepResult) -> None:
        progress = self.progress
        if not result.skipped:
            progress.skips_in_a_row, progress.sound_round = 0, max(0, progress.round - self.engine.lag)
            return
        progress.skipped_steps += 1
        never_updated = progress.step >= self.algorithm.total_steps and not self.engine.updates
        if result.loss_is_finite and result.scale_fell and not never_updated:
            return  # fp16 is still finding its scale
        progress.skips_in_a_row += 1
        cause = f"the {'gradient' if result.loss_is_finite else 'loss'} is not finite"
        log.warning("Step %d was skipped: %s.", progress.step, cause)
        if progress.skips_in_a_row >= self.config.guards.max_skipped_steps or never_updated:
            is_stuck = result.loss_scale and not result.scale_fell
            floor = ", with the fp16 loss scale stuck at its floor" if is_stuck else ""
            raise Diverged(f"{progress.skips_in_a_row} steps in a row were skipped because {cause}{floor}")

    def _roll_back(self, cause: Diverged) -> None:
        progress, name = self.progress, self.algorithm.round_name
        where = f"Training diverged after {name} {progress.round}: {cause}"
        target = self.snapshots.last_good(progress.sound_round)
        if self._rollbacks >= self.config.guards.max_rollbacks or not progress.step:
            self.snapshots.set_aside_after(target)  # so that a resume does not start from the bad weights
            raise BadSettings.everywhere(
                f"{where}. It was rolled back {self._rollbacks} times, and nothing was exported. Lower `optimizer.lr`, "
                "or in RL raise `rl.kl_coef`; then continue with --train.resume true. In fp16, start again in bf16."
            )
        self._rollbacks += 1
        self.progress = self.snapshots.restore(target)
        self.progress.rollbacks, self.progress.sound_round = progress.rollbacks + 1, self.progress.round
        log.warning("%s. Rolled back to %s %d, to continue with different samples.", where, name, self.progress.round)

    def _save_before(self, error: RunError) -> None:
        """Saves before the error ends the run, if every rank has the error and no round is half finished."""
        release_spare_descriptors()
        if not (self._state_is_consistent and (error.on_all_ranks or self.world.size == 1)):
            return
        try:
            if self.progress.round:
                self.snapshots.save_when_possible(self.progress, is_hurried=lambda: bool(self.stop.signal))
        except RunError as failure:
            if type(failure) is not type(error):
                add_to(error, str(failure))
            add_to(error, "Earlier checkpoints are intact; continue with --train.resume true.")
        else:
            where = f"{self.algorithm.round_name} {self.progress.round}"
            add_to(error, f"The run is kept at {where}; continue with --train.resume true.")


def _due(round_index: int, every: int) -> bool:
    return every > 0 and round_index % every == 0
