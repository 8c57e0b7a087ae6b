"""The reward interface: a reward takes text and data columns, and returns numbers that are validated here."""

import copy
import inspect
import operator
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from reward_models.alignment import align
from reward_models.deadline import Overdue, time_limit
from reward_models.event_loop import awaited, started
from reward_models.signals import record_signal_failures
from rlhf.config.rewards import RewardSettings
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import Interrupted, RunError, ToolkitError, excerpt, raised
from rlhf.resources import lack_of_descriptors
from rlhf.types import Floats, Image, Json, Message, Prompt, as_line, as_reply, images_of


@dataclass(frozen=True)
class TrainerState:
    """The run's progress, under the names that TRL's reward functions read. The defaults apply outside training."""

    global_step: int = 0  # optimizer steps
    max_steps: int = 1
    epoch: float = 0.0  # passes over the prompts
    num_train_epochs: int = 1

    @property
    def is_world_process_zero(self) -> bool:
        return int(os.environ.get("RANK", 0)) <= 0

    @property
    def is_local_process_zero(self) -> bool:
        return int(os.environ.get("LOCAL_RANK", 0)) <= 0


@dataclass
class Turns:
    """What happened in an episode with tools, an environment or an agent."""

    messages: list[Message] = field(default_factory=list)  # the messages after the prompt
    lengths: list[int] = field(default_factory=list)  # the token count of each policy turn
    rewards: dict[int, float] = field(default_factory=dict)  # the environment's reward for each turn
    events: Counter[str] = field(default_factory=Counter)  # counts of tool calls and failures
    ending: str = ""  # why it ended
    environment: object = None
    texts: list[str] = field(default_factory=list)  # the raw text of each policy turn, with its tool calls
    results: list[tuple[str, str | None]] = field(default_factory=list)  # each tool that ran, and its error or None
    agent_reward: Json = None  # what the agent returned
    earlier: list[list[Message]] = field(default_factory=list)  # the agent's conversations before its last one
    failure: str = ""  # why the agent failed, if it did; no reward is then asked about the episode

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"environment": None}  # the environment may hold a socket, so it stays on its rank


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    output: str  # the text of the policy's last turn
    output_ids: list[int]  # the tokens of all its turns
    finished: bool
    trainer_state: TrainerState = field(default_factory=TrainerState)
    turns: Turns | None = None

    @property
    def completion(self) -> list[Message]:
        return copy.deepcopy(self.turns.messages) if self.turns else [as_reply(self.output)]

    @property
    def messages(self) -> list[Message]:
        if self.turns and not self.turns.messages:
            return copy.deepcopy(self.prompt.record.messages)
        first, *others = self.completion
        return [*copy.deepcopy(self.prompt.record.answered(first).messages), *others]

    @property
    def images(self) -> list[Image]:
        """The prompt's, and then those that the episode added."""
        return images_of([*self.prompt.record.messages, *(self.turns.messages if self.turns else ())])

    @property
    def dataset(self) -> str:
        return self.prompt.record.dataset

    @property
    def failure(self) -> str:
        return self.turns.failure if self.turns else ""

    @property
    def shown(self) -> str:
        """Everything after the prompt, formatted for display."""
        return "\n".join(map(as_line, self.turns.messages)) if self.turns else self.output

    def __str__(self) -> str:
        return f"prompt {excerpt(self.prompt.text, 80)!r}, output {excerpt(self.output, 80)!r}"


# For each sample, a scorer returns a number, a list with a number per output token, None if it does not apply, or a
# dict with one of those as `score`. It may be `async`.
Scorer = Callable[[Sequence[Sample]], Any]


class Scope(NamedTuple):
    """The data that a reward scores."""

    datasets: frozenset[str] | None  # None for all
    columns: Collection[str]
    has_environment: bool


@dataclass(frozen=True)
class RewardContext:
    """What a run tells a reward when it builds that reward's scorer."""

    name: str  # of this reward, in the metrics
    chat: ChatFormat  # the policy's
    columns: Collection[str]  # of the data
    functions: Mapping[str, Callable[..., Json]]  # those passed in Python, by their placeholder names
    has_environment: bool
    all_rewards: Sequence[RewardSettings]


@dataclass(frozen=True)
class Ungraded:
    """What a judge gives in place of a grade."""

    score: float | None  # None if the judge failed (the sample is unscored), or the fallback score if it refused


@dataclass
class Outcome:
    """The result of one reward on one sample."""

    per_token: Floats | None  # None if it does not apply
    parts: dict[str, float]  # any other numbers that the reward returned
    notes: dict[str, str]  # any other values, as text
    failed: bool = False  # the reward applies, but gave no grade


@dataclass
class Score:
    per_token: Floats  # weighted and summed over the rewards
    parts: dict[str, float]  # each reward's own total, before its weight, and its other numbers as `reward/name`
    notes: dict[str, str] = field(default_factory=dict)
    scored: bool = True  # some reward applied and none failed; otherwise it is excluded from losses and means
    failed: set[str] = field(default_factory=set)  # the rewards that failed on the sample, or refused to grade it

    @property
    def total(self) -> float:
        return float(self.per_token.sum())

    @property
    def value(self) -> float | None:
        return self.total if self.scored else None


@dataclass
class Reward:
    name: str
    scorer: Scorer
    weight: float = 1.0
    on_main: bool = False
    timeout: float = 1800
    run: Callable[[Callable[[], object]], object] = operator.call  # runs a call of the scorer
    watched: bool = False  # it is computed in evaluations only, and is not added to the total
    datasets: frozenset[str] | None = None  # the names of those that it scores, if not all

    def scores(self, dataset: str) -> bool:
        return self.datasets is None or dataset in self.datasets

    def per_token(self, samples: Sequence[Sample], chat: ChatFormat) -> list[Floats | None]:
        """Returns one array per sample, as long as its ids. A scalar score goes on the last sampled token."""
        return [outcome.per_token for outcome in run_together([(self, samples)], chat)[0]]

    def _guarded(self, work: Callable[[], object], samples: Sequence[Sample]) -> object:
        try:
            with time_limit(self.timeout, str(self._overdue(samples))):
                return self.run(work)
        except Overdue:
            raise self._overdue(samples) from None
        except ToolkitError:
            raise
        except (Exception, SystemExit) as error:
            if lack_of_descriptors(error):  # any code may have leaked them
                raise
            raise self._explain(error, samples) from error

    def _outcomes(self, result: object, samples: Sequence[Sample], chat: ChatFormat) -> list[Outcome]:
        result = plain(result)
        if not isinstance(result, list | tuple) or len(result) != len(samples):
            got = f"{len(result)} scores" if isinstance(result, list | tuple) else excerpt(repr(result), 60)
            raise self._error(
                f"returned {got} for {len(samples)} samples; return one per sample. The first", samples[0]
            )
        outcomes = [self._outcome(value, sample) for value, sample in zip(result, samples, strict=True)]
        dense = any(outcome.per_token is not None and len(outcome.per_token) != 1 for outcome in outcomes)
        for outcome, sample in zip(outcomes, samples, strict=True):
            if outcome.per_token is not None:
                outcome.per_token = self._align(outcome.per_token, sample, chat, dense)
        return outcomes

    def _outcome(self, given: object, sample: Sample) -> Outcome:
        if isinstance(given, Ungraded):
            return Outcome(None if given.score is None else np.array([given.score]), {"failed": 1.0}, {}, failed=True)
        named = given if isinstance(given, Mapping) else {"score": given}
        others = {str(key): plain(item) for key, item in named.items()}
        if "score" not in others:
            raise self._error(f"returned a dict of {list(others)}; put the reward under `score`. The sample", sample)
        value = others.pop("score")
        row = [plain(item) for item in value] if isinstance(value, list | tuple) else [value]
        if value is not None and not all(map(is_finite, row)):
            raise self._error(f"returned {excerpt(repr(value), 60)}; return finite numbers. The sample", sample)
        parts = {key: float(item) for key, item in others.items() if is_finite(item)}
        notes = {key: str(item) for key, item in others.items() if key not in parts and item is not None}
        return Outcome(None if value is None else np.array(row, np.float64), parts, notes)

    def _align(self, row: Floats, sample: Sample, chat: ChatFormat, dense: bool) -> Floats:
        if not dense:
            return np.pad(row, (len(sample.output_ids) - 1, 0))
        ids, sees_ids = sample.output_ids, getattr(self.scorer, "sees_ids", False)
        if sample.turns and not (sees_ids and len(row) == len(ids)):
            ids = ids[-sample.turns.lengths[-1] :]  # the scorer saw only the last turn
        placed = align(row, ids, sample.output, chat, sees_ids)
        if placed is None:
            raise self._error(
                f"returned {len(row)} per-token scores for {len(sample.output_ids)} tokens; take `output_ids` and "
                "return one score for each. The sample",
                sample,
            )
        return np.pad(placed, (len(sample.output_ids) - len(ids), 0))

    def _explain(self, error: BaseException, samples: Sequence[Sample]) -> RunError:
        cause = f"{raised(error)}."
        # Bisect to find the failing sample, which costs about one more call's work.
        suspects, hang_message = list(samples), str(self._error(f"{cause} A second call hung. The first", samples[0]))
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if not (failing := next((half for half in halves if self._fails(half, hang_message)), None)):
                return self._error(f"{cause} It had {len(samples)} samples, among them", suspects[0])
            suspects = failing
        return self._error(f"{cause} The sample", suspects[0])

    def _fails(self, samples: list[Sample], hang_message: str) -> bool:
        try:
            with time_limit(min(self.timeout, 5), hang_message, extra_grace=self.timeout):
                self.run(lambda: awaited(self.scorer(samples)))
        except Overdue:
            return False
        except Interrupted:
            raise
        except (Exception, SystemExit):
            return True
        return False

    def _overdue(self, samples: Sequence[Sample]) -> RunError:
        cause = f"passed its time limit of {self.timeout:g} s on {len(samples)} samples"
        return self._error(f"{cause}; raise its `timeout` if it needs more. The first", samples[0])

    def _error(self, cause: str, sample: Sample) -> RunError:
        return RunError(f"The reward `{self.name}` {cause}: {sample}.")


def run_together(work: Sequence[tuple[Reward, Sequence[Sample]]], chat: ChatFormat) -> list[list[Outcome]]:
    """Calls the synchronous rewards in order, and then runs the `async` ones concurrently."""
    with ExitStack() as stack:
        results, waits, off_thread = [], {}, [list[int]() for _ in work]
        for (reward, batch), failures in zip(work, off_thread, strict=True):
            with record_signal_failures(failures):
                results.append(reward._guarded(partial(reward.scorer, batch), batch) if batch else [])
        for index, result in enumerate(results):
            if inspect.isawaitable(result):
                with record_signal_failures(off_thread[index]):
                    waits[index] = stack.enter_context(started(result, work[index][0].timeout))
        for index, wait in waits.items():
            results[index] = work[index][0]._guarded(wait, work[index][1])
    for (reward, _), failures in zip(work, off_thread, strict=True):
        if failures:
            raise RunError(
                f"The reward `{reward.name}` uses signals, which fail off the main thread, so its scores cannot be "
                "trusted. Switch its own time limit off (in math-verify, pass `parsing_timeout=None` and "
                "`timeout_seconds=None`), or make it a plain `def` and set `rl.staleness: 0`."
            )
    return [reward._outcomes(result, batch, chat) for (reward, batch), result in zip(work, results, strict=True)]


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e30


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
