"""Gemma 4 with its vision and audio towers."""

from rlhf.models.families import gemma4_text

FAMILY = gemma4_text.FAMILY
