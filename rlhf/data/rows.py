"""What the file readers produce, and the limits that they share."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rlhf.errors import InputError

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 200


@dataclass(frozen=True)
class Row:
    value: Any
    where: str  # the file and line, for messages

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it.")


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: holds NUL bytes. It is not text, or it needs an `encoding`.")
        yield line
