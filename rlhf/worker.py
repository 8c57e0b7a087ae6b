"""A background thread that runs tasks in order."""

import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike `ThreadPoolExecutor`, it lets the process exit while a call hangs."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, work: Callable[[], T]) -> futures.Future[T]:
        self._queue.put((work, future := futures.Future[T]()))
        return future

    def close(self) -> None:
        """Stops the thread once the submitted tasks are done."""
        self._queue.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._queue.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except (SystemExit, StopIteration) as error:  # either would break an asyncio event loop
                    future.set_exception(RuntimeError(f"it raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)
            del work, future


def result_of(future: futures.Future[T], poll: Callable[[], None]) -> T:
    """Waits for the result. Meanwhile it calls `poll`, which may raise to end the wait."""
    while not futures.wait([future], 0.1).done:
        poll()
    return future.result()
