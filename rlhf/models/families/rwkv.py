"""RWKV. It takes no attention mask, so padding on the left would enter its state."""

from rlhf.models.families import Family

FAMILY = Family(packs=lambda config: False, mlp_inputs=(), has_batch_cache=False)
