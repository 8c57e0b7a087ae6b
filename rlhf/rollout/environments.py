"""A user's environment class: ours, which has `step`, or TRL's, whose public methods are tools."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reward_models.contract import Sample, Turns, plain
from rlhf.config.schema import Config
from rlhf.errors import InputError, RunError, ToolkitError, brief, excerpt, raised, suggest
from rlhf.images import pictures
from rlhf.plugins import import_named
from rlhf.resources import lack_of_descriptors
from rlhf.rollout.calls import TimedOut
from rlhf.rollout.environment_pool import PoolEntry
from rlhf.rollout.observations import as_observation, has_images
from rlhf.rollout.tools import Tools, import_tools
from rlhf.types import Floats, Json, Message, Record, with_only_real_marks


class EnvironmentClass:
    """Validates the signatures of an environment class without instantiating it."""

    def __init__(
        self, reference: str, arguments: Mapping[str, Json], columns: Collection[str], given: Mapping[str, Json]
    ) -> None:
        self.kind, self.arguments = given.get(reference) or import_named(reference, "environment"), arguments
        self.name = getattr(self.kind, "__name__", reference)
        if not inspect.isclass(self.kind) or not callable(getattr(self.kind, "reset", None)):
            raise InputError(f"The environment `{reference}` should be a class with a method `reset`.")
        self.steps = hasattr(self.kind, "step")
        self.gives_rewards = self.steps or hasattr(self.kind, "get_reward")
        self._bind(self.kind, "cannot be made from `environment_args`", **arguments)
        if self.steps:
            self._bind(self._method("step"), "needs `step(self, reply)`", "reply")
        elif not self.tool_names and not self.gives_rewards:
            raise InputError(f"The environment `{self.name}` has no `step` and no other public method. Add one.")
        if hasattr(self.kind, "get_reward"):
            self._bind(self._method("get_reward"), "needs `get_reward(self)`")
        parameters = inspect.signature(self._method("reset")).parameters.values()
        self._named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._required = [p.name for p in parameters if p.name in self._named and p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        available = {"prompt", "images", *(column.lower() for column in columns)}
        for name in self._required:
            if name.lower() not in available:
                hint = suggest(name, available)
                raise InputError(f"`{self.name}.reset` needs `{name}`, which is not a column of the data. {hint}")

    @property
    def tool_names(self) -> list[str]:
        methods = (name for name, _ in inspect.getmembers(self.kind, inspect.isroutine) if not name.startswith("_"))
        return [] if self.steps else [name for name in methods if name not in ("reset", "get_reward")]

    @property
    def described_tools(self) -> Tools:
        """The tool methods, bound to a dummy instance. They give the schemas and must not be called."""
        return {name: self._method(name) for name in self.tool_names}

    def columns_for(self, record: Record) -> dict[str, Json]:
        prompt = record.messages if not (record.plain and self.steps) else record.opening
        offered = ({"prompt": prompt} if "prompt" in self._named or not self.steps else {}) | record.columns
        offered |= {"images": pictures(record.images)} if "images" in self._named and "images" not in offered else {}
        named = {name: value for name in self._named for key, value in offered.items() if key.lower() == name.lower()}
        others = {key: value for key, value in offered.items() if key.lower() not in map(str.lower, named)}
        return copy.deepcopy(dict.fromkeys(self._required) | named | (others if self._takes_all else {}))

    def _method(self, name: str) -> Callable[..., object]:
        found = inspect.getattr_static(self.kind, name)
        return found.__get__(object(), self.kind) if hasattr(found, "__get__") else found

    def _bind(self, function: Callable[..., object], complaint: str, /, *values: object, **named: object) -> None:
        try:
            inspect.signature(function).bind(*values, **named)
        except (TypeError, ValueError) as error:
            raise InputError(f"The environment `{self.name}` {complaint}: {error}.") from None


class Environment:
    """One episode's environment instance. An error in it is a bug for the user to fix, so it ends the run."""

    _is_closed = False

    def __init__(self, kind: EnvironmentClass, entry: PoolEntry, record: Record) -> None:
        self.kind, self.entry, self.caller, self.record = kind, entry, entry.caller, record

    @property
    def instance(self) -> Json:
        return self.entry.instance

    @property
    def tools(self) -> Tools:
        return {name: getattr(self.instance, name) for name in self.kind.tool_names}

    async def reset(self) -> Record:
        """Returns the prompt, with any text or images from the environment appended to its last user message."""
        record, kind = self.record, self.kind
        if self.instance is None:
            self.entry.instance = await self._call("__init__", partial(kind.kind, **copy.deepcopy(kind.arguments)))
        result = await self._call("reset", partial(self.instance.reset, **kind.columns_for(record)))
        if not (isinstance(result, str | None) or has_images(result)):
            raise self._error("reset", f"returned {excerpt(repr(result), 60)}; return text, an image or None")
        if not result:
            return record
        text = (added := as_observation(result))["content"]
        messages = copy.deepcopy(record.messages)
        last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
        is_separated = not kind.steps or not last["content"][-1:].strip() or text[0].isspace()
        if images := [*last.get("images", ()), *added.get("images", ())]:
            last["content"], text = (with_only_real_marks(each) for each in (last, added))
            last["images"] = images
        last["content"] += text if is_separated else "\n\n" + text
        return replace(record, messages=messages)

    async def step(self, reply: str) -> tuple[Message, float | None, bool]:
        result = await self._call("step", partial(self.instance.step, reply))
        if not isinstance(result, tuple | list) or len(result) != 3 or plain(result[2]) not in (True, False):
            raise self._error("step", f"returned {excerpt(repr(result), 60)}; return (observation, reward, done)")
        observation, reward, done = result
        if observation is None and not done:
            raise self._error("step", "returned no observation, though the episode goes on; return text")
        try:
            return as_observation(observation), self._number("step", reward), bool(done)
        except (ValueError, RecursionError) as error:
            raise self._error(
                "step", f"returned an observation that cannot be written as text ({brief(error)})"
            ) from None

    async def final_reward(self) -> float | None:
        if not hasattr(self.instance, "get_reward"):
            return None
        return self._number("get_reward", await self._call("get_reward", self.instance.get_reward))

    async def close(self) -> None:
        """In a TRL-style environment, a method called `close` is an ordinary tool, so it is not called here."""
        if self.kind.steps and hasattr(self.instance, "close") and not self._is_closed:
            self._is_closed = True
            await self._call("close", self.instance.close)

    async def _call(self, method: str, work: Callable[[], object]) -> object:
        try:
            return await self.caller(work)
        except TimedOut:
            raise self._error(method, f"passed `sampling.tool_timeout` ({self.caller.seconds:g} s)") from None
        except ToolkitError:
            raise
        except Exception as error:
            if lack_of_descriptors(error):  # any code may have leaked them
                raise
            raise self._error(method, raised(error)) from error

    def _number(self, method: str, value: object) -> float | None:
        if (value := plain(value)) is None or (isinstance(value, int | float) and math.isfinite(value)):
            return value
        raise self._error(method, f"gave the reward {excerpt(repr(value), 60)}; give a finite number or None")

    def _error(self, method: str, cause: str) -> RunError:
        return RunError(f"`{self.kind.name}.{method}` {cause}. The prompt: {excerpt(self.record.opening, 80)!r}.")


class EnvironmentScorer:
    """Puts each turn's reward on that turn's last token."""

    sees_ids = True

    def __call__(self, samples: Sequence[Sample]) -> list[Floats]:
        scores = [np.zeros(len(sample.output_ids)) for sample in samples]
        for row, turns in zip(scores, (sample.turns or Turns() for sample in samples), strict=True):
            for turn, reward in turns.rewards.items():
                row[sum(turns.lengths[: turn + 1]) - 1] = reward
        return scores


def import_own_code(
    config: Config, columns: Collection[str], given: Mapping[str, Json]
) -> tuple[Tools, EnvironmentClass | None]:
    tools, name = import_tools(config.tools, given), config.environment
    environment = EnvironmentClass(name, config.environment_args, columns, given) if name else None
    if twice := tools.keys() & set(environment.tool_names if environment else ()):
        raise InputError(f"`{min(twice)}` is both a tool and a method of the environment. Rename one.")
    return tools, environment
