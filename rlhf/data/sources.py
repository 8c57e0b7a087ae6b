"""Turns a data set's `path` into rows: a file, a folder, a Hub id or a built-in set."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from rlhf.config.schema import Dataset
from rlhf.data.builtin import BUILTIN
from rlhf.data.json_rows import json_rows
from rlhf.data.rows import Row, bounded_lines
from rlhf.data.table_rows import table_rows
from rlhf.errors import InputError, brief, excerpt, suggest
from rlhf.text_files import open_bytes, open_text

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


def read_rows(spec: Dataset, known_names: Collection[str]) -> Iterator[Row]:
    path = Path(spec.path).expanduser()
    if spec.path.startswith("builtin:"):
        name = spec.path.removeprefix("builtin:")
        if name not in BUILTIN:
            raise InputError(f"There is no built-in data set `{name}`. {suggest(name, BUILTIN)}")
        yield from numbered(BUILTIN[name](), spec.path)
    elif path.is_file():
        yield from _file_rows(path, spec.encoding, known_names)
    elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        yield from _datasets_rows(spec, saved=True)
    elif path.is_dir():
        for file in _data_files(path, spec):
            yield from _file_rows(file, spec.encoding, known_names)
    elif _suffix(path) not in SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", spec.path):
        yield from _datasets_rows(spec, saved=False)
    else:
        neighbours = [str(other) for other in path.parent.glob("*") if _suffix(other) in SUFFIXES]
        raise InputError(f"{spec.path}: no such file or folder. {suggest(path, neighbours) if neighbours else ''}")


def numbered(values: Iterable[Any], origin: str) -> Iterator[Row]:
    return (Row(value, f"{origin}, row {number}") for number, value in enumerate(values, start=1))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _data_files(folder: Path, spec: Dataset) -> list[Path]:
    def named(files: list[Path], word: str) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(word.lower())}(?![a-z0-9])")
        return [file for file in files if pattern.search(str(file.relative_to(folder)).lower())]

    found = [
        file
        for file in sorted(folder.rglob("*"))
        if _suffix(file) in SUFFIXES and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    # Beside structured files, text files are READMEs and licences. Beside train files, the others are for testing.
    files = [file for file in found if _suffix(file) != ".txt"] or found
    files = found if spec.split else named(found, "train") or files
    for word in filter(None, [spec.subset, spec.split]):
        files = named(files, word)
    if not files:
        raise InputError(
            f"{folder}: holds no data file for this `split` and `subset`. The known endings are {', '.join(SUFFIXES)}."
        )
    if skipped := [str(file.relative_to(folder)) for file in found if file not in files]:
        log.warning("%s: reading %d files, and not %s.", folder, len(files), excerpt(", ".join(skipped), 300))
    return files


def _file_rows(path: Path, encoding: str | None, known_names: Collection[str]) -> Iterator[Row]:
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}, gzipped or not.")
    if suffix == ".parquet":
        yield from numbered(_parquet_values(path), str(path))
        return
    with open_text(path, encoding) as file:
        if suffix == ".txt":
            for number, line in enumerate(bounded_lines(file, path), start=1):
                if line.strip():
                    yield Row(line.removesuffix("\n"), f"{path}, line {number}")
        elif suffix in (".csv", ".tsv"):
            yield from table_rows(file, path, "," if suffix == ".csv" else "\t", known_names)
        else:
            yield from json_rows(file, path, one_per_line=suffix != ".json")


def _parquet_values(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=512):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({brief(error)}).") from None


def _datasets_rows(spec: Dataset, saved: bool) -> Iterator[Row]:
    import datasets

    datasets.disable_progress_bars()
    try:
        loaded = datasets.load_from_disk(spec.path) if saved else datasets.load_dataset(spec.path, spec.subset)
    except Exception as error:  # the library has no common error type
        raise InputError(
            f"`{spec.path}` is not a local file, and it did not load as a data set ({brief(error)}). Check the name "
            "and your login (`hf auth login`), or give a file, as in `--datasets.0.path FILE`."
        ) from None
    if isinstance(loaded, dict):
        split = spec.split or (next(iter(loaded)) if len(loaded) == 1 else "train")
        if split not in loaded:
            raise InputError(f"`{spec.path}` has no split `{split}`; set `split`. {suggest(split, loaded)}")
        loaded = loaded[split]
    return numbered(loaded, spec.path)
