"""The model's own image processor, loaded when the first image needs it."""

import copy
import functools
import inspect
import json
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlhf.data.templates.drafts import Expansion
from rlhf.data.templates.images import BadImage
from rlhf.errors import InputError, brief, suggest
from rlhf.images import checked_size, decode
from rlhf.types import Image, Json

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_SETTINGS, _IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"
FILES = (_SETTINGS, _IMAGE_SETTINGS, "video_preprocessor_config.json")
_ONLY_THE_SHAPE = {"resample": 0, "do_rescale": False, "do_normalize": False}  # these skip most of the work


def has_vision(config: PreTrainedConfig) -> bool:
    if not getattr(config, "vision_config", None) or config.is_encoder_decoder:
        return False
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


class ImageProcessor:
    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        find_files: Callable[[], list[Path]],
        options: Mapping[str, Json],
    ) -> None:
        """`find_files` returns those of `FILES` that the model has. `options` override the settings in them."""
        self.name, self.config, self.options, self._tokenizer = name, config, dict(options), tokenizer
        self._find_files, self._lock = functools.cache(find_files), threading.RLock()
        self.for_size = functools.lru_cache(4096)(self._measure)
        self._size_of = functools.lru_cache(16)(checked_size)  # a pair's replies share their prompt's images

    @property
    def placeholder(self) -> str:
        return str(self._processor.image_token)

    @property
    def settings(self) -> dict[str, Json]:
        return json.loads(self._processor.image_processor.to_json_string())

    def inputs(self) -> list[object]:
        return [self.config.image_token_id, self.options, *(path.read_bytes() for path in self._find_files())]

    def prepare(self, picture: "Picture", **options: Json) -> dict[str, Any]:
        """Returns the model's inputs for a text that is only this image."""
        with self._lock:  # a tokenizer cannot serve two threads
            texts = {"text": [self.placeholder], "add_special_tokens": False, "padding": False}
            return dict(self._processor(images=[[picture]], return_tensors="pt", **texts, **options))

    def pixels(self, image: Image) -> dict[str, Any]:
        return self.prepare(decode(image))

    def save_options(self, folder: Path) -> None:
        """Writes `options` into the processor files in `folder`, so that an export sees images as it was trained to."""
        if self.options:
            own, nested = self.settings, self._read(folder / _SETTINGS)
            if "image_processor" in nested:
                (folder / _SETTINGS).write_text(json.dumps(nested | {"image_processor": own}, indent=2), "utf-8")
            if "image_processor" not in nested or (folder / _IMAGE_SETTINGS).exists():
                named = {"processor_class": self._kind().__name__}
                (folder / _IMAGE_SETTINGS).write_text(json.dumps(own | named, indent=2), "utf-8")

    def check(self) -> None:
        """Loads the processor, and tries its options."""
        try:
            self.for_size((256, 256))
        except BadImage as cause:
            raise InputError(f"`model.image_options` do not work with {self.name}: {cause}") from None

    def expansion(self, image: Image) -> Expansion:
        try:
            size = self._size_of(image)
        except InputError as cause:
            raise BadImage(str(cause)) from None
        return self.for_size(size)._replace(image=image)

    def _measure(self, size: tuple[int, int]) -> Expansion:
        """An image's tokens depend only on its size, so a blank one of that size gives them."""
        processor, slot = self._processor, self.config.image_token_id
        import PIL.Image  # by now, a missing Pillow has been reported

        try:
            found = self.prepare(PIL.Image.new("RGB", size), **_ONLY_THE_SHAPE)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise BadImage(f"the processor refuses an image of {size[0]} x {size[1]} ({brief(error)}).") from None
        ids, grid = found["input_ids"][0].tolist(), None
        if not ids.count(slot):
            raise BadImage(f"an image of {size[0]} x {size[1]} gives the model no tokens. Scale it up.")
        if "image_grid_thw" in found:
            _, height, width = (found["image_grid_thw"][0] // processor.image_processor.merge_size).tolist()
            grid = height, width
        with self._lock:
            text = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(Image("", ""), text, slot, ids.count(slot), grid)

    @functools.cached_property
    def _processor(self) -> Any:
        if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
            raise InputError("Images need transformers 5.27 or later. Install it: pip install 'rlhf-toolkit[images]'.")
        if not (files := self._find_files()):
            raise InputError(f"{self.name} has no {_IMAGE_SETTINGS}, which images need. Copy its base model's there.")
        try:
            processor = self._load(files[0].parent)
        except Exception as error:  # transformers has no common error type
            raise InputError(f"The image processor of {self.name} did not load ({brief(error)}).") from None
        known = {*processor.image_processor.valid_kwargs.__annotations__}
        if unknown := sorted(self.options.keys() - known):
            raise InputError(f"`model.image_options`: {self.name} has no `{unknown[0]}`. {suggest(unknown[0], known)}")
        fixed = getattr(processor, "images_kwargs", None) or {}
        if overruled := [key for key, value in self.options.items() if fixed.get(key, value) != value]:
            raise InputError(
                f"`model.image_options`: the processor of {self.name} overrules `{overruled[0]}`. Remove it."
            )
        if not getattr(processor, "image_token", None) or getattr(self.config, "image_token_id", None) is None:
            raise InputError(
                f"{self.name} ({self.config.model_type}) has no image token. Train another family on images."
            )
        return processor

    def _load(self, folder: Path) -> Any:
        """`from_pretrained` would also load the part for videos, which needs torchvision."""
        kind, own = self._kind(), transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        # Qwen's processors have `max_pixels` as a second name for a part of `size`, and only the constructor maps it.
        values = {key: value for key, value in own.to_dict().items() if key not in ("min_pixels", "max_pixels")}
        wanted = inspect.signature(kind).parameters
        arguments = {key: value for key, value in self._read(folder / _SETTINGS).items() if key in wanted}
        arguments |= dict.fromkeys(kind.get_attributes()) | {"image_processor": type(own)(**values | self.options)}
        unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return unchecked(**arguments | {"tokenizer": copy.deepcopy(self._tokenizer)})

    def _kind(self) -> Any:
        named = next(filter(None, (self._read(path).get("processor_class") for path in self._find_files())), "")
        return getattr(transformers, named, None) or transformers.PROCESSOR_MAPPING[type(self.config)]

    @staticmethod
    def _read(path: Path) -> dict[str, Json]:
        return json.loads(path.read_bytes()) if path.is_file() else {}
