"""An agent that is a Python function, plain or `async`."""

import asyncio
import ctypes
import functools
import inspect
import logging
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

from reward_models.event_loop import new_loop
from rlhf.data.parsing.layouts import PROMPT_NAMES
from rlhf.errors import InputError, brief, suggest
from rlhf.resources import lack_of_descriptors
from rlhf.rollout.agents.base import Agent, AgentFailed, Task
from rlhf.types import Json
from rlhf.worker import Worker

log = logging.getLogger(__name__)

_BLOCKED_SECONDS, _SLOW_SECONDS = 1.0, 15.0
_BLOCKING = (
    "by a call that blocks, such as `time.sleep` or a plain client's. Await its calls, or make it a plain `def`."
)


class FunctionAgent(Agent):
    """A plain function gets a thread for each rollout. `async` ones share an event loop, as their clients expect."""

    code: Callable[..., Json]
    _has_warned = False

    def __init__(self, name: str, function: Callable[..., Json], columns: Collection[str]) -> None:
        self.code = function
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"The agent `{name}` should be a function.")
        parameters = inspect.signature(function).parameters.values()
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        available = ["base_url", "api_key", "model", "messages", "tools", "images", *PROMPT_NAMES, *sorted(columns)]
        for parameter in self._named:
            if parameter.default is parameter.empty and parameter.name.lower() not in map(str.lower, available):
                raise InputError(
                    f"The agent `{name}` needs `{parameter.name}`, which is neither a built-in argument nor a column "
                    f"of the data. {suggest(parameter.name, available)}"
                )
        if not (self._takes_all or {"base_url", "api_key"} <= {parameter.name for parameter in self._named}):
            raise InputError(f"The agent `{name}` must take `base_url` and `api_key`, and give them to its client.")

    async def run(self, task: Task) -> Json:
        positional, named = self._arguments(task)

        def call() -> Json:
            with self._failing_alone():
                return self.code(*positional, **named)

        async def finish(work: Awaitable[Json]) -> Json:
            with self._failing_alone():
                return await work

        if not inspect.isawaitable(result := await _on_own_thread(call)):
            return result
        if task.is_isolated:
            return await _on_own_thread(lambda: asyncio.run(finish(result)))
        loop = _shared_loop()
        task.was_held_up = lambda: _is_blocked(loop)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish(result), loop))

    @asynccontextmanager
    async def batch(self, base_url: str) -> AsyncIterator[None]:
        async def watch() -> None:
            while await _answers(_shared_loop(), _SLOW_SECONDS):
                await asyncio.sleep(1)
            self._has_warned = True
            log.warning("An `async` agent has held up the others for %g seconds, %s", _SLOW_SECONDS, _BLOCKING)

        watcher = None if self._has_warned else asyncio.create_task(watch())
        try:
            yield
        finally:
            if watcher:
                watcher.cancel()

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # an exit or a cancellation would pass for the run's own
            if lack_of_descriptors(error):  # every other rollout would fail too, and so would the run's own files
                raise
            # The agent's own line says more than one deep in its framework.
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            own = [f" ({each.filename}, line {each.lineno})" for each in frames if each.filename == frames[0].filename]
            raise AgentFailed(f"it raised {brief(error)}{''.join(own[-1:])}") from error

    def _arguments(self, task: Task) -> tuple[list[Json], dict[str, Json]]:
        offered = task.values | {"base_url": task.base_url, "api_key": task.api_key}
        by_name = {p.name: offered["prompt"] for p in self._named if p.name in PROMPT_NAMES and p.default is p.empty}
        by_name |= {key.lower(): value for key, value in offered.items()}
        defaults = {p.name: None if p.default is p.empty else p.default for p in self._named}
        named = {name: by_name.get(name.lower(), default) for name, default in defaults.items()}
        if self._takes_all:
            named |= {key: value for key, value in offered.items() if key.lower() not in map(str.lower, defaults)}
        return [named.pop(p.name) for p in self._named if p.kind is p.POSITIONAL_ONLY], named


@functools.cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """It outlives a run, since clients that a module keeps are tied to it. Rewards have another loop."""
    return new_loop("agents")


async def _answers(loop: asyncio.AbstractEventLoop, seconds: float) -> bool:
    ping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))
    return bool((await asyncio.wait([ping], timeout=seconds))[0])


async def _is_blocked(loop: asyncio.AbstractEventLoop) -> bool:
    """If so, later rollouts get a new loop."""
    if await _answers(loop, _BLOCKED_SECONDS):
        return False
    if loop is _shared_loop():
        _shared_loop.cache_clear()
        log.warning("Rollouts start again on threads of their own, since an agent held up the others, %s", _BLOCKING)
    return True


async def _on_own_thread(work: Callable[[], Json]) -> Json:
    lock, threads = threading.Lock(), list[int]()

    def marked() -> Json:
        threads.append(threading.get_ident())
        try:
            return work()
        finally:
            with lock:
                threads.clear()

    with closing(Worker("agent")) as worker:
        try:
            return await asyncio.wrap_future(worker.submit(marked))
        finally:
            with lock:
                # A thread cannot be killed, but a loop that was left to spin would slow the rest of the run.
                for thread in threads:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
