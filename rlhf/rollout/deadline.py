"""A time limit for users' code, which stays on the calling thread because it may use signals of its own."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.errors import redact

_GRACE_SECONDS = 15


class Overdue(BaseException):
    """Not an `Exception`, so that a user's `except Exception` does not swallow it."""


@contextmanager
def time_limit(seconds: float, last_words: str | None) -> Iterator[None]:
    """Raises `Overdue` in the block. If native code never lets it, prints any `last_words` and exits."""
    thread, done = threading.get_ident(), threading.Event()
    # Only a signal wakes a thread that sleeps or waits on a socket.
    by_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill")

    def on_signal(*_: Any) -> None:
        if not done.is_set():
            raise Overdue

    def watch() -> None:
        if done.wait(seconds):
            return
        if by_signal:
            signal.pthread_kill(thread, signal.SIGUSR2)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))
        if last_words and not done.wait(_GRACE_SECONDS):
            print(f"error: {redact(last_words)} It could not be interrupted.", file=sys.stderr, flush=True)
            os._exit(1)

    previous = signal.signal(signal.SIGUSR2, on_signal) if by_signal else None
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        done.set()
        watcher.join()
        if by_signal:
            signal.signal(signal.SIGUSR2, previous)
