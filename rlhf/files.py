"""Writes files so that each is complete or absent, and an old one stays until the new one is complete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Gives the place to write to, which takes the name `path` once the block has ended without an error."""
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
    with replacing(path, partial) as place:
        # A data set may hold half of a surrogate pair.
        place.write_text(text, encoding="utf-8", errors="replace", newline="\n")


def finish_folder(folder: Path) -> None:
    """Readies what libraries wrote in a scratch folder for being renamed into place."""
    for path in [*folder.rglob("*"), folder]:
        if path.is_file():
            # safetensors writes mode 0600, while the folder's mode follows the umask.
            with suppress(OSError):
                path.chmod(folder.stat().st_mode & 0o666)
        sync(path)


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
