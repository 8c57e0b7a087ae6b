"""Notices a reward that sets a signal handler off the main thread.

That raises, and graders often catch every exception and give 0. A trial call may not reach that line, so every call is
watched.
"""

import _signal
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A task that is started from a context inherits it, so this follows an `async` reward to its own thread.
_failures: ContextVar[list[int] | None] = ContextVar("failed_signals", default=None)


@contextmanager
def noting_failed_signals(failures: list[int] | None = None) -> Iterator[list[int]]:
    """Gives a list, to which each signal whose handler could not be set is added."""
    _watch()
    token = _failures.set(failures := [] if failures is None else failures)
    try:
        yield failures
    finally:
        _failures.reset(token)


@functools.cache
def _watch() -> None:
    """`signal.signal` looks this function up at each call, so it is reached however the user imported that."""
    set_handler = _signal.signal

    def watched(number: int, handler: object) -> object:
        try:
            return set_handler(number, handler)
        except ValueError:
            if (failures := _failures.get()) is not None:
                failures.append(number)
            raise

    _signal.signal = watched
