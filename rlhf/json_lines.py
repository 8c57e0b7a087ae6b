"""JSONL logs that survive a full disk, a line truncated by a kill, and being saved by an editor."""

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
    """Yields each row and its end offset in bytes. A broken line is skipped if it is last, or if not `strict`."""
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


def truncate_lines(path: Path, should_drop: Callable[[Row], bool], strict: bool = True) -> None:
    """Removes the first row for which `should_drop` is true, and all later rows."""
    kept = 0
    for row, end in rows_of(path, strict):
        if should_drop(row):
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
    """Returns the offset where the complete rows end, and the separator to write before the next row."""
    start = size = file.seek(0, os.SEEK_END)
    tail, step = b"", 1
    while start and b"\n" not in tail and b"\r" not in tail:
        start, step = file.seek(max(0, size - step)), step * 16
        tail = file.read()
    last = tail.rpartition(b"\n")[2].rpartition(b"\r")[2]
    return (size - len(last), b"") if _parsed(last) is None else (size, b"\n")
