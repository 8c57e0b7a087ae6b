"""Runs a user's tools and environments beside the sampler, within a time limit."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class TimedOut(Exception):
    """Apart from `TimeoutError`, which the user's own code may raise."""


class Caller:
    """One for each episode. Its plain functions all run on one thread, as a database connection needs.

    `ThreadPoolExecutor` would keep the process from exiting while a call hangs.
    """

    def __init__(self, seconds: float, slots: asyncio.Semaphore) -> None:
        self.seconds, self._slots = seconds, slots
        self._queue: queue.SimpleQueue[tuple[Callable[[], object], Future[object]] | None] | None = None

    async def __call__(self, work: Callable[[], object]) -> object:
        """The result of `work`, awaited if need be. Waiting for a slot does not count against the limit."""
        async with self._slots:
            try:
                async with asyncio.timeout(self.seconds) as limit:
                    result = await asyncio.wrap_future(self._submit(work))
                    return await result if inspect.isawaitable(result) else result
            except SystemExit as error:
                raise RuntimeError(f"it called exit({error.code!r})") from error
            except TimeoutError:
                if not limit.expired():
                    raise
                self.close()  # nothing can stop a thread, so it is left behind
                raise TimedOut from None

    def close(self) -> None:
        if self._queue:
            self._queue.put(None)
        self._queue = None

    def _submit(self, work: Callable[[], object]) -> Future[object]:
        if not self._queue:
            self._queue = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[self._queue.get], name="episode", daemon=True).start()
        self._queue.put((work, future := Future[object]()))
        return future


def _serve(take: Callable[[], tuple[Callable[[], object], Future[object]] | None]) -> None:
    for work, future in iter(take, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except (SystemExit, StopIteration) as error:  # neither may cross into an event loop
                future.set_exception(RuntimeError(f"it raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)
