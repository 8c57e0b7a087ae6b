"""Qwen3-VL's mixtures of experts."""

from dataclasses import replace

from rlhf.models.families import qwen3_moe, qwen3_vl

FAMILY = replace(qwen3_moe.FAMILY, images=qwen3_vl.FAMILY.images)
