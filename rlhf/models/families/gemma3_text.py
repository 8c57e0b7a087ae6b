"""Gemma 3's text model. Its own modules scale the embeddings, and give each layer its window and rotary base."""

from rlhf.models.families import Family

FAMILY = Family(
    packs=lambda config: not (config.use_bidirectional_attention or config.attn_logit_softcapping),
    logit_cap=lambda config: config.final_logit_softcapping,
)
