"""Shows a run's progress: lines and a bar on a terminal, and in a notebook one display that is redrawn."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rlhf.reporting.console import console, headline, print_table
from rlhf.reporting.html import render
from rlhf.types import Json, Metrics

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REDRAWS = 2, 0.5
_SAMPLES, _EVALUATIONS = 3, 8


class TerminalProgress:
    def __init__(self, round_name: str, rounds: int, done: int) -> None:
        self.round_name, self.rounds = round_name, rounds
        self._shown_at = -math.inf
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task(round_name, total=rounds, completed=done)

    def showing(self) -> Progress:
        return self._bar

    def update(self, done: int, metrics: Metrics, samples: list[dict[str, Json]]) -> None:
        self._bar.update(self._task, completed=done)
        if "time/evaluation" in metrics or time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES:
            self._shown_at = time.monotonic()
            console.print(f"{self.round_name} {done}/{self.rounds}  {headline(metrics)}", soft_wrap=True)
        if samples and 0 < done < self.rounds:
            print_table("Evaluation samples", list(samples[0]), [list(row.values()) for row in samples[:_SAMPLES]])


class NotebookProgress:
    """It uses plain HTML, which needs no widgets and stays in the saved notebook."""

    def __init__(self, round_name: str, rounds: int, done: int) -> None:
        from IPython.display import DisplayHandle

        self.round_name, self.rounds, self.done = round_name, rounds, done
        self._handle, self._shown_at, self._start = DisplayHandle(), -math.inf, (time.monotonic(), done)
        self._headline = ""
        self._evaluations: dict[int, str] = {}
        self._samples: list[dict[str, Json]] = []

    @contextmanager
    def showing(self) -> Iterator[None]:
        self._handle.display(self._content(), raw=True)
        try:
            yield
        finally:
            self._handle.update(self._content(ended=True), raw=True)

    def update(self, done: int, metrics: Metrics, samples: list[dict[str, Json]]) -> None:
        self.done, self._headline = done, headline(metrics)
        self._evaluations = {at: line for at, line in self._evaluations.items() if at < done}  # after a rollback
        if evaluated := "time/evaluation" in metrics:
            self._evaluations[done], self._samples = self._headline, samples[:_SAMPLES]
        if evaluated or time.monotonic() - self._shown_at > _SECONDS_BETWEEN_REDRAWS:
            self._shown_at = time.monotonic()
            self._handle.update(self._content(), raw=True)

    def _content(self, ended: bool = False) -> dict[str, str]:
        status, (started_at, started_from) = f"{self.round_name} {self.done}/{self.rounds}", self._start
        if self.done > started_from and not ended:
            seconds = (time.monotonic() - started_at) / (self.done - started_from) * (self.rounds - self.done)
            status += f", {timedelta(seconds=round(seconds))} left"
        evaluations = list(self._evaluations.items())
        page = render(
            "notebook.html.jinja",
            progress=self,
            status=status,
            headline=self._headline,
            evaluations=evaluations[:1] + evaluations[1:][1 - _EVALUATIONS :],
            samples=self._samples,
        )
        return {"text/html": page, "text/plain": f"{status}  {self._headline}"}
