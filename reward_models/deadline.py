"""A time limit for user code. The code stays on the calling thread, because it may use signals of its own."""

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
    """The time limit was exceeded. This is not an `Exception`, so a user's `except Exception` cannot swallow it."""


class Abandonable:
    """Runs calls on a separate thread, and abandons that thread if a call times out.

    Signals only reach the main thread, so elsewhere nothing could interrupt a call that sleeps.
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
def time_limit(seconds: float, hang_message: str | None, extra_grace: float = 0) -> Iterator[None]:
    """Raises `Overdue` in the block. If native code blocks that, prints any `hang_message` and exits with status 1.

    The block may hold the GIL throughout, so nothing here relies on another Python thread getting to run.
    """
    thread, done, fired = threading.get_ident(), threading.Event(), threading.Event()
    # Only a signal reaches a thread that sleeps, waits on a socket or matches a regular expression.
    by_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGUSR2")
    kill_after = min(seconds + _GRACE_SECONDS + extra_grace, threading.TIMEOUT_MAX / 2)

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
            timer = threading.Timer(min(seconds, kill_after), interrupt)
            timer.start()
            stack.callback(timer.join)
            stack.callback(timer.cancel)
        if hang_message:
            # This timer is a C thread. It can print only a traceback, so the watchdog prints the message first.
            faulthandler.dump_traceback_later(
                kill_after + 1, exit=True, file=stack.enter_context(open(os.devnull, "w"))
            )
            stack.callback(faulthandler.cancel_dump_traceback_later)
        message = f"error: {redact(hang_message)} It could not be interrupted.\n" if hang_message else ""
        stack.enter_context(_watchdog(signal.SIGUSR2 if by_signal else 0, seconds, message, kill_after))
        try:
            yield
        finally:
            done.set()
    if fired.is_set():  # a bare `except` swallowed the timeout, so the block's result cannot be trusted
        raise Overdue


@contextmanager
def _watchdog(number: int, signal_after: float, message: str, print_after: float) -> Iterator[None]:
    arguments = map(str, (os.getpid(), int(number), signal_after, print_after))
    # In a session of its own, it does not get the terminal's Ctrl-C.
    with subprocess.Popen(
        [sys.executable, "-IS", _WATCHDOG, *arguments], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as process:
        try:
            assert process.stdin
            process.stdin.write(message.encode(errors="replace"))
            process.stdin.close()
            yield
        finally:
            process.kill()
