"""Qwen3.5 with its vision tower."""

from rlhf.models.families import qwen3_5_text

FAMILY = qwen3_5_text.FAMILY
