"""Decodes and encodes images. Pillow is imported only when an image is opened."""

import base64
import functools
import hashlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard
from weakref import WeakValueDictionary

from rlhf.errors import InputError, brief
from rlhf.types import IMAGE_MARK, Image, Json, Message

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow knows more, and opens some with other programs
_THUMBNAIL = (192, 192)
_given_out: "WeakValueDictionary[str, Picture]" = WeakValueDictionary()


def from_bytes(data: bytes) -> Image:
    return Image(_digest(data), data)


def from_file(path: Path) -> Image:
    """Only the path is kept. A file that cannot be read gives an image with a fault."""
    try:
        if not path.is_file():
            return faulty(f"there is no image file {path}. A path is relative to the data file", str(path))
        with path.open("rb") as file:
            return Image(hashlib.file_digest(file, "sha256").hexdigest()[:32], str(path))
    except (OSError, ValueError) as error:
        return faulty(f"the image {path} cannot be read ({brief(error)})", str(path))


def is_picture(value: object) -> "TypeGuard[Picture]":
    """Whether it is a Pillow image, which none can be before something has imported Pillow."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def from_picture(picture: "Picture") -> Image:
    try:
        _check_size(picture, "an image")
        _upright_rgb(picture).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    except InputError as error:
        return faulty(str(error).rstrip("."))
    except (OSError, ValueError, SystemError) as error:
        return faulty(f"an image of {picture.width} x {picture.height} cannot be used ({brief(error)})")
    return from_bytes(buffer.getvalue())


def faulty(cause: str, source: str = "") -> Image:
    """The fault is raised when a model needs the image, since a model that reads only text skips its record."""
    return Image(_digest(cause.encode(errors="replace")), source, cause)


def checked_size(image: Image) -> tuple[int, int]:
    """Returns the width and height as `decode` gives them, and raises if `decode` would."""
    from_sideways = (5, 6, 7, 8)  # EXIF orientations
    with _opened(image) as picture:
        size = picture.size[:: -1 if picture.getexif().get(0x0112) in from_sideways else 1]
        picture.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
        picture.load()
        # Pillow turns a TIFF upright itself, as it loads it.
        return picture.size if picture.format == "TIFF" else (size[0], size[1])


def decode(image: Image) -> "Picture":
    with _opened(image) as picture:
        return _upright_rgb(picture)


def pictures(images: Sequence[Image]) -> "list[Picture]":
    """Decodes images for a user's code. The rollouts of one prompt get the same objects."""
    found = []
    for image in images:
        found.append(picture := _given_out.get(image.digest) or decode(image))
        _given_out[image.digest] = picture
    return found


def data_url(image: Image) -> str:
    """Holds the file's own bytes, so that it reads back as the same image."""
    with _opened(image) as picture:
        kind = "image/jpeg" if picture.format == "MPO" else picture.get_format_mimetype()  # type: ignore[attr-defined]
    return f"data:{kind};base64,{base64.b64encode(_read(image)).decode()}"


@functools.lru_cache(32)
def thumbnail(image: Image) -> str:
    """Returns a data URL of a few kilobytes."""
    with _opened(image) as picture:
        picture.draft(None, _THUMBNAIL)
        small = _upright_rgb(picture)
    small.thumbnail(_THUMBNAIL)
    small.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def named_images(message: Message, name: Callable[[Image], str] = lambda image: image.digest) -> dict[str, Json]:
    """Returns the message as JSON values."""
    return {**message, "images": list(map(name, message["images"]))} if "images" in message else {**message}


def openai_part(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def with_parts(message: Message, part: Callable[[Image], Json], mark: str = IMAGE_MARK) -> dict[str, Json]:
    """Returns the message with a list of typed parts as its content, if it has images."""
    others: dict[str, Json] = {key: value for key, value in message.items() if key != "images"}
    if not message.get("images"):
        return others
    parts, images = [], iter(message["images"])
    for index, text in enumerate(message["content"].split(mark)):
        parts += [part(next(images))] if index else []
        parts += [{"type": "text", "text": text}] if text else []
    return others | {"content": parts}


@contextmanager
def _opened(image: Image) -> "Iterator[Picture]":
    """Reads only the header, and explains an error in the block."""
    if image.fault:
        raise InputError(f"{image.fault}.")
    try:
        import PIL.Image
    except ImportError:
        raise InputError("images need Pillow. Install it: pip install 'rlhf-toolkit[images]'.") from None
    name = f"the image {image.source}" if isinstance(image.source, str) else "an image"
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            picture = PIL.Image.open(io.BytesIO(_read(image)), formats=_FORMATS)
        with picture:
            _check_size(picture, name)
            yield picture
    except PIL.Image.DecompressionBombError:
        raise _too_large(name) from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{name} is not one of {', '.join(_FORMATS)}. Convert it, or remove the record.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} is broken ({brief(error)}). Replace it, or remove the record.") from None


def _read(image: Image) -> bytes:
    if isinstance(image.source, bytes):
        return image.source
    if _digest(data := Path(image.source).read_bytes()) != image.digest:
        raise InputError(f"the image {image.source} has changed since the data was read. Restore it, or start anew.")
    return data


def _check_size(picture: "Picture", name: str) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> InputError:
    return InputError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.")


def _upright_rgb(picture: "Picture") -> "Picture":
    """Returns the image as a viewer shows it. A plain conversion turns transparency black, and 16 bits white."""
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
