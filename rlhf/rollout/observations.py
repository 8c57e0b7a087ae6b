"""Turns what a tool or an environment returns into the text and the images of a message."""

import json
from contextlib import suppress

from rlhf import images
from rlhf.data.parsing.images import as_image, is_only_an_image
from rlhf.data.readers.rows import Row
from rlhf.types import IMAGE_MARK, Image, Message, with_only_real_marks

_NO_FILES = Row(None, "an observation")  # the policy may have written its text, so that names no file
_SLOT = "\U0010fff4"


def as_observation(result: object) -> Message:
    """Takes text, JSON values, Pillow images, and lists that mix text with images or their typed parts."""
    found: list[Image] = []

    def written(value: object) -> str:
        if image := _image_in(value):
            found.append(image)
            return _SLOT
        return str(value)

    items = result if isinstance(result, list | tuple) else [result]
    parts = [_image_in(item) or item for item in items]
    if any(isinstance(part, Image) for part in parts):
        texts = (p["text"] if isinstance(p, dict) and p.get("type") == "text" else p for p in parts)
        text = "".join(map(written, texts))
    elif isinstance(result, dict | list | tuple):
        text = json.dumps(result, ensure_ascii=False, default=written, skipkeys=True)
    else:
        text = str(result)
    if not found:
        return Message(content=text)
    text = with_only_real_marks(Message(content=text)).replace(f'"{_SLOT}"', _SLOT)
    return Message(content=text.replace(_SLOT, IMAGE_MARK, len(found)), images=found)


def has_images(result: object) -> bool:
    with suppress(ValueError, RecursionError):
        return "images" in as_observation(result)
    return False


def _image_in(value: object) -> Image | None:
    if isinstance(value, Image) or images.is_picture(value):
        return as_image(value, _NO_FILES)
    # A part that only points at an image, as a search result may, stays text.
    image = as_image(value, _NO_FILES) if is_only_an_image(value) else None
    return image if image and not image.fault else None
