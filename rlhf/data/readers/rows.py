"""What the file readers produce, and the limits that they share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rlhf.errors import InputError
from rlhf.types import Json

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 200
MAX_MESSAGES = 50_000
ROWS_TO_SNIFF = 200  # the rows that are inspected to infer what a column means
MAX_BYTES = 256_000_000  # the most of a file in memory at once, for formats that cannot be read by record


@dataclass(slots=True)
class Row:
    value: Json
    where: str  # the file and line, for messages
    from_arrow: bool = False  # Arrow pads each object in a column with the keys of all the others
    checks_weights: bool = True  # validate message weights, which matter only when training on replies
    folder: Path | None = None  # what an image's path is relative to. With None, no file is read.
    is_from_hub: bool = False  # then an image must be inside `folder`

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")


@dataclass(frozen=True)
class Rows:
    """A data set that was found, and not yet read."""

    rows: Iterator[Row]
    inputs: list[object]  # the cache key's inputs, which determine its content


def numbered(values: Iterable[Json], origin: str) -> Iterator[Row]:
    from_arrow = hasattr(values, "features")  # true for a `datasets.Dataset`
    if from_arrow and not getattr(values, "_format_type", None):
        values = with_images_encoded(values)
    folder = Path.cwd()
    return (Row(value, f"{origin}, row {n}", from_arrow, folder=folder) for n, value in enumerate(values, start=1))


def with_images_encoded(dataset: Any) -> Any:
    """Stops the `datasets` library from decoding images, so that they stay small and their size is checked first."""

    def images_in(feature: object) -> Iterator[Any]:
        if isinstance(feature, dict | list):
            for part in feature.values() if isinstance(feature, dict) else feature:
                yield from images_in(part)
        elif hasattr(feature, "feature"):
            yield from images_in(feature.feature)
        elif type(feature).__name__ == "Image":
            yield feature

    if not any(images_in(dataset.features)):
        return dataset
    if hasattr(dataset, "decode"):  # it is streamed
        return dataset.decode(False)
    dataset = dataset.with_format(None)  # a copy with features of its own
    for feature in images_in(dataset.info.features):
        feature.decode = False
    return dataset


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the record nests deeper than the limit of {MAX_NESTING} levels.")


def check_message_count(count: int, row: Row) -> None:
    if count > MAX_MESSAGES:
        raise row.error(f"the record has {count:,} messages, over the limit of {MAX_MESSAGES:,}. Split it.")


def within_limits(row: Row) -> Row:
    level, size = [row.value], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_RECORD_CHARACTERS:
            raise too_large(row.where)
        if not (level := [item for item in level if isinstance(item, dict | list | tuple)]):
            return row
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(row.where)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: holds NUL bytes. It is not text, or it needs an `encoding`.")
        yield line.removeprefix("\ufeff").removesuffix("\x1a")  # strips concatenated files' BOMs and DOS's EOF
