"""What images change in a forward pass: the embeddings of their rows, the positions, and which rows are equal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.backends import to_device
from rlhf.errors import InputError
from rlhf.models.families import family_of
from rlhf.models.structure import text_config
from rlhf.models.vision.tower import tower_of
from rlhf.types import Image, Images, Ints, PlacedImage


def slots_of(ids: Ints, placed: PlacedImage) -> Ints:
    """The positions that take the image's embeddings. Markers of rows and columns may lie between them."""
    return placed.start + np.flatnonzero(ids[placed.start : placed.stop] == ids[placed.start])


def sharing_keys(sequences: Sequence[Ints], images: Sequence[Images]) -> list[Ints]:
    """Returns the ids, with a negative number for each slot of each image, since all slots have the same id."""
    keys: list[Ints] = [ids.astype(np.int64) for ids in sequences]
    firsts, used = dict[Image, int](), 0
    for ids, own, placed in zip(sequences, keys, images, strict=True):
        for each in placed:
            slots = slots_of(ids, each)
            if each.image not in firsts:
                firsts[each.image], used = used, used + len(slots)
            own[slots] = -1 - firsts[each.image] - np.arange(len(slots))
    return keys


def has_grid_positions(config: PreTrainedConfig) -> bool:
    """Whether RoPE has three axes (M-RoPE), so that an image's slots are numbered by row and column."""
    if record := family_of(config).images:
        return record.grid_positions
    return "mrope_section" in (getattr(text_config(config), "rope_parameters", None) or {})


def grid_positions(length: int, images: Images) -> Ints:
    """Returns [3, length]. Text has one position on all three axes, and goes on after an image's longer side."""
    positions = np.tile(np.arange(length), (3, 1))
    for _, start, stop, grid in images:
        assert grid
        first = positions[0, start]
        positions[:, start:stop] = first + np.indices((1, *grid)).reshape(3, -1)
        positions[:, stop:] += max(grid) - (stop - start)
    return positions


def position_shift(config: PreTrainedConfig, images: Images) -> int:
    """The RoPE position of a token after all the images, less its index."""
    if not (images and has_grid_positions(config)):
        return 0
    return sum(max(each.grid or ()) - (each.stop - each.start) for each in images)


class ImageRows:
    """`rows` gives each token's row among the `count` that the model computes, or -1 if a cache holds the token."""

    def __init__(self, sequences: Sequence[Ints], images: Sequence[Images], rows: Sequence[Ints], count: int) -> None:
        self.images, self.rows, self.count = images, rows, count
        # The sequence and the slots of each image that is computed, once for all that share its rows.
        self.found: dict[int, tuple[Image, int, Ints]] = {}
        for index, (ids, own) in enumerate(zip(sequences, rows, strict=True)):
            for placed in (placed for placed in images[index] if own[placed.start] >= 0):
                self.found.setdefault(int(own[placed.start]), (placed.image, index, slots_of(ids, placed)))
        self.found = dict(sorted(self.found.items()))

    def blocks(self) -> list[tuple[int, range]]:
        """Returns each unbroken run of slots, with its sequence."""
        return [
            (index, range(run[0], run[-1] + 1))
            for _, index, slots in self.found.values()
            for run in np.split(slots, np.flatnonzero(np.diff(slots) > 1) + 1)
        ]

    @contextmanager
    def shown_to(self, model: PreTrainedModel, ids: Tensor) -> Iterator[dict[str, Any]]:
        """Yields the text model's inputs. A hook puts in the features, so all ranks call the same modules."""
        inputs, device = dict[str, Any](input_ids=ids), ids.device
        if has_grid_positions(model.config):
            inputs["position_ids"] = to_device(self._positions(), device).view(3, *ids.shape)
        if not self.found:
            yield inputs
            return
        rows = to_device(np.concatenate([self.rows[index][slots] for _, index, slots in self.found.values()]), device)
        embeddings, *deeper = self._features(model, device)
        record = family_of(model.config).images
        filler = record.filler_id(text_config(model.config)) if record else 0  # the slots' own id may have no embedding
        inputs["input_ids"] = ids.flatten().index_fill(0, rows, filler).view(ids.shape)
        if deeper:
            mask = torch.zeros(self.count, dtype=torch.bool, device=device).index_fill_(0, rows, True)
            inputs |= {"visual_pos_masks": mask.view(ids.shape), "deepstack_visual_embeds": deeper}

        def put_in(module: nn.Module, given: object, output: Tensor) -> Tensor:
            return output.flatten(0, -2).index_copy(0, rows, embeddings.to(output.dtype)).view(output.shape)

        with model.get_input_embeddings().register_forward_hook(put_in):
            yield inputs

    def _positions(self) -> Ints:
        positions = np.zeros((3, self.count), np.int64)
        for own, images in zip(self.rows, self.images, strict=True):
            positions[:, own[own >= 0]] = grid_positions(len(own), images)[:, own >= 0]
        return positions

    def _features(self, model: PreTrainedModel, device: torch.device) -> Tensor:
        parts = []
        for image, _, slots in self.found.values():
            parts.append(features := tower_of(model).features(image, device))
            if features.shape[1] != len(slots):
                raise InputError(
                    f"{model.name_or_path} makes {features.shape[1]} tokens of an image that has {len(slots)} in the "
                    "prompt. Use models with one kind of image processor, and the same `model.image_options`."
                )
        return torch.cat(parts, 1).to(device, non_blocking=True)
