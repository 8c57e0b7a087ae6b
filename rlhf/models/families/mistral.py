"""Mistral: Llama with a sliding window."""

from rlhf.models.families import Family

FAMILY = Family()
