"""File helpers. Writes are atomic: an old file stays until the new one is complete."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rlhf.errors import InputError

CHECKPOINT_FILES = r"state\.json|tensors-\d{4,}\.safetensors"
MODEL_FILES = (
    r"README\.md|(adapter_|generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json"
    r"|tokenizer\.json|chat_template\.jinja"
    r"|(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|additional_chat_templates/.*\.jinja"
)


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block ends without an error."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        yield path
        return
    path = path.resolve()
    partial = partial or path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        with suppress(OSError):  # there may be no old file, and some network disks have no modes
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, partial: Path | None = None) -> None:
    with replacing(path, partial) as temporary:
        # A data set may hold half of a surrogate pair.
        temporary.write_text(text, encoding="utf-8", errors="replace", newline="\n")


@contextmanager
def locked(path: Path, message: str) -> Iterator[None]:
    """Raises `message` if the lock is taken. The lock ends with its process, so a kill leaves no stale lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(message) from None
    with lock:
        yield


def finish_folder(folder: Path) -> None:
    """Fixes the permissions in a scratch folder and syncs it, before it is renamed into place."""
    for path in [*folder.rglob("*"), folder]:
        if path.is_file():
            # safetensors writes mode 0600, while the folder's mode follows the umask.
            with suppress(OSError):
                path.chmod(folder.stat().st_mode & 0o666)
        sync(path)


def saved_files(folder: Path, names: str = rf"{CHECKPOINT_FILES}|{MODEL_FILES}|\.tmp\w{{6}}") -> list[Path]:
    """The files in `folder` that are named like a model's or a checkpoint's. safetensors writes to .tmpXXXXXX first."""
    found = [] if folder.is_symlink() else folder.rglob("*")
    return [path for path in found if re.fullmatch(names, path.relative_to(folder).as_posix())]


def read_start(path: Path, characters: int = 1 << 14) -> str:
    """Returns "" for a link, or for anything else that is not a readable file."""
    if path.is_file() and not path.is_symlink():
        with suppress(PermissionError, FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(characters)
    return ""


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
