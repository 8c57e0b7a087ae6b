"""Opens text as people save it: gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rlhf.errors import InputError

log = logging.getLogger(__name__)

_BLOCK = 1 << 20
_MARKS = [  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    try:
        encoding = encoding or _detect_encoding(path)
        with io.TextIOWrapper(open_bytes(path), encoding=encoding) as text:
            yield text
    except UnicodeError:
        raise _undecodable(path, encoding or "utf-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short ({error}). Fetch the file again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from None


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if gzipped else path.open("rb")


def _detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        block = file.read(_BLOCK)
        for mark, encoding in _MARKS:
            if block.startswith(mark):
                return encoding
        if block.count(0) > len(block) / 8:
            return "utf-16-le" if block[1::2].count(0) > block[::2].count(0) else "utf-16-be"
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        all_ascii = True
        while block:
            # One valid multi-byte character means UTF-8: a stray byte elsewhere is then damage, not Windows-1252.
            if not decoder.decode(block).isascii():
                return "utf-8"
            all_ascii &= block.isascii()
            block = file.read(_BLOCK)
    if all_ascii:
        return "utf-8"
    log.warning("%s is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 if that is wrong.", path)
    return "cp1252"


def _undecodable(path: Path, encoding: str) -> InputError:
    line = 1
    with io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="replace") as text:
        while block := text.read(_BLOCK):
            before, damaged, _ = block.partition("\ufffd")
            line += before.count("\n")
            if damaged:
                break
    return InputError(f"{path}, line {line}: holds bytes that are not valid {encoding}. Save the file as UTF-8.")
