"""Finds a record's images, in its messages' typed parts or in a column, and matches them to its marks."""

import base64
import functools
import os
import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from rlhf import images
from rlhf.data.readers.cells import Fields, is_empty, parsed
from rlhf.data.readers.rows import MAX_BYTES, Row
from rlhf.errors import brief, excerpt
from rlhf.types import IMAGE_MARK, Image, Json, Message, Record, as_turns, images_of

_COLUMNS = ("images", "image")
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data", "value")
# The start of a data URL, or of an image file in base64.
_BASE64 = re.compile(r"(?i:data:[^,]*;base64,)|(?=/9j/|iVBORw0KGgo|R0lGOD|UklGR\S{6}XRUJQ)")
_MEDIA_FILE = re.compile(
    r"(?i)^data:(image|audio|video)/|^(https?|file)://"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|avif|heic|svg|wav|mp[34]|flac)$"
)


def is_media(value: Json, column: str) -> bool:
    """Whether a cell holds media. An `image` column may name a container image instead."""
    value = parsed(value)
    if isinstance(value, str):
        text = value.strip()
        return bool(text) if column.endswith("s") else bool(_BASE64.match(text) or _MEDIA_FILE.search(text))
    if isinstance(value, list | dict):
        return any(item is not None for item in (value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float | None)


def is_image_part(part: Json) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in _PART_TYPES or (not part.get("type") and part.get("image") is not None)


def is_only_an_image(part: Json) -> bool:
    """A tool's data may describe an image, as a search result does. It then has other keys, or an address."""
    if not isinstance(part, dict) or part.get("type") not in _PART_TYPES or str(part.get("url")).startswith("http"):
        return False
    return {key for key in part if part[key] is not None} <= {"type", "index", "detail", "mimeType", *_SOURCE_KEYS}


def as_image(value: Json, row: Row) -> Image | None:
    """Returns None for an empty value, or for a typed part that only marks a place."""
    if isinstance(value, dict):
        given = (value[key] for key in _SOURCE_KEYS if not is_empty(value.get(key)))
        if is_image_part(value) or value.keys() & set(_SOURCE_KEYS):
            return as_image(next(given, None), row)
    if is_empty(value):
        return None
    if isinstance(value, Image):
        return value
    if isinstance(value, bytes | bytearray):
        return images.from_bytes(bytes(value))
    if images.is_picture(value):
        return images.from_picture(value)
    if isinstance(value, str | os.PathLike):
        return _from_text(str(value).strip(), row)
    return images.faulty(f"an image should be a path, bytes or a data URL, not {excerpt(repr(value), 60)}")


class ImageColumns:
    """Reads the images of one data set's records, in their order."""

    def __init__(self, first: Fields, columns: Mapping[str, str | None], notes: Counter[str]) -> None:
        """`first` is the first row, and `columns` the data set's key of that name."""
        self._renamed = {ours.lower(): theirs.lower() for ours, theirs in columns.items() if theirs}
        self._notes, self._expects_images = notes, False
        known = {*_COLUMNS, *map(str.lower, columns), *self._renamed.values()}
        likely = (name for name in first if re.search("image|img|picture|photo|screenshot", name))
        self._unread = next((name for name in likely if name not in known and _has_an_image_file(first[name])), None)

    def place(self, record: Record, fields: Fields, row: Row) -> set[str]:
        """Gives each mark its image. Returns the columns that were for images, which rewards then do not get."""
        if not (self._expects_images or self._unread or "images" in fields or "image" in fields or _has_parts(record)):
            return set()
        names = _place(record, fields, row, self._expects_images)
        if record.images:
            self._expects_images = True
        elif name := self._unread:
            self._notes[f"have images in `{name}`, which the model sees only with `columns: {{images: {name}}}`"] += 1
        return names | {self._renamed.get(name, name) for name in names}


def _has_parts(record: Record) -> bool:
    is_in_prompt = any("images" in message for message in record.messages)
    return is_in_prompt or any("images" in turn for reply in record.replies for turn in as_turns(reply))


def _place(record: Record, fields: Fields, row: Row, expects_images: bool) -> set[str]:
    """Unless the data set `expects_images`, or the record has a column for them, a mark is just text."""
    asked = [message for message in record.messages if message["role"] != "assistant"]
    has_marks = any(IMAGE_MARK in message["content"] for message in asked)
    names = [name for name in _COLUMNS if name in fields and _holds_images(fields[name], name, row, has_marks)]
    listed = next(filter(None, (listed_images(fields[name], row) for name in names)), [])
    turns = [*record.messages, *(turn for reply in record.replies for turn in as_turns(reply))]
    if not (listed or (has_marks and (names or expects_images)) or any("images" in turn for turn in turns)):
        return set(names)

    if not asked:
        record.messages.insert(0, Message(role="user", content=""))
        asked = record.messages[:1]
    question = next((message for message in asked if message["role"] == "user"), asked[0])
    if not any(images_of([turn]) for turn in turns):
        if listed and not has_marks:  # as in TRL, they then come before the first question
            question["content"] = IMAGE_MARK * len(listed) + question["content"]
        fault = _hand_out(listed, asked)
    else:
        fault = _typed_fault(turns, listed)
    if fault:
        question["images"] = [images.faulty(fault)]
    return set(names)


def _holds_images(value: Json, column: str, row: Row, has_marks: bool) -> bool:
    if is_media(value, column) or is_empty(value) or isinstance(parsed(value), list | dict):
        return True
    return has_marks and isinstance(value, str) and not _from_text(value.strip(), row).fault  # a file with no suffix


def _has_an_image_file(value: Json) -> bool:
    first = next(iter(items), None) if isinstance(items := parsed(value), list) else items
    return (isinstance(first, str) and is_media(first, "image")) or (isinstance(first, dict) and "bytes" in first)


def listed_images(value: Json, row: Row) -> list[Image]:
    items = items if isinstance(items := parsed(value), list | tuple) else [items]
    return [image for item in items if (image := as_image(item, row))]


def _hand_out(listed: list[Image], asked: list[Message]) -> str | None:
    counts = [message["content"].count(IMAGE_MARK) for message in asked]
    if sum(counts) != len(listed):
        return _mismatch(sum(counts), len(listed))
    unplaced = iter(listed)
    for message, count in zip(asked, counts, strict=True):
        if count:
            message["images"] = [next(unplaced) for _ in range(count)]
    return None


def _typed_fault(turns: list[Message], listed: list[Image]) -> str | None:
    for turn in (turn for turn in turns if "images" in turn):
        if turn["role"] == "assistant":
            return "a reply holds an image, and the model writes only text. Move it to a user's message"
        if (marks := turn["content"].count(IMAGE_MARK)) != len(turn["images"]):
            return _mismatch(marks, len(turn["images"]))
    if len(listed) not in (0, len(images_of(turns))):  # some sets list the same images in both places
        return "it has images in its messages, and others in a column. Keep them in one place"
    return None


def _mismatch(marks: int, count: int) -> str:
    return f"it has {marks} `{IMAGE_MARK}` marks or image parts, and {count} images. Give each image one mark"


def _from_text(text: str, row: Row) -> Image:
    if start := _BASE64.match(text):
        try:
            return images.from_bytes(base64.b64decode(text[start.end() :]))
        except ValueError:
            return images.faulty("an image's base64 text is cut off or damaged. Encode it again")
    member = re.fullmatch(r"zip://(.+)::(.+)", text)  # as `datasets` names a file in an archive
    text = member[2] if member else text
    path = unquote(text.removeprefix("file://")) if text.startswith("file://") else text
    if re.match(r"\w\w+://", path):
        return images.faulty(
            f"the image {excerpt(text, 80)} is a URL, and none is fetched. Download it, and give its path"
        )
    if row.folder is None:
        return images.faulty(f"{excerpt(text, 80)!r} is not an image, and no file is read here. Give a data URL")
    found = Path(os.path.abspath(row.folder / os.path.expanduser(path.replace("\\", "/"))))
    if row.is_from_hub and not found.is_relative_to(row.folder):
        return images.faulty(
            f"a data set from the Hub cannot name a local file, such as {excerpt(text, 80)}. If you trust it, "
            "download it, and give the path of its data file"
        )
    if row.is_from_hub and not found.exists():
        return images.faulty(
            f"the image {excerpt(text, 80)} did not come with the data. Fetch the set with `hf download --repo-type "
            "dataset`, and give the path of its data file"
        )
    return _from_archive(found, member[1]) if member else images.from_file(found)


def _from_archive(archive: Path, name: str) -> Image:
    try:
        with _opened_archive(archive, archive.stat().st_mtime_ns).open(name) as file:
            return images.from_bytes(file.read(MAX_BYTES))
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        return images.faulty(f"the image {name} cannot be read from {archive} ({brief(error)})")


@functools.lru_cache(1)
def _opened_archive(path: Path, modified: int) -> zipfile.ZipFile:
    """It stays open, since reading its index for each image would take quadratic time."""
    return zipfile.ZipFile(path)
