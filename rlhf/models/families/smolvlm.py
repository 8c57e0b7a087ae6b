"""SmolVLM2."""

from rlhf.models.families import idefics3

FAMILY = idefics3.FAMILY
