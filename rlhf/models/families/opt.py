"""OPT. The 350m model projects its last hidden state down for the head."""

from rlhf.models.families import Family

FAMILY = Family(packs=lambda config: False, mlp_inputs=(), head_width=lambda config: config.word_embed_proj_dim)
