"""Gemma 3 with its vision tower. transformers does not cap this model's logits, whatever the config says."""

from rlhf.models.families import Family, ImageLayout, gemma3_text

FAMILY = Family(
    packs=gemma3_text.FAMILY.packs,
    streamline=gemma3_text.FAMILY.streamline,
    images=ImageLayout(bidirectional=lambda config: ("full", "sliding")),
)
