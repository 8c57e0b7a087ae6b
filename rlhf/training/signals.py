"""Turns SIGTERM and Ctrl-C into a request that the loop honours where its state is whole."""

import os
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
        self._since, self._at_once, self._process = 0.0, False, os.getpid()

    def poll(self) -> None:
        if self.signal:
            raise Interrupted(f"Stopped by {self.signal}.")

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For a reward, which may run for longer than a launcher waits, and whose work can simply be dropped."""
        self._at_once = True
        try:
            self.poll()
            yield
        finally:
            self._at_once = False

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
        if os.getpid() != self._process:  # a worker that a reward forked, which must die as usual
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self.signal:
            self.signal, self._since = signal.Signals(number).name, time.monotonic()
            if self._at_once:
                self.poll()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt
