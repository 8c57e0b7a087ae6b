"""The checks of a run whose data has images."""

import logging

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from rlhf.config.schema import Config
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, Problems, brief
from rlhf.images import from_picture
from rlhf.models.io.descriptions import Description
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.layout import can_pack
from rlhf.models.scalar import ScalarModel
from rlhf.models.structure import buildable, loads_without_wrapper, non_text_parts, vision_parts
from rlhf.rollout.sampling import NO_IMAGES
from rlhf.types import IMAGE_MARK, Image, Message, Record, Tokens

log = logging.getLogger(__name__)

_LARGE_GAP = 0.05  # of the size of the hidden states


def check_settings(config: Config, description: Description, samples: bool, problems: Problems) -> None:
    assert description.processor
    with problems.collect():
        description.processor.check()
    if config.model.random_init and not config.model.train_vision:
        problems.add("With `model.random_init` the vision tower is random too. Set `model.train_vision: true`.")
    if (lora := config.model.lora) and lora.export == "adapter" and loads_without_wrapper(description.config):
        problems.add(
            f"An adapter for {description.name} would load only on its text model, which sees no images. Use "
            "`model.lora.export: merged`."
        )
    if samples and config.sampling.server:
        problems.add(f"The data has images. {NO_IMAGES}")
    if samples and config.rl.reference_triton and config.uses_reference:
        problems.add("The data has images, which a Triton server does not get. Remove `rl.reference_triton`.")
    if samples and config.has_teacher and config.distill.is_served:
        problems.add(
            "The data has images, which a teacher's server does not get. Give `distill.teacher` a local model."
        )


def check_training(has_images: bool, is_sharded: bool, problems: Problems) -> None:
    if not has_images:
        problems.add("`model.train_vision` needs a model that sees images, and data that has some. Remove it.")
    if is_sharded:
        problems.add(
            "`model.train_vision` needs the entire tower on each rank. Launch with configs/zero2.yaml or "
            "configs/ddp.yaml, and without `parallel` keys."
        )


def check_tower_is_frozen(model: PreTrainedModel) -> None:
    if any(weight.requires_grad for part in vision_parts(model) for weight in part.parameters()):
        raise InputError(
            "`model.lora.modules_to_save` names a part of the vision tower, which is frozen. Remove it, or set "
            "`model.train_vision: true`."
        )


def check_reads_same_images(other: Description, policy: Description, role: str) -> None:
    """A teacher or a critic reads the policy's ids, so it must make as many tokens of an image."""
    assert policy.processor
    if not other.processor:
        raise InputError(
            f"The data has images, and the {role} {other.name} reads only text. Choose one that sees them."
        )
    other.processor.check()
    for size in ((640, 480), (200, 1500), (3000, 2000)):
        own, theirs = (each.for_size(size) for each in (policy.processor, other.processor))
        if (own.slots, own.grid) != (theirs.slots, theirs.grid):
            raise InputError(
                f"The {role} {other.name} makes {theirs.slots:,} tokens of an image of {size[0]} x {size[1]}, and "
                f"{policy.name} makes {own.slots:,}. Choose one of the same family, or set `model.image_options`, "
                "which applies to both."
            )


def tower_parameters(description: Description) -> int:
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(buildable(description.config))
    return sum(weight.numel() for part in non_text_parts(body) for weight in part.parameters())


@torch.no_grad()
def check_plain_path(model: LanguageModel | ScalarModel, chat: ChatFormat) -> None:
    """On the plain path we place an image as most families do. This compares that with the model's own code."""
    inner = model.model
    if can_pack(inner.config) or not hasattr(inner.base_model, "get_image_features"):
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


def _noise() -> Image:
    import PIL.Image

    return from_picture(PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 160, 3), dtype=np.uint8)))
