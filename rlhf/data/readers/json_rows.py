"""Streams JSON rows with their line numbers, from JSONL, from one array, or from a table stored as one object."""

import itertools
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from rlhf.data.readers.cells import MESSAGE_LIST
from rlhf.data.readers.rows import MAX_BYTES, MAX_RECORD_CHARACTERS, Row, numbered, too_deep, too_large, within_limits
from rlhf.errors import InputError, excerpt
from rlhf.text_files import open_bytes
from rlhf.types import Json

log = logging.getLogger(__name__)

_BLOCK = 1 << 18
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")  # also skips the BOMs of concatenated files and DOS's EOF mark


def json_rows(file: TextIO, path: Path, one_per_line: bool, known_names: Collection[str] = ()) -> Iterator[Row]:
    stream = _Stream(file, path)
    if stream.peek() == "{":
        row = stream.value(may_be_a_table=True)
        table = None if stream.peek() else _table(row, known_names)
        yield from map(within_limits, [row] if table is None else numbered(table, str(path)))
    while first := stream.peek():
        if first != "[" or (one_per_line and stream.holds_message_list()):
            yield within_limits(stream.value())
            continue
        where = stream.where
        yield from map(within_limits, stream.array_items())
        if one_per_line and stream.peek():
            raise InputError(f"{where}: a bare list is not a record. Write an object with named fields on each line.")


def refuse_oversized_table(path: Path) -> None:
    """Fails fast on a huge single-object table. Two adjacent objects show that the file holds records instead."""
    with open_bytes(path) as file:
        start = file.read(_BLOCK)
        if not re.match(rb"(\xef\xbb\xbf)?\s*\{[^\0]", start):
            return
        start += file.read(MAX_RECORD_CHARACTERS)
    if not re.search(rb"\}[\s\xef\xbb\xbf]*\{", start):
        _check_size(path)


def _check_size(path: Path) -> None:
    with open_bytes(path) as file:
        blocks = itertools.islice(iter(lambda: file.read(_BLOCK), b""), MAX_BYTES // _BLOCK + 1)
        if sum(map(len, blocks)) > MAX_BYTES:
            raise InputError(
                f"{path} starts with one JSON object, and is over the limit of {MAX_BYTES // 10**6} MB for a "
                "table in one object. Save it as JSONL."
            )


def _table(row: Row, known_names: Collection[str]) -> Iterable[Json] | None:
    """Returns the records in a file's only object, or None if that object is itself a record."""

    def known(value: Json) -> list[Json]:
        return [value[name] for name in value if name.strip().lower() in known_names] if isinstance(value, dict) else []

    def records(names: Collection[str], lines: Iterable[Collection[Json]]) -> list[dict[str, Json]]:
        try:
            return [dict(zip(names, cells, strict=True)) for cells in lines]
        except (ValueError, TypeError):
            raise row.error(f"the columns {excerpt(str(list(names)))} differ in length. Fill each one.") from None

    root: dict[str, Json] = row.value
    firsts = [cell[0] if isinstance(cell, list) and cell else cell for cell in known(root)]
    if not all(isinstance(cell, list | dict) for cell in known(root)) or any(
        isinstance(first, dict) and {"role", "from"} & set(map(str.lower, first)) for first in firsts
    ):
        return None
    if root and all(isinstance(cell, dict) for cell in root.values()):
        if not firsts and (known(next(iter(root.values()))) or all(map(str.isdecimal, root))):  # pandas' `index` orient
            return root.values()
        index = dict.fromkeys(key for column in root.values() for key in column)  # pandas' `columns` orient
        aligned = all(len(column) == len(index) for column in root.values())
        if all(map(str.isdecimal, index)) or (aligned and len(root) * len(index) > 1):
            return ({name: column.get(key) for name, column in root.items()} for key in index)
    lists = {name: cell for name, cell in root.items() if isinstance(cell, list)}
    if lists.keys() - {"index"} == {"columns", "data"}:  # pandas' `split` orient
        return records(list(map(str, lists["columns"])), lists["data"])
    wrapped = [name for name, items in lists.items() if items and known(items[0])]
    if len(wrapped) > 1:
        raise row.error(f"holds several lists of records, {excerpt(str(wrapped))}. Save each as a file of its own.")
    if wrapped or (len(lists) == 1 and not firsts):
        name = (wrapped or list(lists))[0]
        if others := [other for other in root if other not in (name, "schema")]:  # pandas' `table` has a schema
            log.warning("%s: reading the records in `%s`, and not %s.", row.where, name, excerpt(str(others)))
        return lists[name]
    return records(lists, zip(*lists.values(), strict=True)) if len(lists) == len(root) else None


def _unique_keys(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(mapping := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise KeyError(next(key for key, following in itertools.pairwise(keys) if key == following))
    return mapping


class _Stream:
    """Feeds the standard decoder, since pyarrow's and pandas' convert cells and cannot stream an array."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path, self.decoder = file, path, json.JSONDecoder(object_pairs_hook=_unique_keys)
        self.buffer, self.position, self.line = "", 0, 1
        self._is_all_read = False

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or an empty string at the end."""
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

    def value(self, may_be_a_table: bool = False) -> Row:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                unread = len(self.buffer) - error.pos
                if error.msg.startswith("Unterminated") or unread < 16:
                    if len(self.buffer) - self.position > MAX_RECORD_CHARACTERS and not self._is_all_read:
                        self._read_table(may_be_a_table and unread <= MAX_RECORD_CHARACTERS)
                        continue
                    if self._read_more():
                        continue
                line = self.line + self.buffer.count("\n", self.position, error.pos)
                start = f", in the record that starts on line {self.line}" if line != self.line else ""
                cause = f"{error.msg.removesuffix(' at')}{start}"
                raise InputError(f"{self.path}, line {line}: not valid JSON ({cause}). Fix or remove it.") from None
            except KeyError as error:
                raise InputError(f"{self.where}: the key `{error.args[0]}` is given twice. Keep one.") from None
            except RecursionError:
                raise too_deep(self.where) from None
            except ValueError as error:
                raise InputError(f"{self.where}: not valid JSON ({error}).") from None
            if end < len(self.buffer) or not self._read_more():
                row = Row(value, self.where)
                self._advance(end)
                return row

    def _read_table(self, may_be_one: bool) -> None:
        """Loads a value that is too long to be a record. Checks the file's size first, as parsing costs far more."""
        if not may_be_one:
            raise too_large(self.where)
        _check_size(self.path)
        self.buffer, self.position = self.buffer[self.position :] + self.file.read(), 0
        self._is_all_read = True

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        unparsed = len(self.buffer) - self.position
        block = self.file.read(max(_BLOCK, unparsed))  # doubling keeps a long record linear
        if unparsed >= _BLOCK:  # a long record is most often one line, which is then parsed only once more
            block += self.file.readline(MAX_RECORD_CHARACTERS)
        if block:
            self.buffer, self.position = self.buffer[self.position :] + block, 0
        return bool(block)
