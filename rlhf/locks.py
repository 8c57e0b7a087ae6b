"""Keeps two commands from writing to one place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rlhf.errors import InputError


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """The lock ends with its process, so a kill leaves nothing in the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(refusal) from None
    with lock:
        yield
