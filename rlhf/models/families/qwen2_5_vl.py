"""Qwen2.5-VL: Qwen2, with an image's tokens numbered by row and column."""

from dataclasses import replace

from rlhf.models.families import ImageLayout, qwen2

FAMILY = replace(qwen2.FAMILY, images=ImageLayout(grid_positions=True))
