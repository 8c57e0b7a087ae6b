"""Opens text files, compressed or not, in any common encoding and with any line ending."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from rlhf.errors import InputError, excerpt
from rlhf.redaction import redact

log = logging.getLogger(__name__)

# Unicode and Windows' main code pages. With all encodings allowed, chardet reads a lone £ as a DOS or Mac letter.
_ENCODINGS = """utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be
    cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp874 cp932 cp949 gb18030 big5hkscs""".split()  # noqa: SIM905
_DETECTION_BYTES = 4 << 20
# chardet weighs every byte, so much ASCII would make it take Russian or Chinese for a Western language.
_LONG_ASCII = re.compile(rb"\A[\x01-\x7f]*\Z|(?<![\x80-\xff])[\x01-\x7f]{200,}(?=[\x01-\x7f]{40}|\Z)")
_FIX = "Save the file as UTF-8 or, for a data set, set `encoding` (`--encoding` in `rlhf data`)."


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    encoding = encoding or _detect_encoding(path)
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, encoding) as text:
            yield text
    except UnicodeDecodeError as error:
        before = redact(error.object[: error.start].decode(encoding, "replace"))
        context = before[-40:] + excerpt(error.object[error.start :].decode(encoding, "replace"), 40)
        raise InputError(f"{path}: holds bytes that are not valid {encoding}, in {context!r}. {_FIX}") from None
    except UnicodeError as error:  # such as UTF-16 with no byte-order mark
        raise InputError(f"{path}: cannot be read as {encoding} ({error}). {_FIX}") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(b"\x28\xb5\x2f\xfd"):
                import pyarrow  # unlike `zstandard`, it notices a truncated file

                yield io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            else:
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek().startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"{path}: cannot be read ({cause}). Check the path and its permissions.") from None
        raise InputError(f"{path}: the data is damaged or cut short ({error}). Fetch the file again.") from None


def _detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        start = _LONG_ASCII.sub(b"", file.read(_DETECTION_BYTES))
    guess = chardet.detect(start, max_bytes=4096, include_encodings=_ENCODINGS, compat_names=False)
    encoding = guess["encoding"] or "utf-8"
    if not encoding.startswith("utf-8"):
        words = re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", start[: 1 << 16].decode(encoding, "replace"))[:5]
        shown = f", which gives {' '.join(words)!r}" if words else ""
        log.warning("%s is not UTF-8, so it is read as %s%s. Is that wrong? %s", path, encoding, shown, _FIX)
    return encoding
