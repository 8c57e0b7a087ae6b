"""Saves and restores a run's full state. The checkpoint files are on rank 0."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlhf.algorithms.base import Algorithm
from rlhf.config.schema import Train
from rlhf.errors import FileError, InputError, RunError, explain_file_errors
from rlhf.models.io.checkpoint import SCORE, Checkpoint, Damaged
from rlhf.reporting.reporter import Reporter
from rlhf.training.checkpoints.migration import tensor_reader
from rlhf.training.checkpoints.store import Checkpoints
from rlhf.training.checkpoints.writer import Writer
from rlhf.training.engines.base import Engine
from rlhf.types import Json, Metrics

log = logging.getLogger(__name__)

_NOTICEABLE_WAIT, _LONGEST_WAIT_FOR_DISK = 5, 1800  # seconds


@dataclass
class Progress:
    round: int = 0
    step: int = 0
    rollbacks: int = 0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    sound_round: int = 0  # the last round whose starting weights gave a finite update
    eval_score: float | None = None  # from this round's evaluation, if it had one
    unreported: Metrics | None = field(default_factory=dict)  # the metrics of a round that is not yet evaluated
    first_score: float | None = None  # of the starting model
    best_score: float | None = None
    evaluations_since_best: int = 0
    has_ended: bool = False  # training is over, and only the export is left
    stopped_early: bool = False  # by a callback or `train.patience`
    eval_scores: list[float | None] = field(default_factory=list)  # the per-example scores behind `eval_score`
    first_scores: list[float | None] = field(default_factory=list)  # the per-example scores behind `first_score`
    scores_are_reset: bool = False  # the next evaluation cannot be compared with those before it

    def stored(self) -> dict[str, Json]:
        return {SCORE if key == "eval_score" else key: value for key, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, values: dict[str, Json]) -> Self:
        values = {"has_ended": True, **values}  # format 1 does not store it
        return cls(**{key.replace(SCORE, "eval_score"): value for key, value in values.items()})


class Snapshots:
    def __init__(
        self,
        checkpoints: Checkpoints,
        settings: Train,
        algorithm: Algorithm,
        engine: Engine,
        reporter: Reporter,
        header: dict[str, Any],
        starting_model: Callable[[], nn.Module],
        export_state: Callable[[], dict[str, Json]] = dict,
    ) -> None:
        self.checkpoints, self.settings, self.header = checkpoints, settings, header
        self.starting_model = starting_model
        self.algorithm, self.engine, self.reporter, self.world = algorithm, engine, reporter, engine.world
        self.export_state, self._is_prepared = export_state, False
        self.paused = 0.0  # seconds for which saving has blocked training
        self._starting_state = algorithm.state_dict()
        self._on_disk: Progress | None = None
        self._saved_at = (time.monotonic(),) * 2  # the times of the last two saves, older first
        self._writer = Writer(checkpoints, settings, self.world)

    def is_best(self, progress: Progress) -> bool:
        if progress.eval_score is None or not self.settings.keep_best:
            return False
        self.wait()
        best = self.world.on_main(self.checkpoints.best)
        return best is None or progress.eval_score > best.state[SCORE]

    def save(self, progress: Progress, wait: bool = True) -> None:
        """Without `wait`, the files may be written in the background."""
        self.wait()
        if progress == self._on_disk:
            return
        self.engine.settle()
        start, state = time.perf_counter(), self.header | self.export_state()
        if self.world.is_main:
            parts = {"algorithm": self.algorithm, "engine": self.engine, "reporter": self.reporter}
            state |= {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
        self.world.on_main(self.reporter.flush)  # a resume does not rewrite lines from before its checkpoint
        self._writer.write(state | {"progress": progress.stored(), SCORE: progress.eval_score}, self.engine, wait)
        self._on_disk, self._saved_at = replace(progress), (self._saved_at[1], time.monotonic())
        self.paused += time.perf_counter() - start

    def save_when_possible(self, progress: Progress, is_hurried: Callable[[], bool]) -> None:
        """Retries on disk errors, but for no longer than the unsaved training took."""
        with suppress(FileError):
            self.wait()
        now = time.monotonic()
        patience, pause = min(now - self._saved_at[1], _LONGEST_WAIT_FOR_DISK), 0.25
        for attempt in itertools.count():
            try:
                with explain_file_errors():
                    self.save(progress)
                break
            except FileError as error:
                if any(self.world.gather(is_hurried() or time.monotonic() > now + patience)):
                    raise
                if not attempt and patience > _NOTICEABLE_WAIT:
                    log.warning("%s The run tries to save for another %.0f s.", error, patience)
            time.sleep(pause)
            pause = min(2 * pause, _NOTICEABLE_WAIT)

    def poll(self) -> None:
        """Raises the error of a failed background save, without waiting for one that is still running."""
        if self._writer.has_finished():
            self.wait()

    def prepare(self) -> None:
        """Reserves snapshot memory, after the optimizer has allocated its own, if the run will save before its end."""
        intervals = (self.settings.checkpoint_every, self.settings.eval_every * self.settings.keep_best)
        if not self._is_prepared and self.engine.updates and any(0 < n < self.algorithm.rounds for n in intervals):
            self._is_prepared = True
            self._writer.reserve(self.engine)

    def wait(self) -> None:
        """Waits for a background save, and raises its error if it failed."""
        start = time.perf_counter()
        try:
            self._writer.wait()
        except RunError:
            self._on_disk, self._saved_at = None, (self._saved_at[0], self._saved_at[0])
            raise
        self.paused += time.perf_counter() - start

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Lets a background save finish even if the run fails."""
        try:
            yield
        except Exception:
            self._writer.finish_within(self.settings.timeout)
            raise

    def restore(self, checkpoint: Checkpoint | None, of_another_run: bool = False) -> Progress:
        """Restores `checkpoint`, or the initial state, and discards everything later in the run folder."""
        self.wait()
        if checkpoint is None:
            weights = dict(self.starting_model().named_parameters()) if self.world.is_main else {}
            self._load(lambda name: weights[name.partition("/")[2]].detach(), {})
            self.algorithm.load_state_dict(self._starting_state)
            progress = Progress()
        else:
            self._load(tensor_reader(checkpoint, self.engine.shapes), checkpoint.state["engine"])
            self.algorithm.load_state_dict(checkpoint.state["algorithm"])
            progress = Progress.from_stored(checkpoint.state["progress"])
            if not checkpoint.scored_under(self.header.get("evaluation")):
                self._forget_scores(progress, checkpoint)
        self.set_aside_after(checkpoint)
        reported_step = progress.step - (progress.unreported is not None)
        self.world.on_main(lambda: self.reporter.forget_after(reported_step, progress.round))
        self._on_disk = replace(progress) if checkpoint and not of_another_run else None
        if of_another_run:
            self.save(progress)  # from here on this run can resume and roll back by itself
        return progress

    def last_good(self, sound_round: int) -> Checkpoint | None:
        """Returns the checkpoint to roll back to, or None for the start of the run."""

        def choose() -> Checkpoint | None:
            rounds = [int(path.name) for path in self.checkpoints.paths()]
            # If older ones were deleted, the oldest suspect checkpoint is still better than starting over.
            far_along = rounds and rounds[-1] > max(self.settings.checkpoint_every, 1)
            return self.checkpoints.newest(sound_round + 1) or (
                self.checkpoints.newest(rounds[-1] + 1) if far_along else None
            )

        self.wait()
        return self.world.on_main(choose)

    def set_aside_after(self, checkpoint: Checkpoint | None) -> None:
        self.world.on_main(lambda: self.checkpoints.set_aside_after(checkpoint.round if checkpoint else 0))

    def load_weights_to_export(self, progress: Progress) -> Progress:
        """Loads the best checkpoint's weights if `train.export` asks for them. Returns those weights' progress."""
        export, world = self.settings.export, self.world
        is_beaten = export == "auto" and world.on_main(lambda: self.checkpoints.beats(progress.eval_scores))
        if export != "best" and not is_beaten:
            return progress

        def choose() -> Checkpoint:
            if not (best := next(iter(self.checkpoints.bests()), None)):
                raise RunError(
                    f"`train.export` is best, but {unscored_advice(self.settings)} The checkpoints are intact, and "
                    "`rlhf export` takes any of them."
                )
            try:
                best.verify()
            except Damaged as cause:
                raise RunError(f"The best checkpoint, {best.path}, is damaged: {cause}. Export the last.") from None
            return best

        best = world.on_main(choose)
        why = ", since the last weights scored clearly worse" if is_beaten else ""
        log.info("Exporting the best checkpoint, %s%s.", best.path, why)
        if (first := best.state["progress"].get("first_score")) is not None and best.state[SCORE] <= first:
            log.warning("Even the best checkpoint was evaluated as no better than the model that the run started from.")
        if self._on_disk and (highest := self._on_disk.best_score) is not None and highest > best.state[SCORE]:
            log.warning(
                "An earlier evaluation scored higher, %.4g against %.4g, but its checkpoint is not in this folder. If "
                "the run was resumed from another, `rlhf export` that one.",
                *(highest, best.state[SCORE]),
            )
        self._load(tensor_reader(best, self.engine.shapes), {})
        self.algorithm.forget_evaluations()  # they measured the last weights
        return Progress.from_stored(best.state["progress"])

    def _forget_scores(self, progress: Progress, checkpoint: Checkpoint) -> None:
        then, now = checkpoint.evaluation, self.header["evaluation"]
        changed = [key for key in now if then.get(key, now[key]) != now[key]]
        log.warning(
            "Evaluations now have another %s, so earlier scores no longer count for the best checkpoint, "
            "`train.patience` or the over-optimisation alarm. The best so far stays on disk.",
            ", ".join(f"`{key}`" for key in changed),
        )
        progress.eval_score = progress.first_score = progress.best_score = None
        progress.eval_scores, progress.first_scores, progress.evaluations_since_best = [], [], 0
        progress.scores_are_reset = True
        self.algorithm.forget_evaluations(rewards_changed=any(key.startswith("reward") for key in changed))

    def _load(self, on_main: Callable[[str], Tensor], engine_state: dict[str, Any]) -> None:
        def read(kind: str, name: str, shape: torch.Size) -> Tensor:
            def fetch() -> Tensor:
                tensor = on_main(f"{kind}/{name}").float().cpu() if self.world.is_main else torch.empty(shape)
                if tensor.shape != shape:
                    raise InputError(f"Cannot resume: `{name}` was {list(tensor.shape)} and is now {list(shape)}.")
                return tensor

            return self.world.broadcast_(self.world.locally(fetch))

        self.engine.load(read, engine_state)


def unscored_advice(settings: Train) -> str:
    if settings.best_by:
        return f"no evaluation has a score from `{settings.best_by}`. Have it score the held-out prompts."
    return "no checkpoint was evaluated. Hold out some data, with `val_split`."
