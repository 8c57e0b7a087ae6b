"""Streams JSON values from a file: one a line, one after another, or the items of one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rlhf.data.cells import MESSAGE_LIST
from rlhf.data.rows import MAX_NESTING, MAX_RECORD_CHARACTERS, Row, too_large
from rlhf.errors import InputError

_BLOCK = 1 << 18
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")  # joined files keep their byte-order marks, DOS files an end mark


class _DuplicateKey(Exception):
    pass


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _DuplicateKey(next(key for key in keys if keys.count(key) > 1))
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def json_rows(file: TextIO, path: Path, one_per_line: bool) -> Iterator[Row]:
    stream = _Stream(file, path)
    while first := stream.peek():
        if first != "[" or (one_per_line and stream.holds_message_list()):
            yield stream.value()
        else:
            where = stream.where
            yield from stream.array_items()
            if one_per_line and stream.peek():
                raise InputError(
                    f"{where}: a bare list is not a record. Write an object with named fields on each line."
                )


class _Stream:
    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.buffer, self.position, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Skips blanks and returns the next character, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self.buffer, self.position)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def holds_message_list(self) -> bool:
        if len(self.buffer) - self.position < 200:
            self._read_more()
        return bool(MESSAGE_LIST.match(self.buffer, self.position))

    def array_items(self) -> Iterator[Row]:
        self.position += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self.position += 1
            elif self.peek() != "]":
                raise InputError(f"{self.where}: expected `,` or `]` after a record. Is the file cut short?")
        self.position += 1

    def value(self) -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                near_end = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if near_end and self._read_more():
                    continue
                line = self.line + self.buffer.count("\n", self.position, error.pos)
                start = f", in the record that starts on line {self.line}" if line != self.line else ""
                cause = f"{error.msg.removesuffix(' at')}{start}"
                raise InputError(f"{self.path}, line {line}: not valid JSON ({cause}). Mend or remove it.") from None
            except _DuplicateKey as error:
                raise InputError(f"{self.where}: the key `{error}` is given twice. Keep one.") from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError as error:
                raise InputError(f"{self.where}: not valid JSON ({error}).") from None
            if end < len(self.buffer) or not self._read_more():
                break
        if end - self.position > MAX_RECORD_CHARACTERS:
            raise too_large(self.where)
        brackets = self.buffer.count("[", self.position, end) + self.buffer.count("{", self.position, end)
        if brackets > MAX_NESTING and _depth(value) > MAX_NESTING:
            raise self._too_deep()
        row = Row(value, self.where)
        self._advance(end)
        return row

    def _too_deep(self) -> InputError:
        return InputError(f"{self.where}: the record nests deeper than the limit of {MAX_NESTING} levels.")

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        held = len(self.buffer) - self.position
        if held > MAX_RECORD_CHARACTERS:
            raise too_large(self.where)
        block = self.file.read(max(_BLOCK, held))  # doubling keeps a long record linear
        if block:
            self.buffer, self.position = self.buffer[self.position :] + block, 0
        return bool(block)


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
