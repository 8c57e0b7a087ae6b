"""The checks of a run whose data has images."""

from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from rlhf.config.schema import Config
from rlhf.data.examples import Examples
from rlhf.errors import InputError, Problems
from rlhf.models.io.descriptions import Description
from rlhf.models.structure import buildable, loads_without_wrapper, non_text_parts, text_config, vision_parts
from rlhf.models.vision.tower import CACHE_BYTES, most_kept_bytes
from rlhf.rollout.sampling import NO_IMAGES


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


def feature_bytes(
    config: Config, description: Description, examples: Examples[Any], samples: bool, itemsize: int
) -> float:
    """Estimates the host memory that the cache of image features can take."""
    if not samples:
        return CACHE_BYTES
    prompts = examples.take(range(0, len(examples), max(1, len(examples) // 64)))
    slots = np.mean([sum(each.stop - each.start for each in prompt.images) for prompt in prompts])
    depth = 1 + len(getattr(description.config.vision_config, "deepstack_visual_indexes", None) or ())
    count = config.rl.rollouts // config.rl.responses_per_prompt
    iteration = float(count * slots * depth * text_config(description.config).hidden_size * itemsize)
    return min(CACHE_BYTES + iteration, max(CACHE_BYTES, most_kept_bytes()))
