"""Qwen3's mixtures of experts, in which some layers may stay dense."""

from dataclasses import replace

from transformers import PreTrainedConfig

from rlhf.models.families import Family, Layer, windowed_layer
from rlhf.models.layers.fused_layers import fuse_layers


def _layer(config: PreTrainedConfig, index: int) -> Layer:
    is_dense = not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    return replace(windowed_layer(config, index), mlp="dense" if is_dense else "experts")


FAMILY = Family(layer=_layer, streamline=fuse_layers)
