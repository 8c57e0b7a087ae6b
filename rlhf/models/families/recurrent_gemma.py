"""RecurrentGemma. Its convolutions read padding, and it keeps its state in its modules."""

from rlhf.models.families import Family

FAMILY = Family(packs=lambda config: False, mlp_inputs=(), has_batch_cache=False)
