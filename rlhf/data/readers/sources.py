"""Turns a data set's `path` into rows: a file, a folder, a Hub id or a built-in set."""

import logging
import re
from collections.abc import Collection, Iterator
from importlib.metadata import version
from pathlib import Path

from rlhf.config.schema import VERIFIERS, Dataset
from rlhf.data.readers.arrow_rows import arrow_rows, datasets_rows
from rlhf.data.readers.builtin import BUILTIN
from rlhf.data.readers.cells import MESSAGE_LIST
from rlhf.data.readers.folders import SUFFIXES, data_files, uncompressed
from rlhf.data.readers.json_rows import json_rows, refuse_oversized_table
from rlhf.data.readers.reasoning_gym import PREFIX, gym_rows, gym_task
from rlhf.data.readers.rows import Row, Rows, bounded_lines, numbered
from rlhf.data.readers.table_rows import sheet_rows, table_rows
from rlhf.data.readers.verifiers import task_rows
from rlhf.errors import InputError, suggest
from rlhf.text_files import open_bytes, open_text

log = logging.getLogger(__name__)

HUB_ID = r"\w[\w.-]*(/[\w.-]+)?"


def find_rows(spec: Dataset, known_names: Collection[str], only_named: bool = False) -> Rows:
    path = Path(spec.path).expanduser()
    folder, suffix = path / (spec.data_dir or ""), uncompressed(path).suffix
    if spec.path.startswith("builtin:"):
        name = spec.path.removeprefix("builtin:")
        if name not in BUILTIN:
            raise InputError(f"There is no built-in data set `{name}`. {suggest(name, BUILTIN)}")
        _warn_unused_options(spec, "a built-in set", used="")
        return Rows(numbered(BUILTIN[name](), spec.path), [])
    if spec.path.startswith(PREFIX):
        _warn_unused_options(spec, "a generated set", used="args")
        gym_task(name := spec.path.removeprefix(PREFIX), spec.args)
        return Rows(numbered(gym_rows(name, spec.args), spec.path), [version("reasoning-gym")])
    if spec.path.startswith(VERIFIERS):
        _warn_unused_options(spec, "an environment's tasks", used="args")
        rows = task_rows(spec.path.removeprefix(VERIFIERS), spec.args)
        return Rows(numbered(rows, spec.path), [repr(rows)])
    if path.is_file():
        used = {".xlsx": "subset", ".parquet": "", ".arrow": ""}.get(suffix, "encoding")
        _warn_unused_options(spec, "this file", used)
        return Rows(_beside(path, _file_rows(path, spec.encoding, known_names, sheet=spec.subset)), [path.absolute()])
    if (has_splits := (folder / "dataset_dict.json").is_file()) or (folder / "state.json").is_file():
        _warn_unused_options(spec, "this saved set", used="data_dir split" if has_splits else "data_dir")
        return datasets_rows(spec, saved=folder)
    if folder.is_dir():
        _warn_unused_options(spec, "a folder", used="data_dir split subset encoding")
        files = data_files(folder, spec, only_named)
        read = (row for file in files for row in _beside(file, _file_rows(file, spec.encoding, known_names)))
        return Rows(read, [file.absolute() for file in files])
    if path.is_dir():
        raise InputError(f"{spec.path}: holds no folder `{spec.data_dir}`. Change `data_dir`, or set it to null.")
    if suffix not in SUFFIXES and re.fullmatch(HUB_ID, spec.path):
        _warn_unused_options(spec, "a Hub set", used="data_dir split subset revision")
        return datasets_rows(spec, saved=None)
    neighbours = [str(other) for other in path.parent.glob("*") if uncompressed(other).suffix in SUFFIXES]
    raise InputError(f"{spec.path}: no such file or folder. {suggest(path, neighbours) if neighbours else ''}")


def _beside(file: Path, rows: Iterator[Row]) -> Iterator[Row]:
    folder = file.absolute().parent
    for row in rows:
        row.folder = folder
        yield row


def _warn_unused_options(spec: Dataset, source: str, used: str) -> None:
    for option in ("subset", "split", "revision", "data_dir", "encoding", "args"):
        if getattr(spec, option) and option not in used.split():
            log.warning("%s: `%s` has no effect on %s.", spec.path, option, source)


def _file_rows(
    path: Path, encoding: str | None, known_names: Collection[str], sheet: str | None = None
) -> Iterator[Row]:
    if (suffix := uncompressed(path).suffix) not in SUFFIXES:
        raise InputError(f"{path}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    with open_bytes(path) as start:
        if start.read(64).startswith(b"version https://git-lfs.github.com/spec/"):
            raise InputError(f"{path}: this is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.")
    if suffix in (".parquet", ".arrow"):
        yield from arrow_rows(path, is_parquet=suffix == ".parquet")
    elif suffix == ".xlsx":
        yield from sheet_rows(path, sheet, known_names)
    else:
        if suffix == ".json":
            refuse_oversized_table(path)
        with open_text(path, encoding) as file:
            if suffix == ".txt":
                suffix = _sniff_suffix(path, file.encoding, known_names)
            if suffix == ".txt":
                lines = enumerate(bounded_lines(file, path), start=1)
                yield from (Row(line.removesuffix("\n"), f"{path}, line {at}") for at, line in lines if line.strip())
            elif suffix in (".csv", ".tsv"):
                yield from table_rows(file, path, "," if suffix == ".csv" else "\t", known_names)
            else:
                yield from json_rows(file, path, suffix != ".json", known_names)


def _sniff_suffix(path: Path, encoding: str, known_names: Collection[str]) -> str:
    """Detects the real format of a .txt file, since Excel's "Unicode Text" and Notepad both use that suffix."""
    with open_text(path, encoding) as file:
        head = file.read(1 << 16).lstrip("\ufeff \t\n").lower()
    first, *others = [line for line in head.split("\n", 30)[:30] if line] or [""]
    tabbed = [line.split("\t") for line in [first, *others] if "\t" in line]
    headers = tabbed if 2 * len(tabbed) > len(others) else [first.split("\t")]  # a table may have a title
    names = [name.strip('" ') for name in re.split("[,;|]", first)]
    if re.fullmatch(r'[\w",;|]+', first) or all(name in known_names for name in names):
        headers.append(names)
    if re.match(r'(\[\s*)?\{\s*"', head) and any(name in known_names for name in re.findall(r'"(\w+)"\s*:', head)):
        kind, suffix = "JSON", ".json" if head.startswith("[") and not MESSAGE_LIST.match(head) else ".jsonl"
    elif any(cell.strip('" ') in known_names for cells in headers for cell in cells):
        kind, suffix = "a table", ".tsv"
    else:
        return ".txt"
    log.warning("%s starts like %s, so it is read as such and not as a record per line.", path, kind)
    return suffix
