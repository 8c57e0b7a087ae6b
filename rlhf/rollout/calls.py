"""Runs a user's tools and environments beside the sampler, within a time limit."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import TypeVar

from reward_models.event_loop import user_loop
from rlhf.errors import RunError
from rlhf.worker import Worker, result_of

T = TypeVar("T")


class TimedOut(Exception):
    """This is separate from `TimeoutError`, which the user's own code may raise."""


class Caller:
    """Runs one episode's calls. Synchronous ones all share a thread, as a database connection requires."""

    def __init__(self, seconds: float, slots: asyncio.Semaphore) -> None:
        self.seconds, self._slots, self.has_timed_out = seconds, slots, False
        self._worker: Worker | None = None

    async def __call__(self, work: Callable[[], object]) -> object:
        """Returns the result of `work`, awaited if needed. Waiting for a slot does not count against the limit."""
        async with self._slots:
            self._worker = self._worker or Worker("episode")
            try:
                async with asyncio.timeout(self.seconds) as limit:
                    result = await asyncio.wrap_future(self._worker.submit(work))
                    return await result if inspect.isawaitable(result) else result
            except SystemExit as error:
                raise RuntimeError(f"it called exit({error.code!r})") from error
            except asyncio.CancelledError as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                raise RuntimeError("something that it awaited was cancelled") from error
            except TimeoutError:
                if not limit.expired():
                    raise
                self.has_timed_out = True
                self.close()  # a thread cannot be killed, so it is abandoned
                raise TimedOut from None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


def run_to_end(work: Coroutine[None, None, T], poll: Callable[[], None] = lambda: None) -> T:
    future = asyncio.run_coroutine_threadsafe(work, user_loop())
    try:
        return result_of(future, poll)
    finally:
        future.cancel()


def run_best_effort(work: Coroutine[None, None, object], seconds: float) -> None:
    """Runs cleanup for at most `seconds`, ignoring errors, even if the event loop is blocked."""
    futures.wait([future := asyncio.run_coroutine_threadsafe(work, user_loop())], seconds)
    future.cancel()


def with_loop_watchdog(poll: Callable[[], None], seconds: float) -> Callable[[], None]:
    """Wraps `poll` to raise if the event loop is blocked for `seconds`, since its own timeouts then cannot fire."""
    answered, asked = threading.Event(), 0.0
    answered.set()

    def watch() -> None:
        nonlocal asked
        poll()
        if answered.is_set():
            answered.clear()
            asked = time.monotonic()
            user_loop().call_soon_threadsafe(answered.set)
        elif time.monotonic() - asked > seconds + 1 and not answered.wait(1):
            raise RunError(
                f"An `async` tool, environment or reward has held up all the others for over `sampling.tool_timeout` "
                f"({seconds:g} s), by a call that blocks, such as `requests.post` or `time.sleep`. Await its calls, or "
                "make it a plain `def`."
            )

    return watch
