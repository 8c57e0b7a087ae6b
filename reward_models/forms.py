"""The forms in which reward functions are written: ours, TRL's and verl's. The names of the parameters tell which."""

import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from reward_models.contract import Sample, plain
from reward_models.event_loop import gathered
from rlhf.data.cells import parsed
from rlhf.types import Json, Message

Form = Literal["ours", "trl", "verl"]
Reader = Callable[[Sample], Json]

_MARKS: dict[str, Form] = {"solution_str": "verl", "completions": "trl", "completion_ids": "trl"}
_OUR_MARKS = {"samples", "outputs", "messages", "output_ids"}
TRL_CALL_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


def form_of(parameters: Sequence[inspect.Parameter], supplied: Collection[str]) -> Form:
    """A name marks no form if it is `supplied` by the data or `args`, or is optional beside one of ours."""
    has_ours = any(parameter.name in _OUR_MARKS for parameter in parameters)
    names = {p.name for p in parameters if p.default is p.empty or not has_ours} - {name.lower() for name in supplied}
    return next((form for mark, form in _MARKS.items() if mark in names), "ours")


def cell(sample: Sample, name: str) -> Json:
    columns = sample.prompt.record.columns
    found = columns.get(name, next((value for key, value in columns.items() if key.lower() == name.lower()), None))
    return copy.deepcopy(found)


def verl_answers(columns: Collection[str]) -> dict[str, Reader]:
    """verl's data keeps the answer inside the column `reward_model`."""
    lowered = {column.lower() for column in columns}
    names = ("ground_truth", "answer") if "reward_model" in lowered else ()
    return {name: _ground_truth for name in names if name not in lowered}


def _ground_truth(sample: Sample) -> Json:
    found = parsed(cell(sample, "reward_model"))
    if not isinstance(found, Mapping) or "ground_truth" not in found:
        raise ValueError("this record's `reward_model` holds no `ground_truth`")
    return found["ground_truth"]


def readers(form: Form, columns: Collection[str]) -> dict[str, Reader]:
    """What TRL or verl gives a function for each sample."""
    if form == "trl":
        return {"prompts": _trl_prompt, "completions": _trl_completion, "completion_ids": lambda s: list(s.output_ids)}
    lowered = {column.lower() for column in columns}
    return {
        "solution_str": lambda sample: sample.output,
        "extra_info": lambda sample: parsed(cell(sample, "extra_info")) or {},
        **{name: _ground_truth for name in verl_answers(columns) if name == "ground_truth"},
        **{name: _column(name) for name in ("data_source", "ground_truth") if name in lowered},
    }


def _column(name: str) -> Reader:
    return lambda sample: cell(sample, name)


def _trl_prompt(sample: Sample) -> str | list[Message]:
    record = sample.prompt.record
    if record.plain and not sample.turns:
        return sample.prompt.text
    return copy.deepcopy((record.answered("") if record.prefill else record).messages)


def _trl_completion(sample: Sample) -> str | list[Message]:
    return sample.output if sample.prompt.record.plain and not sample.turns else sample.completion


def call_each(call: Callable[[Sample], Json], samples: Sequence[Sample]) -> Json:
    """verl's functions take one sample at a time."""
    results = [call(sample) for sample in samples]
    return gathered(results) if any(map(inspect.isawaitable, results)) else results


@dataclass
class TrlCall:
    """What TRL gives a function once for a whole call. What it logs joins its scores, as in a dict result."""

    samples: Sequence[Sample]
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Json]] = field(default_factory=dict)

    @property
    def trainer_state(self) -> object:
        return self.samples[0].trainer_state

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: list[Json]) -> None:
        self.extras.setdefault(column, []).extend(plain(values))

    def completed(self, result: Json, nan_is_none: bool) -> Json:
        if inspect.isawaitable(result):
            return self._completed_later(result, nan_is_none)
        if not isinstance(result := plain(result), list | tuple):
            return result
        means = {name: sum(values) / len(values) for name, values in self.metrics.items()}
        rows = []
        for index, value in enumerate(map(plain, result)):
            extras = {name: values[index] for name, values in self.extras.items() if index < len(values)}
            value = None if nan_is_none and isinstance(value, float) and math.isnan(value) else value
            rows.append({**means, **extras, **(value if isinstance(value, Mapping) else {"score": value})})
        return rows

    async def _completed_later(self, result: Awaitable[Json], nan_is_none: bool) -> Json:
        return self.completed(await result, nan_is_none)
