"""Qwen2-VL, whose text model is that of Qwen2.5-VL."""

from rlhf.models.families import qwen2_5_vl

FAMILY = qwen2_5_vl.FAMILY
