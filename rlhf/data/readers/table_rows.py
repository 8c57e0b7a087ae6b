"""Streams rows of text from CSV, TSV and Excel. Cells are never converted: `007`, `NA` and `null` stay as they are."""

import csv
import itertools
import logging
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, TextIO

from rlhf.data.readers.rows import MAX_BYTES, MAX_RECORD_CHARACTERS, Row, bounded_lines, too_large
from rlhf.errors import InputError, brief, excerpt, suggest
from rlhf.text_files import open_bytes, open_text

log = logging.getLogger(__name__)

_HEADER_SEARCH_LINES = 30
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def table_rows(file: TextIO, path: Path, default_delimiter: str, known_names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = bounded_lines(file, path)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    by_delimiter = {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in head]
        for delimiter in [default_delimiter, ",", ";", "\t", "|"]
    }
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(by_delimiter, f"{path}, line", known_names)
    reader = csv.reader(
        itertools.chain(head[skipped:], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in _QUOTED_CELL.sub("x", head[skipped]),  # rows follow the header's style
        quoting=_tsv_quoting(path, file.encoding, skipped) if delimiter == "\t" else csv.QUOTE_MINIMAL,
    )

    def split_lines() -> Iterator[Row]:
        where, part = f"{path}, line {skipped + 1}", " in the header"
        try:
            for cells in reader:
                yield Row(cells, where)
                where, part = f"{path}, line {skipped + reader.line_num + 1}", ""
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise InputError(f'{where}: broken quoting{part} ({error}). Quote the cell; double each " in it.') from None

    yield from _under_header(split_lines(), delimiter)


def sheet_rows(path: Path, name: str | None, known_names: Collection[str]) -> Iterator[Row]:
    rows = _sheet_cells(path, name, known_names)
    head = list(itertools.islice(rows, _HEADER_SEARCH_LINES))
    if any(any(row.value) for row in head):
        skipped, _ = _find_header({"": [row.value for row in head]}, f"{path}, row", known_names)
        yield from _under_header(itertools.chain(head[skipped:], rows), delimiter=None)


def _sheet_cells(path: Path, name: str | None, known_names: Collection[str]) -> Iterator[Row]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with open_bytes(path) as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_BYTES:
                raise InputError(f"{path}: unpacks to over the limit of {MAX_BYTES:,} bytes. Save it as CSV.")
            # A formula that Excel never ran has no result. pandas saves any text that starts with = as one.
            results, typed = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            for sheet in (*results.worksheets, *typed.worksheets):
                sheet.reset_dimensions()  # some programs state too small a size
            names = [sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible"]
            with_header = (
                title
                for title in names
                for cells in itertools.islice(results[title].values, _HEADER_SEARCH_LINES)
                if any(str(cell).strip().lower() in known_names for cell in cells)
            )
            if (name := name or next(with_header, names[0])) not in results:
                raise InputError(f"{path} has no sheet `{name}`; set `subset`. {suggest(name, names)}")
            if others := [other for other in results.sheetnames if other != name]:
                log.warning("%s: reading the sheet `%s`, and not %s. `subset` picks one.", path, name, others)
            warned = False
            for number, (cells, sources) in enumerate(zip(results[name], typed[name].values, strict=True), start=1):
                texts = []
                for cell, source in zip(cells, sources, strict=True):
                    value = source if cell.value is None and cell.data_type == "n" else cell.value
                    text = str(value).upper() if isinstance(value, bool) else "" if value is None else str(value)
                    texts.append(unescape(text).replace("\r\n", "\n").removesuffix(" 00:00:00" if cell.is_date else ""))
                    formatted = cell.data_type in "nd" and cell.number_format not in ("General", "@", "0")
                    if text and not warned and (warned := formatted or value != cell.value):
                        log.warning(
                            "%s, cell %s: read as %r. Formats are not applied and formulas are not run, so save the "
                            "sheet as CSV to get what Excel shows.",
                            path,
                            cell.coordinate,
                            excerpt(texts[-1]),
                        )
                yield Row(texts, f"{path}, row {number}")
    except InputError:
        raise
    except Exception as error:  # the library has no common error type
        raise InputError(f"{path}: not a readable Excel workbook ({brief(error)}). Save it again, or as CSV.") from None


def _tsv_quoting(path: Path, encoding: str, skipped: int) -> Literal[0, 3]:
    """Detects quoting. Excel and pandas quote cells; most scripts do not, leaving stray quotes and one row per line."""
    widths, stray, opening = set(), False, False
    with open_text(path, encoding) as file:
        for line in filter(str.strip, itertools.islice(bounded_lines(file, path), skipped, None)):
            widths.add(len(cells := line.removesuffix("\n").split("\t")))
            stray |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell.lstrip(" ")) for cell in cells)
            opening |= any(cell.startswith('"') for cell in cells)
    if not (stray and opening) or len(widths) > 1 or widths == {1}:
        return csv.QUOTE_MINIMAL
    log.warning("%s: its quotation marks do not enclose entire cells, so they are text, and each line is a row.", path)
    return csv.QUOTE_NONE


def _find_header(by_delimiter: dict[str, list[list[str]]], place: str, known_names: Collection[str]) -> tuple[int, str]:
    """Returns the index of the first line that names a known column, and the delimiter that splits it."""
    head = next(iter(by_delimiter.values()))
    filled = [index for index, cells in enumerate(head) if "".join(cells).strip(",;\t ")] or [0]
    candidates = [
        (index, delimiter, sum(bool(cell.strip()) for cell in lines[index]))
        for index in filled
        for delimiter, lines in by_delimiter.items()
        if any(cell.strip().lower() in known_names for cell in lines[index])
    ]
    if not candidates:
        raise InputError(
            f"{place} {filled[0] + 1}: no header with a known column, such as `prompt`; the file starts with "
            f"{excerpt(str(head[filled[0]]))}. Add a header, or map its names with `columns: {{prompt: YOUR_NAME}}`."
        )
    # A lone word such as "Prompt" is a title if the very next line with text is a wider header.
    near = filled[filled.index(candidates[0][0]) :][:2]
    index, delimiter, _ = next((found for found in candidates if found[2] > 1 and found[0] in near), candidates[0])
    if index > filled[0]:
        log.warning("%s %d: this is the header; what is above it is not data.", place, index + 1)
    return index, delimiter


def _under_header(rows: Iterator[Row], delimiter: str | None) -> Iterator[Row]:
    """Keys each row's cells by the header row. An Excel sheet has no delimiter, and omits trailing empty cells."""
    first = next(rows)
    header = [name.strip() for name in first.value]
    named = [name.lower() for name in header if name]
    if twice := {name for name in named if named.count(name) > 1}:
        raise first.error(f"the column `{min(twice)}` appears twice. Rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    for row in rows:
        cells = row.value if delimiter else row.value + [""] * (width - len(row.value))
        if sum(map(len, cells)) > MAX_RECORD_CHARACTERS:
            raise too_large(row.where)
        if cells == first.value and len(named) > 1:
            log.warning("%s: repeats the header, so it is not data.", row.where)
        elif any(cell.strip(" \t") for cell in cells):
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                quote = f", and quote those that hold {delimiter!r} or a line break" if delimiter else ""
                raise row.error(
                    f"{len(cells)} cells under a header of {width}. Give every column a name and a cell{quote}."
                )
            yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, row.where)
