"""Keeps two commands from writing to one place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rlhf.errors import InputError


@contextmanager
def locked(path: Path, message: str) -> Iterator[None]:
    """Raises `message` if the lock is taken. It ends with its process, so a kill leaves no stale lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(message) from None
    with lock:
        yield
