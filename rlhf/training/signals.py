"""Turns SIGTERM and Ctrl-C into a request that the loop honours where its state is whole."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.errors import Interrupted

_ECHO_SECONDS = 2  # a launcher passes on the Ctrl-C that its ranks already got from the terminal


class StopRequest:
    def __init__(self) -> None:
        self.signal: str | None = None
        self._since = 0.0

    def poll(self) -> None:
        if self.signal:
            raise Interrupted(f"Stopped by {self.signal}.")

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        if not self.signal:
            self.signal, self._since = signal.Signals(number).name, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
