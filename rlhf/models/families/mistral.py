"""Mistral: Llama with a sliding window."""

from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import fuse_layers

FAMILY = Family(streamline=lambda model: fuse_layers(model, lambda _: model.config.sliding_window))
