"""Puts a text model back into the multimodal wrapper that transformers loaded it out of, as it does Qwen3.5's."""

import copy
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from rlhf.models.io.descriptions import Description, optional_file
from rlhf.models.io.quantized import forget_quantization
from rlhf.models.io.streaming import Named

log = logging.getLogger(__name__)

_TABLE, _HEAD = "embed_tokens.weight", "lm_head."
_DRAFT = "mtp."  # a head for speculative decoding, which transformers does not load


@dataclass
class Wrapper:
    """The starting model's other tensors stay in their files until the export."""

    config: PreTrainedConfig
    body: str  # the prefix of the text model's names
    head: str  # and that of its output head's
    rest: Mapping[str, Callable[[], Tensor]]

    def weights(self, text: Iterable[Named]) -> Iterator[Named]:
        for name, tensor in text:
            if _HEAD in name:
                yield self.head + name.rpartition(_HEAD)[2], tensor
            else:
                yield name if name.startswith(self.body) else self.body + name.removeprefix("model."), tensor
        yield from ((name, read()) for name, read in self.rest.items())

    def config_around(self, text: PreTrainedConfig) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        config.text_config, config.dtype = copy.deepcopy(text), text.dtype
        config.text_config.architectures, config.tie_word_embeddings = None, text.tie_word_embeddings
        forget_quantization(config)
        return config


def wrapper_of(description: Description, loaded: PreTrainedConfig) -> Wrapper | None:
    """Returns None if the model that was loaded is all there is."""
    if hasattr(loaded, "text_config") or not hasattr(description.config, "text_config"):
        return None
    if description.trained:
        start = description.trained
        return None if start.config.model.random_init else wrapper_of(start.start, loaded)
    tensors, quantized = _tensors(description)
    body = min((name.removesuffix(_TABLE) for name in tensors if name.endswith(f".{_TABLE}")), key=len, default="")
    head = next((name[: name.index(_HEAD)] for name in tensors if _HEAD in name), "") + _HEAD
    others = [name for name in tensors if not name.startswith((body, head))]
    # The export has no quantization config, so it can hold no quantized tensor.
    left_out = quantized.intersection(others)
    if not others or not all(name.startswith(_DRAFT) for name in left_out):
        log.warning("Only the text model is exported, since the rest of %s is not plain safetensors.", description.base)
        return None
    kept = [name for name in others if not (left_out and name.startswith(_DRAFT))]
    return Wrapper(description.config, body, head, {name: tensors[name] for name in kept})


def _tensors(description: Description) -> tuple[dict[str, Callable[[], Tensor]], set[str]]:
    """Returns a reader for each of the starting model's tensors, and the names of those that are quantized."""
    if description.in_memory:
        return description.in_memory.tensors(), set()
    find = partial(optional_file, description.base, revision=description.base_revision)
    index = find("model.safetensors.index.json")
    files = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ["model.safetensors"]
    readers, quantized = dict[str, Callable[[], Tensor]](), set()
    for path in filter(None, map(find, sorted(files))):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                readers[name] = partial(_read, path, name)
                if file.get_slice(name).get_dtype().startswith(("F8", "U8", "I8")):
                    quantized.add(name)
    return readers, quantized


def _read(path: str, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
