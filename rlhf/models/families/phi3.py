"""Phi-3 and Phi-4: Llama with joined projections."""

from rlhf.models.families import Family

FAMILY = Family(mlp_inputs=("mlp.gate_up_proj",), token_wise=lambda config: ("self_attn.qkv_proj",))
