"""Logs of one JSON object a line. They survive a full disk, half a line from a kill, and an editor's save."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rlhf.errors import InputError
from rlhf.types import Json

Row = dict[str, Json]


def read_lines(path: Path) -> list[Row]:
    return [row for row, _ in rows_of(path)]


def rows_of(path: Path, strict: bool = True) -> Iterator[tuple[Row, int]]:
    """Each row, and the byte at which it ends. A broken line is skipped if it is the last, or if not `strict`."""
    if not path.is_file():
        return
    end = 0
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(file, start=1):
            end += len(data := line.encode(errors="surrogateescape"))
            if (row := _parsed(data)) is not None:
                yield row, end
            elif strict and line.strip("\ufeff \t\r\n") and line.endswith(("\r", "\n")):
                raise InputError(f"{path}, line {number}: this is not one JSON object in UTF-8. Fix or remove it.")


def append_lines(path: Path, rows: Iterable[Row]) -> None:
    """Appends all of the rows or none."""
    text = "".join(json.dumps(row, default=str) + "\n" for row in rows)
    with path.open("a+b", buffering=0) as file:
        size, separator = _complete_end(file)
        try:
            file.truncate(size)
            data = memoryview(separator + text.encode())
            while data:
                data = data[file.write(data) :]
        except BaseException:
            file.truncate(size)
            raise


def cut_lines(path: Path, is_too_late: Callable[[Row], bool], strict: bool = True) -> None:
    """Removes the first row that is too late, and all that follow it."""
    kept = 0
    for row, end in rows_of(path, strict):
        if is_too_late(row):
            break
        kept = end
    if path.is_file():
        os.truncate(path, kept)


def _parsed(line: bytes) -> Row | None:
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict):
            return row
    return None


def _complete_end(file: BinaryIO) -> tuple[int, bytes]:
    """Where the complete rows end, and what must come before the next one."""
    start = size = file.seek(0, os.SEEK_END)
    tail, step = b"", 1
    while start and b"\n" not in tail and b"\r" not in tail:
        start, step = file.seek(max(0, size - step)), step * 16
        tail = file.read()
    last = tail.rpartition(b"\n")[2].rpartition(b"\r")[2]
    return (size - len(last), b"") if _parsed(last) is None else (size, b"\n")
