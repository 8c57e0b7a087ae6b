"""The supported signatures of reward functions: ours, TRL's and verl's. Parameter names identify which is used."""

import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from reward_models.contract import Sample, TrainerState, plain
from rlhf.data.readers.cells import is_empty, parsed
from rlhf.types import Json, Message

Form = Literal["ours", "trl", "verl", "verl batch"]
Reader = Callable[[Sample], Json]

_FORM_BY_PARAMETER: dict[str, Form] = {
    "solution_str": "verl",
    "solution_strs": "verl batch",
    "completions": "trl",
    "completion_ids": "trl",
}
_OUR_PARAMETERS = {"samples", "outputs", "messages", "output_ids"}
TRL_CALL_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


def form_of(parameters: Sequence[inspect.Parameter], supplied: Collection[str]) -> Form:
    """Ignores parameters that the data or `args` supplies, and optional ones if the function also has one of ours."""
    has_ours = any(parameter.name in _OUR_PARAMETERS for parameter in parameters)
    names = {p.name for p in parameters if p.default is p.empty or not has_ours} - {name.lower() for name in supplied}
    return next((form for name, form in _FORM_BY_PARAMETER.items() if name in names), "ours")


def cell(sample: Sample, name: str) -> Json:
    columns = sample.prompt.record.columns
    found = columns.get(name, next((value for key, value in columns.items() if key.lower() == name.lower()), None))
    return copy.deepcopy(found)


def verl_answers(columns: Collection[str]) -> dict[str, Reader]:
    """verl's data keeps the answer inside the column `reward_model`."""
    names = ("ground_truth", "answer") if "reward_model" in map(str.lower, columns) else ()
    return {name: partial(_ground_truth, name) for name in names}


def _ground_truth(name: str, sample: Sample) -> Json:
    """A column called `name` takes precedence over `reward_model`."""
    if not is_empty(own := cell(sample, name)) or is_empty(found := parsed(cell(sample, "reward_model"))):
        return own
    if not isinstance(found, Mapping) or "ground_truth" not in found:
        raise ValueError("this record's `reward_model` holds no `ground_truth`")
    return found["ground_truth"]


def readers(form: Form, columns: Collection[str]) -> dict[str, Reader]:
    """Returns a reader for each per-sample argument that TRL or verl passes to a function."""
    if form == "trl":
        return {"prompts": _trl_prompt, "completions": _trl_completion, "completion_ids": lambda s: list(s.output_ids)}
    if form == "verl batch":
        return {f"{name}s": read for name, read in readers("verl", columns).items()}
    lowered = {column.lower() for column in columns}
    return {
        "solution_str": _verl_solution,
        "extra_info": _verl_extra_info,
        **{name: partial(cell, name=name) for name in ("data_source", "ground_truth") if name in lowered},
        **{name: read for name, read in verl_answers(columns).items() if name == "ground_truth"},
    }


def _verl_solution(sample: Sample) -> str:
    return "\n".join([*(sample.turns.texts[:-1] if sample.turns else ()), sample.output])


def _verl_extra_info(sample: Sample) -> Json:
    """verl's `num_turns` counts the prompt, each policy turn, and each observation between them."""
    info = parsed(cell(sample, "extra_info")) or {}
    return info | {"num_turns": 2 * len(sample.turns.lengths)} if sample.turns and isinstance(info, dict) else info


def _trl_prompt(sample: Sample) -> str | list[Message]:
    record = sample.prompt.record
    if _is_plain(sample):
        return sample.prompt.text
    return copy.deepcopy((record.answered("") if record.prefill else record).messages)


def _trl_completion(sample: Sample) -> str | list[Message]:
    return sample.output if _is_plain(sample) else sample.completion


def _is_plain(sample: Sample) -> bool:
    """A function gets strings only if all of the run's prompts are strings."""
    record = sample.prompt.record
    return record.plain and not (record.among_conversations or sample.turns)


@dataclass
class TrlCall:
    """The per-call arguments that TRL passes to a function. Logged values are merged into its dict results."""

    samples: Sequence[Sample]
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Json]] = field(default_factory=dict)

    @property
    def trainer_state(self) -> TrainerState:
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
