"""The functions that a policy may call. A failed call is reported to the policy, and counted."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

from reward_models.sandbox import CONCURRENCY, check_sandbox, run_python
from rlhf.errors import InputError, brief
from rlhf.plugins import import_named
from rlhf.resources import lack_of_descriptors
from rlhf.rollout.calls import Caller, TimedOut
from rlhf.rollout.observations import as_observation
from rlhf.types import Function, Json, Message

Tools = dict[str, Callable[..., object]]

FAULTS = ("malformed", "unknown", "errors", "timeouts")
_sandboxes = asyncio.Semaphore(CONCURRENCY)  # waiting for a free one must not count against a call's time limit


def import_tools(references: Sequence[str], given: Mapping[str, Callable[..., object]]) -> Tools:
    tools: Tools = {}
    for reference in references:
        tool = given.get(reference) or import_named(reference, "tool")
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise InputError(f"The tool `{reference}` should be a function. Wrap it in one.")
        if tool.__name__ in tools:
            raise InputError(f"Two tools are called `{tool.__name__}`, so no call could tell them apart. Rename one.")
        if tool is run_python:
            check_sandbox()
        tools[tool.__name__] = tool
    return tools


def schema_of(tool: Callable[..., object]) -> Json:
    from transformers.utils import get_json_schema

    try:
        if any(
            p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in inspect.signature(tool).parameters.values()
        ):
            raise TypeError("a call gives each argument by its name")
        return get_json_schema(tool)
    except Exception as error:  # transformers has exceptions of its own for hints and docstrings
        raise InputError(
            f"The tool `{tool.__name__}` cannot be described to the model ({brief(error)}). Give each argument a type "
            "hint, and a line under `Args:` in the docstring."
        ) from None


async def answer(call: Function, tools: Tools, caller: Caller) -> tuple[Message, str | None]:
    """Runs a call. Returns what the policy reads, and which of `FAULTS` occurred, if any."""
    name = call["name"]
    if name not in tools:
        return _error(f"there is no tool `{name}`. The tools are: {', '.join(tools)}."), "unknown"
    try:
        inspect.signature(tools[name]).bind(**call["arguments"])
    except TypeError as error:
        return _error(f"`{name}` cannot take these arguments: {error}."), "malformed"
    try:
        async with _sandboxes if tools[name] is run_python else nullcontext():
            return as_observation(await caller(partial(tools[name], **call["arguments"]))), None
    except TimedOut:
        return _error(f"`{name}` gave no answer in {caller.seconds:g} seconds."), "timeouts"
    except Exception as error:
        if lack_of_descriptors(error):  # every later call would fail too, and so would the run's own files
            raise
        return _error(brief(error)), "errors"


def _error(cause: str) -> Message:
    return Message(content=f"Error: {cause}")
