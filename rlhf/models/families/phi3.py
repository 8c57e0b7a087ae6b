"""Phi-3 and Phi-4: Llama with fused projections."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from rlhf.models.families import Family, windowed_layer
from rlhf.models.layers.fused_layers import fuse_layers


def _fused_projections(config: PreTrainedConfig) -> dict[str, list[int]]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
    return {"self_attn.qkv_proj": [count * size for count in heads], "mlp.gate_up_proj": [config.intermediate_size] * 2}


def _shard_heads(attention: Any, ranks: int) -> None:
    attention.config = config = copy.copy(attention.config)
    config.num_attention_heads //= ranks
    attention.num_key_value_heads = config.num_key_value_heads = config.num_key_value_heads // ranks


FAMILY = Family(
    layer=windowed_layer,
    fused_projections=_fused_projections,
    share_heads=_shard_heads,
    mlp_inputs=("mlp.gate_up_proj",),
    token_wise=lambda config: ("self_attn.qkv_proj",),
    streamline=lambda model: fuse_layers(model, lambda _: model.config.sliding_window),
)
