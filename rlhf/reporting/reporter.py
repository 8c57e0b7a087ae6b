"""Sends each round's results to the run folder, the console and the trackers. On other ranks it does nothing."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module

from rlhf.config.schema import Config
from rlhf.errors import FileError, InputError, brief, explain_file_errors, printable
from rlhf.json_lines import append_lines, read_lines, truncate_lines
from rlhf.redaction import redact
from rlhf.reporting.console import IN_NOTEBOOK, console, print_table, unless_disk_is_full
from rlhf.reporting.evaluations import comparable
from rlhf.reporting.html import write_report
from rlhf.reporting.progress import NotebookProgress, TerminalProgress
from rlhf.reporting.rollout_log import RolloutLog
from rlhf.reporting.run_folder import RunFolder
from rlhf.reporting.trackers import TensorBoard, Wandb, new_run_id
from rlhf.types import Json, Metrics

log = logging.getLogger(__name__)

_SHOWN_SAMPLES = 5
_REPORT_SECONDS = 10  # the least time between two reports
_REPORT_SHARE = 0.02  # of the run's time, at most


class Reporter:
    def __init__(self, config: Config, active: bool) -> None:
        self.config, self.active, self.folder = config, active, RunFolder(config.output_dir)
        self.run_id = new_run_id()
        self._trackers: list[Wandb | TensorBoard] = []
        self._rollouts = RolloutLog(self.folder)
        self._pending_writes: deque[Callable[[], None]] = deque()
        self._next_report = 0.0

    @contextmanager
    def running(self, round_name: str, rounds: int, done: int) -> Iterator[None]:
        if not self.active:
            yield
            return
        self._progress = (NotebookProgress if IN_NOTEBOOK else TerminalProgress)(round_name, rounds, done)
        if self.config.tracking.wandb:
            self._trackers.append(Wandb(self.config, self.folder, self.run_id))
        if self.config.tracking.tensorboard:
            self._trackers.append(TensorBoard(self.folder.tensorboard, self.folder.ledger))
        failed = True
        try:
            with self._progress.showing():
                yield
            failed = False
        finally:
            self._call_trackers(lambda tracker: tracker.close(failed))
            # After a failure the run's own error, often the same full disk, is the one to show.
            with suppress(Exception) if failed else nullcontext():
                self._write_report()

    def _refresh_report(self) -> None:
        if time.monotonic() < self._next_report:
            return
        import_module("rlhf.reporting.charts")  # this is slow only once, so it is not counted
        start = time.monotonic()
        # The last report says what is wrong, and no failure of an earlier one should end the run.
        with suppress(OSError, InputError):
            if not self.folder.ledger.foreign(self.folder.report):
                self._write_report(is_live=True)
        now = time.monotonic()
        self._next_report = now + max(_REPORT_SECONDS, (now - start) / _REPORT_SHARE)

    def _write_report(self, is_live: bool = False) -> None:
        if self.folder.ledger.foreign(self.folder.report):
            log.warning("No run wrote %s, so it is kept. Write the report with `rlhf report`.", self.folder.report)
        else:
            path = self.folder.ledger.claim(self.folder.report)
            write_report([self.folder], path, not self._rollouts.is_foreign, is_live)

    def record(self, position: dict[str, int], metrics: Metrics, samples: list[dict[str, Json]]) -> None:
        if not self.active or not metrics:
            return
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        samples = [{key: redact(v) if isinstance(v, str) else v for key, v in row.items()} for row in samples]
        self._write(lambda: append_lines(self.folder.metrics, [position | metrics]))
        self._write(lambda: append_lines(self.folder.samples, [position | sample for sample in samples]))
        samples = [{key: value for key, value in row.items() if key != "images"} for row in samples]
        self._call_trackers(lambda tracker: tracker.record(position["step"], position | metrics, samples))
        with unless_disk_is_full():
            self._progress.update(position[self._progress.round_name], metrics, samples)
        self._refresh_report()

    def record_rollouts(self, iteration: int, rows: Sequence[dict[str, Json]]) -> None:
        if self.active:
            self._write(lambda: self._rollouts.append(iteration, rows))

    def flush(self) -> None:
        """Writes the lines that could not be written before. The loop calls this where all ranks can stop together."""
        with explain_file_errors(f"The logs in {self.folder.path} could not be written"):
            while self._pending_writes:
                self._pending_writes[0]()
                self._pending_writes.popleft()

    def _write(self, append: Callable[[], None]) -> None:
        self._pending_writes.append(append)
        with suppress(FileError):
            self.flush()

    def _call_trackers(self, call: Callable[[Wandb | TensorBoard], None]) -> None:
        for tracker in list(self._trackers):
            try:
                call(tracker)
            except Exception as error:  # each library has its own error types, and none should end a run
                log.warning("%s failed (%s), so the run no longer logs to it.", type(tracker).__name__, brief(error))
                self._trackers.remove(tracker)

    def print_outcome(self, last_step: int) -> None:
        """Prints the samples and metrics before and after training, up to the exported model's `last_step`."""
        if not self.active:
            return
        logged = comparable([row for row in read_lines(self.folder.metrics) if row["step"] <= last_step])
        first_step = logged[0]["step"] if logged else 0
        if samples := [row for row in read_lines(self.folder.samples) if first_step <= row["step"] <= last_step]:
            first, last = ([row for row in samples if row["step"] == end["step"]] for end in (samples[0], samples[-1]))
            rows = [
                [a["prompt"], a["output"], a["reward"], b["output"], b["reward"]]
                for a, b in zip(first, last, strict=False)
            ]
            print_table("Before and after", ["prompt", "before", "reward", "after", "reward"], rows[:_SHOWN_SAMPLES])
        evaluated = [row for row in logged if "time/evaluation" in row]
        for key in evaluated[-1] if evaluated else ():
            if key.startswith(("reward/", "eval/", "metrics/")) and key in evaluated[0]:
                console.print(f"{printable(key)}: {evaluated[0][key]:.3f} -> {evaluated[-1][key]:.3f}")
        places = f"The model is in {self.folder.model}, and the report in {self.folder.report}"
        console.print(printable(places), soft_wrap=True)

    def state_dict(self) -> dict[str, Json]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Json]) -> None:
        self.run_id = state.get("run_id", self.run_id)

    def forget_after(self, step: int, iteration: int) -> None:
        """Truncates the metrics and samples after `step`, and the rollouts after `iteration`."""
        self._pending_writes.clear()
        if self.active:
            self.folder.check_logs()
            self._rollouts.forget_after(iteration)
            for path in (self.folder.metrics, self.folder.samples):
                truncate_lines(path, lambda row: row["step"] > step)
