"""Runs sampling or scoring on a background thread while training continues."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from rlhf.errors import Interrupted
from rlhf.worker import Worker
from rlhf.world import World

T = TypeVar("T")

Work = Callable[[World, Callable[[], None]], T]  # takes the world, and a function that raises if the work should stop


class BackgroundExecutor:
    """Every rank runs the same work in the same order, even cancelled work, so their collectives stay in sync."""

    def __init__(self, name: str, world: World, timeout: float) -> None:
        self.name, self.world = name, world.twin(timeout)
        self.idle_seconds = 0.0  # how long it was idle before the latest work
        self._worker: Worker | None = None

    def submit(self, work: Work[T]) -> futures.Future[T]:
        if not self._worker:
            self._worker, self._dropped, self._free_since = Worker(self.name), threading.Event(), time.perf_counter()
        dropped = self._dropped

        def poll() -> None:
            if dropped.is_set():
                raise Interrupted("The rollouts in flight were dropped.")

        def run() -> T:
            self.idle_seconds = time.perf_counter() - self._free_since
            try:
                self.world.backend.adopt_thread()
                self.world.each(poll)
                return work(self.world, poll)
            finally:
                self._free_since = time.perf_counter()

        return self._worker.submit(run)

    def drain(self) -> None:
        if self._worker:
            self._worker.submit(lambda: None).result()

    def drop_work(self, seconds: float | None) -> None:
        """Cancels all work, and waits up to `seconds` for it to end."""
        if worker := self._worker:
            self._dropped.set()
            futures.wait([worker.submit(lambda: None)], seconds)
            worker.close()
        self._worker = None
