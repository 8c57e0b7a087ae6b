"""Llama, which the defaults describe."""

from rlhf.models.families import Family

FAMILY = Family()
