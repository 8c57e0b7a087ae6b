"""Gemma 4 with its vision and audio towers. Each layer may have embeddings of its own, which it looks up by id."""

from dataclasses import replace

from rlhf.models.families import ImageLayout, gemma4_text

FAMILY = replace(
    gemma4_text.FAMILY,
    images=ImageLayout(
        bidirectional=lambda config: ("sliding",) if config.use_bidirectional_attention == "vision" else (),
        filler_id=lambda config: config.pad_token_id,
    ),
)
