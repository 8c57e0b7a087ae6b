"""Qwen2 and 2.5: Llama with biases in attention."""

from rlhf.models.families import Family

FAMILY = Family()
