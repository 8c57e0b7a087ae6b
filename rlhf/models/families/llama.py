"""Llama, which the defaults describe."""

from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import fuse_layers

FAMILY = Family(streamline=fuse_layers)
