"""Qwen3.5's mixtures of experts, with their vision tower."""

from rlhf.models.families import qwen3_5_moe_text

FAMILY = qwen3_5_moe_text.FAMILY
