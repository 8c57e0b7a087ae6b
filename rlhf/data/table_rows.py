"""Streams rows of text from CSV and TSV. Cells are never converted: `007`, `NA` and `null` stay as they are."""

import csv
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from rlhf.data.rows import MAX_RECORD_CHARACTERS, Row, bounded_lines, too_large
from rlhf.errors import InputError, excerpt

log = logging.getLogger(__name__)

_HEADER_SEARCH_LINES = 30


def table_rows(file: TextIO, path: Path, usual_delimiter: str, known_names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = bounded_lines(file, path)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(head, path, usual_delimiter, known_names)
    if any(line.strip() for line in head[:skipped]):
        log.warning("%s: the header is on line %d; the lines above it are not data.", path, skipped + 1)
    # A comma and a space between the names means that the whole file is typed that way.
    padded = f"{delimiter} " in head[skipped]
    reader = csv.reader(
        itertools.chain(head[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=padded
    )
    try:
        header_cells = next(reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + 1}: broken quoting in the header ({error}).") from None
    header = [name.strip() for name in header_cells]
    named = [name.lower() for name in header if name]
    if twice := {name for name in named if named.count(name) > 1}:
        raise InputError(f"{path}, line {skipped + 1}: the column `{min(twice)}` appears twice. Rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise InputError(f'{where}: broken quoting ({error}). Quote the cell, and double each " in it.') from None
        if cells is None:
            return
        if not any(cell.strip(" \t\x1a") for cell in cells):
            continue
        if cells == header_cells and len(named) > 1:
            log.warning("%s: repeats the header, so it is not data.", where)
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{where}: {len(cells)} cells under a header of {width}. "
                f"Give every column a cell, and quote those that hold {delimiter!r} or a line break."
            )
        yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, where)


def _find_header(head: list[str], path: Path, usual_delimiter: str, known_names: Collection[str]) -> tuple[int, str]:
    """The first line that names a known column, and the delimiter that splits it."""
    candidates = []
    for index, line in enumerate(head):
        for delimiter in dict.fromkeys([usual_delimiter, ",", ";", "\t", "|"]):
            names = [
                name.strip().lower()
                for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if any(name in known_names for name in names):
                candidates.append((index, delimiter, sum(map(bool, names))))
    if not candidates:
        first = excerpt(next(line for line in head if line.strip()).strip())
        raise InputError(
            f"{path}, line 1: no header with a known column, such as `prompt`; the file starts with {first!r}. "
            "Add a header, or map its names with `columns: {prompt: YOUR_NAME}`."
        )
    # A lone word such as "Prompt" is a title if the very next line with text is a wider header.
    first_line = candidates[0][0]
    following = next((index for index in range(first_line + 1, len(head)) if head[index].strip(",;\t\n ")), None)
    wider = (found for found in candidates if found[2] > 1 and found[0] in (first_line, following))
    index, delimiter, _ = next(wider, candidates[0])
    return index, delimiter
