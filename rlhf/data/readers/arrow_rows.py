"""Streams rows from Parquet and Arrow files, and from the sets that `datasets` saves or fetches from the Hub."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow
import pyarrow.parquet

from rlhf.config.schema import Dataset
from rlhf.data.readers.folders import held_out, split_names
from rlhf.data.readers.rows import (
    MAX_BYTES,
    MAX_RECORD_CHARACTERS,
    Row,
    Rows,
    too_large,
    with_images_encoded,
    within_limits,
)
from rlhf.errors import InputError, brief, suggest
from rlhf.text_files import open_bytes

log = logging.getLogger(__name__)

_MAX_RECORD_BYTES = 4 * MAX_RECORD_CHARACTERS  # in UTF-8
_BATCH = 512


def arrow_rows(path: Path, is_parquet: bool) -> Iterator[Row]:
    with open_bytes(path) as file:
        try:
            yield from _rows(_parquet_batches(file, path) if is_parquet else _arrow_batches(path), str(path))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise InputError(f"{path}: not a readable {kind} file ({brief(error)}).") from None


def datasets_rows(spec: Dataset, saved: Path | None) -> Rows:
    import datasets

    datasets.disable_progress_bars()
    try:
        if saved:
            loaded = datasets.load_from_disk(str(saved))
        else:
            loaded = datasets.load_dataset(spec.path, spec.subset, data_dir=spec.data_dir, revision=spec.revision)
    except Exception as error:  # the library has no common error type
        raise InputError(
            f"`{spec.path}` is not a local file, and it did not load as a data set ({brief(error)}). Check the name "
            "and your login (`hf auth login`), or give a file, as in `--datasets.0.path FILE`."
        ) from None
    parts = {spec.path: loaded}
    if isinstance(loaded, dict):
        names = split_names(spec) or (list(loaded) if len(loaded) == 1 else ["train"])
        if missing := [name for name in names if name not in loaded]:
            raise InputError(f"`{spec.path}` has no split `{missing[0]}`; set `split`. {suggest(missing[0], loaded)}")
        if not spec.split and spec.use != "eval" and held_out(names[0]):
            if saved:
                raise InputError(f"`{spec.path}` has only a split for testing. To use it, set `split: {names[0]}`.")
            log.warning("%s: reading its only split, `%s`, which is meant for testing.", spec.path, names[0])
        if not spec.split and (others := [name for name in loaded if name not in names]):
            log.warning("%s: reading the split `train`, and not %s. `split` picks others.", spec.path, others)
        parts = {f"{spec.path}, split {name}": loaded[name] for name in names}
    parts = {origin: with_images_encoded(part) for origin, part in parts.items()}
    folder = saved.absolute() if saved else _downloads_of(spec.path)
    rows = (
        Row(part.features.decode_example(row.value), row.where, True, folder=folder, is_from_hub=not saved)
        for origin, part in parts.items()
        for row in _rows(part.with_format("arrow").iter(_BATCH), origin)
    )
    # A set that is held in memory has no files, and is not cached.
    files: list[list[object]] = [
        [Path(file["filename"]) for file in part.cache_files] or [None] for part in parts.values()
    ]
    return Rows(
        rows, [str(folder), *parts, *(repr(part.features) for part in parts.values()), *itertools.chain(*files)]
    )


def _downloads_of(name: str) -> Path:
    """The folder of a Hub set's own files. A set that keeps its images as files names them there."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["datasets", *name.split("/")])).absolute()


def _parquet_batches(file: BinaryIO, path: Path) -> Iterator[pyarrow.RecordBatch]:
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        if group.total_byte_size > _MAX_RECORD_BYTES * max(group.num_rows, 1):
            raise too_large(f"{path}, row group {index + 1}")
        # A repeated value is stored once, so every row may be as large as its entire row group.
        size = min(max(MAX_BYTES // 4 // max(group.total_byte_size, 1), 1), _BATCH)
        yield from parquet.iter_batches(size, row_groups=[index], use_threads=False)


def _arrow_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    mapped = pyarrow.memory_map(str(path))
    if mapped.read_at(6, 0) == b"ARROW1":
        reader = pyarrow.ipc.open_file(mapped)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(pyarrow.ipc.open_stream(mapped))


def _rows(batches: Iterable[pyarrow.RecordBatch | pyarrow.Table], origin: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        # The rows of these types share their bytes, so `nbytes` says nothing about one of them.
        shared = any(kind in str(batch.schema.types) for kind in ("dictionary<", "_view"))
        step = 1 if shared or batch.nbytes > MAX_RECORD_CHARACTERS else _BATCH
        for start in range(0, len(batch), step):
            piece = batch.slice(start, step)
            if not shared and piece.nbytes > _MAX_RECORD_BYTES:
                raise too_large(f"{origin}, row {number + 1}")
            for value in piece.to_pylist():
                number += 1
                yield within_limits(Row(value, f"{origin}, row {number}", from_arrow=True))
