"""The user's functions that see each round's results, and may log metrics or stop the run."""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat

from rlhf.errors import InputError, RunError, brief
from rlhf.types import Evaluation, Json, Metrics


@dataclass
class Event:
    """What a callback is given after each iteration of RL, or each step of another trainer."""

    step: int
    iteration: int | None  # None outside RL
    metrics: Metrics  # this line of metrics.jsonl
    samples: list[dict[str, Json]]  # the evaluation's samples, if there was an evaluation
    score: float | None = None  # the evaluation's score, which picks the best checkpoint; higher is better
    is_last: bool = False
    logged: Metrics = field(default_factory=dict, init=False)
    stopping: bool = field(default=False, init=False)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Adds numbers to this line of metrics.jsonl, and to the trackers."""
        for name, value in metrics.items():
            if not isinstance(name, str) or name in ("step", "iteration", "stopped") or name in self.metrics:
                raise ValueError(f"{name!r} cannot be logged: give a name that the run does not already use")
            self.logged[name] = float(value)

    def stop(self) -> None:
        """Ends the run here, with an evaluation, a checkpoint and the exported model."""
        self.stopping = True


Callback = Callable[[Event], object]


def checked_callbacks(callbacks: Callback | Sequence[Callback] | None) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Sequence) else [] if callbacks is None else [callbacks]
    for callback in listed:
        try:
            inspect.signature(callback).bind("event")
            fits = not inspect.iscoroutinefunction(callback)
        except TypeError:
            fits = False
        except ValueError:  # a built-in function with no signature
            fits = True
        if not fits:
            raise InputError(
                f"The callback `{_name(callback)}` must be a plain function of one argument, as in "
                "`def watch(event):`. It may read `event.metrics`, and call `event.log({...})` and `event.stop()`."
            )
    return listed


def notify(
    callbacks: Sequence[Callback],
    position: dict[str, int],
    metrics: Metrics,
    evaluation: Evaluation | None,
    is_last: bool,
) -> tuple[Metrics, bool]:
    """Calls the callbacks. Returns what they logged, and whether one of them asked to stop."""
    samples, score = (evaluation.samples, evaluation.eval_score) if evaluation else ([], None)
    event = Event(position["step"], position.get("iteration"), dict(metrics), copy.deepcopy(samples), score, is_last)
    for callback in callbacks:
        try:
            callback(event)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if frame.filename != __file__), frames[-1])
            raise RunError(
                f"The callback `{_name(callback)}` raised {brief(error)} ({frame.filename}, line {frame.lineno})."
            ) from error
    return event.logged, event.stopping


def _name(callback: object) -> str:
    return getattr(callback, "__name__", type(callback).__name__)
