"""On the plain path we place an image as most families do. This compares that with a model's own code."""

import numpy as np
import torch

from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, brief
from rlhf.images import from_picture
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.layout import can_pack
from rlhf.models.scalar import ScalarModel
from rlhf.types import IMAGE_MARK, Image, Message, Record, Tokens

_LARGE_GAP = 0.05  # of the size of the hidden states


@torch.no_grad()
def check_plain_path(model: LanguageModel | ScalarModel, chat: ChatFormat) -> None:
    """Raises if they differ. The model must hold its full weights, and is checked only once."""
    inner = model.model
    if can_pack(inner.config) or not hasattr(inner.base_model, "get_image_features") or inner.tower.is_checked:
        return
    image = _noise()
    record = Record([Message(role="user", content=f"{IMAGE_MARK}What is this?", images=[image])])
    encoded = chat.encode([chat.draft_prompt(record)])[0]
    tokens = Tokens.of(encoded.ids, [0], encoded.images)
    ids = torch.tensor([encoded.ids], device=inner.device)
    is_slot = (ids == inner.config.image_token_id).long()
    inputs = {
        name: is_slot if name.endswith("token_type_ids") else torch.as_tensor(value).to(inner.device)
        for name, value in inner.tower.processor.pixels(image).items()
    }
    inputs |= {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "pixel_values": inputs["pixel_values"].to(inner.dtype),
    }
    try:
        expected = inner.base_model(**inputs, use_cache=False).last_hidden_state[0, -1].float()
        ours = (model.states([tokens]) if isinstance(model, ScalarModel) else model([tokens]).hidden)[0].float()
        gap = float((ours - expected).norm() / expected.norm())
        fault = f"its states differ by {gap:.0%} from those of its own code" if not gap <= _LARGE_GAP else ""
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:
        fault = brief(error)
    if fault:
        raise InputError(
            f"A model of the family {inner.config.model_type} cannot be trained on images here ({fault}). "
            "docs/images.md lists the families that can."
        )
    inner.tower.is_checked = True


def _noise() -> Image:
    import PIL.Image

    return from_picture(PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 160, 3), dtype=np.uint8)))
