"""A user's Python function as a scorer. It is given only the arguments that it names."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from reward_models import forms
from reward_models.contract import RewardContext, Sample
from reward_models.event_loop import gathered
from rlhf.config.rewards.function import FunctionReward
from rlhf.errors import InputError, suggest
from rlhf.images import pictures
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
# These are passed only if the function requires them and no column has that name.
_ON_REQUEST: dict[str, forms.Reader] = {
    "prompt_ids": lambda sample: list(sample.prompt.ids),
    "in_reasoning": lambda sample: sample.prompt.opens_reasoning,
    "images": lambda sample: pictures(sample.images),
    **_PER_SAMPLE,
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
        environments: bool = False,
    ) -> None:
        """`environments` says whether each sample comes with its own environment."""
        self.function, self.fixed = function, {"tokenizer": tokenizer, **args}
        self.eos = (tokenizer.eos_token or "") if append_eos and tokenizer is not None else ""
        target = function.forward if hasattr(function, "named_parameters") else function  # type: ignore[attr-defined]
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            raise InputError(f"The reward `{name}` has no signature to inspect. Wrap it in a function.") from None
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.form = forms.form_of(named, [*columns, *args])
        own = _PER_SAMPLE if self.form == "ours" else forms.readers(self.form, columns)
        own = own | ({"environments": lambda sample: sample.turns and sample.turns.environment} if environments else {})
        lowered = {column.lower() for column in columns}
        required = {p.name for p in named if p.default is p.empty and p.name.lower() not in lowered}
        # A parameter keeps its default, unless it names a column, or is `in_reasoning` or `images`.
        optional = {p.name for p in named if p.name in lowered or p.name in ("in_reasoning", "images")}
        answers = {key: read for key, read in forms.verl_answers(columns).items() if key in required | optional}
        asked = required | (optional - lowered - {*args})
        self.readers = {key: read for key, read in _ON_REQUEST.items() if key in asked} | answers | own
        self.per_call = [key for key in forms.TRL_CALL_ARGUMENTS if self.form == "trl" or key in required]
        available = list(dict.fromkeys([*self.readers, *self.per_call, *self.fixed, *sorted(columns)]))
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
        self.sees_ids = bool({"output_ids", "completion_ids"} & self.readers.keys() & {*self.wanted})
        self.positional = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        if takes_anything:
            taken = {argument.lower() for argument in self.wanted}
            offered = [*own, *args] if self.form.startswith("verl") else available
            self.wanted += [argument for argument in offered if argument.lower() not in taken]
        if not set(self.wanted) - {*self.fixed, *self.per_call}:
            raise InputError(f"The reward `{name}` takes nothing to score. Name any of: {', '.join(available)}.")

    def __call__(self, samples: Sequence[Sample]) -> Json:
        if self.form != "ours":
            samples = [replace(sample, output=sample.output + self._ending(sample)) for sample in samples]
        call = forms.TrlCall(samples)
        if self.form == "verl":  # its functions take one sample at a time
            results = [self._call(call, partial(self._value, sample=sample)) for sample in samples]
            return gathered(results) if any(map(inspect.isawaitable, results)) else results
        result = self._call(call, lambda name: [self._value(name, sample) for sample in samples])
        return call.completed(result, nan_is_none=self.form == "trl") if self.per_call else result

    def _call(self, call: forms.TrlCall, read: Callable[[str], object]) -> Json:
        per_call = {name: getattr(call, name) for name in self.per_call} | self.fixed
        arguments = {name: per_call[name] if name in per_call else read(name) for name in self.wanted}
        return self.function(*[arguments.pop(p.name, p.default) for p in self.positional], **arguments)

    def _ending(self, sample: Sample) -> str:
        return self.eos if sample.finished else ""

    def _value(self, name: str, sample: Sample) -> object:
        if self.form == "ours" and name in ("samples", "outputs"):
            return _PER_SAMPLE[name](sample) + self._ending(sample)
        return self.readers[name](sample) if name in self.readers else forms.cell(sample, name)


def from_settings(settings: FunctionReward, context: RewardContext) -> FunctionScorer:
    function, tokenizer = import_function(settings.function, context.functions), context.chat.tokenizer
    environments = context.has_environment and not settings.runs_on_main
    return FunctionScorer(
        context.name, function, tokenizer, context.columns, settings.args, settings.append_eos, environments
    )


def import_function(reference: str, given: Mapping[str, Callable[..., Json]] = {}) -> Callable[..., Json]:
    """`given` maps placeholder names to the functions that were passed in Python."""
    if reference in given:
        return given[reference]
    found = import_named(reference, "reward function")
    if not callable(found) or inspect.isclass(found):
        raise InputError(f"The reward function `{reference}` should be a function or a callable object.")
    return found
