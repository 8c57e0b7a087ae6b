"""Caches records and tokens between runs, in files named by the hashes of their inputs and of their content.

The `datasets` cache does not fit: it keys a local file by its modification time, and needs one type per column.
"""

import hashlib
import io
import logging
import os
import pickle
import re
import shutil
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import distributions
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import BinaryIO, Generic, NamedTuple, TypeVar, cast

from filelock import FileLock

from rlhf.data.store import DiskList
from rlhf.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")
S = TypeVar("S")

_LIBRARIES = ("chardet", "datasets", "jinja2", "numpy", "openpyxl", "pillow", "pyarrow", "tokenizers", "transformers")
_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.entry")
_in_use: "weakref.WeakValueDictionary[Path, object]" = weakref.WeakValueDictionary()


class Entry(NamedTuple, Generic[T, S]):
    items: DiskList[T]
    summary: S
    key: str | None  # None if it is not in the cache


def cached(inputs: Callable[[], Iterable[object]], build: Callable[[DiskList[T]], S]) -> Entry[T, S]:
    """Caches what `build` appends, returns and logs. One process runs it, and the others wait for the result.

    `inputs` returns everything that the result depends on: files as paths, the rest as values. A None disables caching.
    """
    folder, limit = _settings()
    with ExitStack() as stack:
        if key := _key(inputs()) if limit and os.name == "posix" else None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                # Keys share a small set of lock files, so that none ever has to be removed.
                stack.enter_context(FileLock(folder / f"{os.getuid()}-{key[:3]}.lock"))
                entry: Entry[T, S] | None = _find(folder, key)
                if entry:
                    return entry
            except OSError as error:
                _warn_unusable(folder, error)
                key = None
        items, messages = DiskList[T](), BufferingHandler(sys.maxsize)
        logging.getLogger("rlhf").addHandler(messages)
        stack.callback(logging.getLogger("rlhf").removeHandler, messages)
        summary = build(items)
        items.flush()
        if key and key == _key(inputs()):  # unless a file was edited meanwhile, or the date changed
            logs = [(record.levelno, record.getMessage()) for record in messages.buffer]
            try:
                _in_use[_save(items.file, pickle.dumps((items.ends, summary, logs)), folder / key)] = items
                _evict(folder, limit)
                return Entry(items, summary, key)
            except OSError as error:
                _warn_unusable(folder, error)
        return Entry(items, summary, None)


def _settings() -> tuple[Path, float]:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlhf", "data")
    if not re.fullmatch(r"\d+(\.\d+)?", limit := os.environ.get("RLHF_CACHE_GB") or "20"):
        raise InputError(f"RLHF_CACHE_GB is {limit!r}. Give a number of gigabytes, or 0 for no cache.")
    return Path(os.path.expanduser(os.environ.get("RLHF_CACHE") or default)), float(limit) * 1e9


def _key(inputs: Iterable[object]) -> str | None:
    try:
        values = [(value, _file_digest(value)) if isinstance(value, Path) else value for value in inputs]
    except OSError:  # the file's reader will report the error
        return None
    return None if None in values else hashlib.sha256(ascii([_code(), os.getuid(), values]).encode()).hexdigest()[:32]


@cache
def _code() -> list[str]:
    """Hashes the toolkit's source, since a version bump can be forgotten."""
    root = Path(__file__).parents[2]
    sources = sorted(path for package in ("rlhf", "reward_models") for path in (root / package).rglob("*.py"))
    installed = (f"{name} {each.version}" for name in _LIBRARIES for each in distributions(name=name))
    return [sys.version, *installed, *map(_file_digest, sources)]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return _digest(file)


def _digest(file: BinaryIO, more: bytes = b"") -> str:
    digest = hashlib.file_digest(cast(io.BufferedReader, file), "sha256")
    digest.update(more)
    return digest.hexdigest()[:32]


def _find(folder: Path, key: str) -> Entry[T, S] | None:
    for path in folder.glob(f"{key}-*.entry"):
        with ExitStack() as stack:
            file = stack.enter_context(open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"))
            # Unpickling runs code, so check on the open descriptor that only this user can have written the file.
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022 and status.st_nlink == 1
            if not is_private or path.stem != f"{key}-{_digest(file)}":
                log.warning("%s is damaged, or others could have written it, so it is made again.", path)
                path.unlink(missing_ok=True)
                continue
            os.utime(file.fileno())
            stack.pop_all()
        file.seek(-8, os.SEEK_END)
        file.seek(int.from_bytes(file.read()))
        ends, summary, logs = pickle.load(file)
        _in_use[path] = items = DiskList[T](file, ends)
        for level, message in logs:
            log.log(level, "%s", message)
        return Entry(items, summary, key)
    return None


def _save(items: BinaryIO, footer: bytes, stem: Path) -> Path:
    """Writes an entry: the items, then the footer, then the footer's offset."""
    footer += items.seek(0, os.SEEK_END).to_bytes(8)
    items.seek(0)
    path = Path(f"{stem}-{_digest(items, footer)}.entry")
    items.seek(0)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            shutil.copyfileobj(items, file, 1 << 20)
            file.write(footer)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


def _evict(folder: Path, room: float) -> None:
    """Evicts the least recently used entries. Another run can keep reading an entry that it has open."""
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if _ENTRY.fullmatch(path.name) and (status := path.lstat()).st_uid == os.getuid():
                entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0 and path not in _in_use:
            path.unlink(missing_ok=True)


def _warn_unusable(folder: Path, error: OSError) -> None:
    log.warning(
        "The cache in %s cannot be used (%s), so the data is tokenized at every start. Point RLHF_CACHE at another "
        "folder, or set RLHF_CACHE_GB=0.",
        *(folder, error.strerror),
    )
