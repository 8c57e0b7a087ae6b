"""Attention in which an image's tokens see all of that image, and not only its earlier tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rlhf.backends import to_device
from rlhf.backends.attention import masked_attention, repeat_kv
from rlhf.models.families import family_of
from rlhf.models.structure import text_config
from rlhf.models.vision.rows import ImageRows
from rlhf.types import Ints


class BidirectionalImages:
    """The backend's causal kernel runs on every row, and this computes the images' rows again."""

    def __init__(
        self, rows: Sequence[Ints], blocks: Sequence[tuple[int, range]], kinds: Sequence[str], device: torch.device
    ) -> None:
        """`blocks` has each image's sequence and positions, and `kinds` the kinds of layer that this applies to."""
        self.kinds = kinds
        self.blocks = [(to_device(rows[index][: block.stop], device), block) for index, block in blocks]

    def __call__(
        self, causal: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """All tensors are [tokens, heads, head size]."""
        if ("sliding" if window else "full") not in self.kinds:
            return causal
        outputs = []
        for rows, block in self.blocks:
            first = max(0, block.start + 1 - window) if window else 0
            positions = torch.arange(first, block.stop, device=query.device)
            mask = positions[block.start - first :, None] - positions < (window or block.stop)
            queries = query.index_select(0, rows[block.start :]).transpose(0, 1)[None].to(value.dtype)
            keys, values = (
                repeat_kv(each.index_select(0, rows[first:]).transpose(0, 1)[None].to(value.dtype), queries)
                for each in (key, value)
            )
            outputs.append(masked_attention(queries, keys, values, mask, scale, None)[0].transpose(0, 1))
        places = torch.cat([rows[block.start :] for rows, block in self.blocks])
        return causal.index_copy(0, places, torch.cat(outputs).to(causal.dtype))


def bidirectional_images(
    config: PreTrainedConfig | None, images: ImageRows | None, rows: Sequence[Ints], device: torch.device
) -> BidirectionalImages | None:
    """Returns None if causal attention is right for these rows."""
    if config is None or not (images and images.found and (record := family_of(config).images)):
        return None
    kinds = record.bidirectional(text_config(config))
    return BidirectionalImages(rows, images.blocks(), kinds, device) if kinds else None
