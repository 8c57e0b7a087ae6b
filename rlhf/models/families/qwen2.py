"""Qwen2 and 2.5: Llama with biases in attention."""

from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import fuse_layers

FAMILY = Family(streamline=fuse_layers)
