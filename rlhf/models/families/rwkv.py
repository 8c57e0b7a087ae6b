"""RWKV. It takes no attention mask, so padding on the left would enter its state.

It rescales its weights in place, so they cannot be quantized.
"""

from rlhf.models.families import Family

FAMILY = Family(packs=lambda config: False, mlp_inputs=(), has_batch_cache=False, quantizes=False)
