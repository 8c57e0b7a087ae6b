"""A time limit for users' code, which stays on the calling thread because it may use signals of its own."""

import contextvars
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from rlhf.redaction import redact
from rlhf.worker import Worker, result_of

_GRACE_SECONDS = 15
_WATCHDOG = Path(__file__).with_name("watchdog.py")


class Overdue(BaseException):
    """Not an `Exception`, so that a user's `except Exception` does not swallow it."""


class Abandonable:
    """Makes calls on a thread of their own, which is left behind if one is overdue.

    Off the main thread no signal arrives, so nothing else could end the wait for a call that sleeps.
    """

    def __init__(self, prepare_thread: Callable[[], None]) -> None:
        self._prepare_thread = prepare_thread
        self._worker: Worker | None = None

    def __call__(self, work: Callable[[], object]) -> object:
        if not self._worker:
            self._worker = Worker("reward")
            self._worker.submit(self._prepare_thread)
            self._close = weakref.finalize(self, self._worker.close)
        try:
            return result_of(self._worker.submit(partial(contextvars.copy_context().run, work)), lambda: None)
        except Overdue:
            self._close()
            self._worker = None
            raise


@contextmanager
def time_limit(seconds: float, last_words: str | None, extra_grace: float = 0) -> Iterator[None]:
    """Raises `Overdue` in the block. If native code never lets it, prints any `last_words` and exits with status 1.

    The block may hold the interpreter lock throughout, so nothing here relies on another Python thread getting to run.
    """
    thread, done, fired = threading.get_ident(), threading.Event(), threading.Event()
    # Only a signal reaches a thread that sleeps, waits on a socket or matches a regular expression.
    by_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGUSR2")
    last_moment = min(seconds + _GRACE_SECONDS + extra_grace, threading.TIMEOUT_MAX / 2)

    def interrupt(*_: object) -> None:
        if not done.is_set():
            fired.set()
            if by_signal:
                raise Overdue
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))

    with ExitStack() as stack:
        if by_signal:
            stack.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, interrupt))
        else:
            timer = threading.Timer(min(seconds, last_moment), interrupt)
            timer.start()
            stack.callback(timer.join)
            stack.callback(timer.cancel)
        if last_words:
            # This timer is a C thread. It has no words of its own but a traceback, so the watchdog speaks first.
            faulthandler.dump_traceback_later(
                last_moment + 1, exit=True, file=stack.enter_context(open(os.devnull, "w"))
            )
            stack.callback(faulthandler.cancel_dump_traceback_later)
        words = f"error: {redact(last_words)} It could not be interrupted.\n" if last_words else ""
        stack.enter_context(_watchdog(signal.SIGUSR2 if by_signal else 0, seconds, words, last_moment))
        try:
            yield
        finally:
            done.set()
    if fired.is_set():  # a bare `except` swallowed it, and what the block made of that is not to be trusted
        raise Overdue


@contextmanager
def _watchdog(number: int, signal_after: float, words: str, speak_after: float) -> Iterator[None]:
    arguments = map(str, (os.getpid(), int(number), signal_after, speak_after))
    # In a session of its own, it does not get the terminal's Ctrl-C.
    with subprocess.Popen(
        [sys.executable, "-IS", _WATCHDOG, *arguments], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as process:
        try:
            assert process.stdin
            process.stdin.write(words.encode(errors="replace"))
            process.stdin.close()
            yield
        finally:
            process.kill()
