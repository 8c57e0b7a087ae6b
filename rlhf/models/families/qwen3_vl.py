"""Qwen3-VL: Qwen3, with an image's tokens numbered by row and column. Its tower also feeds the first layers."""

from dataclasses import replace

from rlhf.models.families import ImageLayout, qwen3

FAMILY = replace(qwen3.FAMILY, images=ImageLayout(grid_positions=True))
