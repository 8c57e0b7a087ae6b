"""A frozen vision tower, and a cache of what it has computed.

It runs outside the language model's forward pass. So a policy and its reference share it, and no rank waits for another
rank's images.
"""

import inspect
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.errors import InputError
from rlhf.models.structure import non_text_parts
from rlhf.models.vision.processor import ImageProcessor
from rlhf.types import Image
from rlhf.world import World

CACHE_BYTES = 1 << 29  # on the host, between iterations
Dtypes = tuple[torch.dtype, torch.dtype]  # of the matmuls and of the weights


class Tower:
    """An image's features are [depth, slots, hidden size]: its embeddings, then what the first layers add to them."""

    def __init__(self, processor: ImageProcessor, load: Callable[[Dtypes], PreTrainedModel]) -> None:
        """`load` returns the entire model, still memory-mapped but for its vision parts."""
        self.processor, self._load = processor, load
        self.dtypes: Dtypes = torch.float32, torch.float32
        self.is_checked = False  # against the model's own code, on the plain path
        self._body: Any = None
        self._cache, self._is_keeping = OrderedDict[str, Tensor](), False
        self._lock = threading.RLock()  # a reward model may score on another thread

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def adopt(self, model: PreTrainedModel) -> None:
        """Uses the vision parts that `model` holds, if any, in place of a second copy. They must not be sharded."""
        if hasattr(model.base_model, "get_image_features"):
            self._body = model.base_model

    def features(self, image: Image, device: torch.device) -> Tensor:
        """Returns them on the host. `device` is where the tower runs."""
        with self._lock:
            if (found := self._cache.pop(image.digest, None)) is None:
                with torch.no_grad():
                    found = image_features(self._on(device), self.processor.pixels(image), device).cpu()
            self._cache[image.digest] = found
            self._trim()
            return found

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """The cache may grow far larger during the block, which is one iteration."""
        self._is_keeping = True
        try:
            yield
        finally:
            with self._lock:
                self._is_keeping = False
                self._trim()

    @torch.no_grad()
    def spread(self, images: Sequence[Image], world: World) -> None:
        """Splits an iteration's images across the ranks, which then exchange the features. All must call this."""
        distinct = list(dict.fromkeys(images)) if self._is_keeping and world.size > 1 else []

        def own_share(start: int) -> dict[str, Tensor]:
            return {
                each.digest: self.features(each, world.device) for each in world.share(distinct[start:][: world.size])
            }

        for start in range(0, len(distinct), world.size):  # one image from each rank, so that no message is huge
            shares = world.each(partial(own_share, start))
            with self._lock:
                self._cache.update(pair for share in shares for pair in share.items())
                self._trim()

    def _is_same_as(self, other: "Tower") -> bool:
        """Whether both have equal weights and settings, as a policy and a reward model from one base have."""
        if self.processor.settings != other.processor.settings:
            return False
        own, theirs = (_weights(tower._load(tower.dtypes)) for tower in (self, other))
        return len(own) == len(theirs) and all(
            torch.equal(a.float(), b.float()) for a, b in zip(own, theirs, strict=True)
        )

    def _on(self, device: torch.device) -> Any:
        if self._body is None:
            body = (model := self._load(self.dtypes)).base_model
            parts = non_text_parts(model)
            for name in [name for name, child in body.named_children() if child not in parts]:
                setattr(body, name, nn.Identity())
            for weight in body.parameters():
                weight.data = weight.data.to(device, self.dtypes[1])
            self._body = body.requires_grad_(False).to(device)
        return self._body

    def _trim(self) -> None:
        limit = max(CACHE_BYTES, most_kept_bytes()) if self._is_keeping else CACHE_BYTES
        excess = sum(each.nbytes for each in self._cache.values()) - limit
        while excess > 0:
            excess -= self._cache.popitem(last=False)[1].nbytes


@cache
def most_kept_bytes() -> int:
    """All the ranks of a host together may fill a quarter of its memory. Past that, features are computed again."""
    return psutil.virtual_memory().total // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def share_tower(model: PreTrainedModel, theirs: Tower | None) -> None:
    """Gives `model` the starting policy's tower if its own is the same, so that an image is encoded once for both."""
    if (own := getattr(model, "tower", None)) and theirs and own._is_same_as(theirs):
        model.tower = theirs


def tower_of(model: PreTrainedModel) -> Tower:
    if not (tower := getattr(model, "tower", None)):
        raise InputError(f"{model.name_or_path} has no vision tower, so it cannot read a prompt with images.")
    return tower


def image_features(body: Any, inputs: dict[str, Any], device: torch.device) -> Tensor:
    """Runs the tower and its projector on the processor's output for one image."""
    wanted = inspect.signature(body.get_image_features).parameters
    given = {name: torch.as_tensor(value).to(device) for name, value in inputs.items() if name in wanted}
    given["pixel_values"] = given["pixel_values"].to(body.dtype)
    output = body.get_image_features(**given, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels])


def _weights(model: PreTrainedModel) -> list[Tensor]:
    return [weight for part in non_text_parts(model) for weight in part.parameters()]
