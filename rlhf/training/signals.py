"""Turns SIGTERM and Ctrl-C into a stop request, which the loop honours at a point where its state is consistent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from rlhf.config import launcher
from rlhf.errors import Interrupted

_ECHO_SECONDS = 2  # a launcher passes on the Ctrl-C that its ranks already got from the terminal
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_forking = threading.local()


class StopRequest:
    def __init__(self) -> None:
        self.signal: str | None = None
        self._since, self._at_once = 0.0, False

    def poll(self) -> None:
        if self.signal:
            raise Interrupted(f"Stopped by {self.signal}.")

    def run_interruptibly(self, work: Callable[[], object]) -> object:
        """Lets a signal stop `work` at once. A reward may outlast a launcher's patience, and is safe to abandon."""
        self._at_once = True
        try:
            self.poll()
            return work()
        finally:
            self._at_once = False

    def listening(self) -> AbstractContextManager[None]:
        return _handling(_STOP_SIGNALS, self._on_signal)

    def _on_signal(self, number: int) -> None:
        if not self.signal:
            self.signal, self._since = signal.Signals(number).name, time.monotonic()
            if self._at_once:
                self.poll()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt


class Terminated(KeyboardInterrupt):
    """Raised for SIGTERM outside the training loop."""


def sigterm_as_ctrl_c() -> AbstractContextManager[None]:
    """Applies only to a single rank. With several, SIGTERM means that another has failed and will report the error."""

    def interrupt(_: int) -> None:
        raise Terminated

    return _handling([signal.SIGTERM] if launcher.ranks() == 1 else [], interrupt)


@dataclass
class _Handler:
    """Wraps our handlers, so that they can be distinguished from the user's by type."""

    handle: Callable[[int], None]

    def __call__(self, number: int, _: object) -> None:
        self.handle(number)


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, _Handler(handler)) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _before_fork() -> None:
    """Blocks our signals, since Python drops one that reaches a child which is still starting."""
    _forking.ours = {number for number in _STOP_SIGNALS if isinstance(signal.getsignal(number), _Handler)}
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _forking.ours)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Restores the default handlers. With a Python handler, a reward's forked worker would not die while in C code."""
    for number in _forking.ours:
        signal.signal(number, signal.SIG_DFL)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
