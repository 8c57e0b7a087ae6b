"""The reward contract: text and data columns in, checked numbers out."""

import copy
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from reward_models.alignment import align
from reward_models.deadline import Overdue, time_limit
from rlhf.data.chat import ChatFormat
from rlhf.errors import RunError, ToolkitError, brief, excerpt
from rlhf.types import Floats, Message, Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    output: str
    output_ids: list[int]
    finished: bool

    @property
    def messages(self) -> list[Message]:
        return copy.deepcopy(self.prompt.record.answered(self.output).messages)

    def __str__(self) -> str:
        return f"prompt {excerpt(self.prompt.text, 80)!r}, output {excerpt(self.output, 80)!r}"


# Returns a number per sample, or a list per sample with a number per output token.
Scorer = Callable[[Sequence[Sample]], Any]


@dataclass
class Score:
    per_token: Floats  # weighted and summed over the rewards
    parts: dict[str, float]  # each reward's own total, before its weight

    @property
    def total(self) -> float:
        return float(self.per_token.sum())


@dataclass
class Reward:
    name: str
    scorer: Scorer
    weight: float = 1.0
    on_main: bool = False
    timeout: float = 1800
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext

    def per_token(self, samples: Sequence[Sample], chat: ChatFormat) -> list[Floats]:
        """One array per sample, as long as its ids. A single score lands on the last sampled token."""
        try:
            with time_limit(self.timeout, str(self._overdue(samples))), self.interruptible():
                result = self.scorer(samples)
        except Overdue:
            raise self._overdue(samples) from None
        except ToolkitError:
            raise
        except (Exception, SystemExit) as error:
            raise self._explain(error, samples) from error
        rows = self._rows(result, samples)
        dense = any(len(row) != 1 for row in rows)
        return [self._placed(row, sample, chat, dense) for row, sample in zip(rows, samples, strict=True)]

    def _rows(self, result: Any, samples: Sequence[Sample]) -> list[Floats]:
        result = _plain(result)
        if not isinstance(result, list | tuple) or len(result) != len(samples):
            got = f"{len(result)} scores" if isinstance(result, list | tuple) else excerpt(repr(result), 60)
            raise self._error(
                f"returned {got} for {len(samples)} samples; return one per sample. The first", samples[0]
            )
        rows = []
        for value, sample in zip(map(_plain, result), samples, strict=True):
            row = [_plain(item) for item in value] if isinstance(value, list | tuple) else [value]
            if not all(isinstance(item, int | float) and abs(item) < 1e30 for item in row):
                raise self._error(f"returned {excerpt(repr(value), 60)}; return finite numbers. The sample", sample)
            rows.append(np.array(row, np.float64))
        return rows

    def _placed(self, row: Floats, sample: Sample, chat: ChatFormat, dense: bool) -> Floats:
        if not dense:
            return np.pad(row, (len(sample.output_ids) - 1, 0))
        placed = align(row, sample.output_ids, sample.output, chat, getattr(self.scorer, "sees_ids", False))
        if placed is None:
            raise self._error(
                f"returned {len(row)} per-token scores for {len(sample.output_ids)} tokens; take `output_ids` and "
                "return one score for each. The sample",
                sample,
            )
        return placed

    def _explain(self, error: BaseException, samples: Sequence[Sample]) -> RunError:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"raised {brief(error)} ({frame.filename}, line {frame.lineno})."
        # Halving finds the sample that it fails on, at the cost of one more call's work.
        suspects, last_words = list(samples), str(self._error(f"{cause} A second call hung. The first", samples[0]))
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if not (failing := next((half for half in halves if self._fails(half, last_words)), None)):
                return self._error(f"{cause} It had {len(samples)} samples, among them", suspects[0])
            suspects = failing
        return self._error(f"{cause} The sample", suspects[0])

    def _fails(self, samples: list[Sample], last_words: str) -> bool:
        try:
            with time_limit(min(self.timeout, 5), last_words, extra_grace=self.timeout):
                self.scorer(samples)
        except Overdue:
            return False
        except (Exception, SystemExit):
            return True
        return False

    def _overdue(self, samples: Sequence[Sample]) -> RunError:
        cause = (
            f"passed its time limit of {self.timeout:g} s on {len(samples)} samples; raise its `timeout` if it needs "
            "more."
        )
        return self._error(f"{cause} The first", samples[0])

    def _error(self, cause: str, sample: Sample) -> RunError:
        return RunError(f"The reward `{self.name}` {cause}: {sample}.")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
