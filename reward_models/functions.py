"""A user's Python function as a scorer. It is given only the arguments that it names."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from reward_models.contract import Sample
from rlhf.config.schema import Reward
from rlhf.errors import InputError, suggest
from rlhf.plugins import import_named
from rlhf.types import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_PER_SAMPLE: dict[str, Callable[[Sample], Json]] = {
    "samples": lambda sample: sample.prompt.text + sample.output,
    "prompts": lambda sample: sample.prompt.text,
    "outputs": lambda sample: sample.output,
    "messages": lambda sample: sample.messages,
    "output_ids": lambda sample: list(sample.output_ids),
    "finished": lambda sample: sample.finished,
}


class FunctionScorer:
    def __init__(
        self,
        name: str,
        function: Callable[..., Json],
        tokenizer: "PreTrainedTokenizerFast | None",
        columns: Collection[str],
        args: Mapping[str, Json],
        append_eos: bool = False,
    ) -> None:
        self.function, self.fixed = function, {"tokenizer": tokenizer, **args}
        self.ending = (tokenizer.eos_token or "") if append_eos and tokenizer is not None else ""
        target = function.forward if hasattr(function, "named_parameters") else function  # type: ignore[attr-defined]
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            raise InputError(f"The reward `{name}` has no signature to inspect. Wrap it in a function.") from None
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        available = [*_PER_SAMPLE, *self.fixed, *sorted(columns)]
        lowered = {column.lower() for column in columns}
        self.wanted = [p.name for p in named if p.name in available or p.name.lower() in lowered]
        if missing := [p.name for p in named if p.name not in self.wanted and p.default is p.empty]:
            hint = suggest(missing[0], available)
            raise InputError(
                f"The reward `{name}` needs {', '.join(f'`{argument}`' for argument in missing)}, which is neither a "
                f"built-in argument nor a column of the data. Available: {', '.join(available)}. "
                + (hint if hint.startswith("Did") else "Add the column, give it under `args`, or remove the parameter.")
            )
        if unused := [key for key in args if key not in self.wanted and not takes_anything]:
            raise InputError(
                f"The reward `{name}` takes no `{unused[0]}`. {suggest(unused[0], [p.name for p in named])}"
            )
        self.sees_ids = "output_ids" in self.wanted
        self.positional = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        if takes_anything:
            taken = {argument.lower() for argument in self.wanted}
            self.wanted += [argument for argument in available if argument.lower() not in taken]
        if not set(self.wanted) - set(self.fixed):
            raise InputError(f"The reward `{name}` takes nothing to score. Name any of: {', '.join(available)}.")

    def __call__(self, samples: Sequence[Sample]) -> Json:
        arguments = {name: self._argument(name, samples) for name in self.wanted}
        return self.function(*[arguments.pop(p.name, p.default) for p in self.positional], **arguments)

    def _argument(self, name: str, samples: Sequence[Sample]) -> Json:
        if name in self.fixed:
            return self.fixed[name]
        if name in ("samples", "outputs"):
            return [_PER_SAMPLE[name](sample) + self.ending * sample.finished for sample in samples]
        if name in _PER_SAMPLE:
            return [_PER_SAMPLE[name](sample) for sample in samples]
        return [copy.deepcopy(_cell(sample.prompt.record.columns, name)) for sample in samples]


def _cell(columns: dict[str, Json], name: str) -> Json:
    return columns.get(name, next((value for key, value in columns.items() if key.lower() == name.lower()), None))


def import_function(reference: str, given: Mapping[str, Callable[..., Json]] = {}) -> Callable[..., Json]:
    """`given` holds functions that were passed in Python, under the names that stand for them."""
    if reference in given:
        return given[reference]
    found = import_named(reference, "reward function")
    if not callable(found) or inspect.isclass(found) or inspect.iscoroutinefunction(found):
        raise InputError(f"The reward function `{reference}` should be a plain function or a callable object.")
    return found


def reward_names(specs: Sequence[Reward]) -> list[str]:
    names: list[str] = []
    for spec in specs:
        source = Path((spec.function or "").rpartition(":")[2] or spec.model or spec.triton or "")
        name = spec.name or (source.parent.name if source.name == "model" else "") or source.name
        names.append(name if name not in names else f"{name}_{len(names) + 1}")
    return names
