"""Detects a reward that sets a signal handler off the main thread.

That raises, and graders often catch every exception and return 0. A trial call may not reach that line, so every call
is checked.
"""

import _signal
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A task that is started from a context inherits it, so this follows an `async` reward to its own thread.
_failures: ContextVar[list[int] | None] = ContextVar("failed_signals", default=None)


@contextmanager
def record_signal_failures(failures: list[int]) -> Iterator[None]:
    """Appends to `failures` each signal whose handler could not be set."""
    _patch_signal()
    token = _failures.set(failures)
    try:
        yield
    finally:
        _failures.reset(token)


@functools.cache
def _patch_signal() -> None:
    """`signal.signal` looks up `_signal.signal` on each call, so the patch works however the user imported it."""
    set_handler = _signal.signal

    def recording(number: int, handler: object) -> object:
        try:
            return set_handler(number, handler)
        except ValueError:
            if (failures := _failures.get()) is not None:
                failures.append(number)
            raise

    _signal.signal = recording
