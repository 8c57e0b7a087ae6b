"""The event loop on which `async` rewards, tools and environments run.

There is one loop per process, since clients and locks that a user keeps between calls are tied to their loop. It has
its own thread, since a notebook already runs a loop on the main one.
"""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from reward_models.deadline import Overdue

T = TypeVar("T")


@contextmanager
def started(work: Awaitable[object], seconds: float | None = None) -> Iterator[Callable[[], object]]:
    """Yields a function that waits for the value of `work`, which is cancelled on exit."""
    future = asyncio.run_coroutine_threadsafe(_within(seconds, work), user_loop())
    try:
        yield future.result
    finally:
        future.cancel()


def awaited(result: object) -> object:
    if not inspect.isawaitable(result):
        return result
    with started(result) as wait:
        return wait()


async def gathered(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _within(seconds: float | None, work: Awaitable[object]) -> object:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await work
    finally:
        if limit.expired():
            raise Overdue


@functools.cache
def user_loop() -> asyncio.AbstractEventLoop:
    return new_loop("async rewards")


def new_loop(name: str) -> asyncio.AbstractEventLoop:
    """Returns an event loop that runs on a thread of its own for as long as the process does."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit):  # a user's code called sys.exit, and its caller still has to get that error
                loop.run_forever()

    threading.Thread(target=serve, name=name, daemon=True).start()
    return loop
