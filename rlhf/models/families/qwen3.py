"""Qwen3: Llama with normalised queries and keys."""

from rlhf.models.families import Family

FAMILY = Family()
