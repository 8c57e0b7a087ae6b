"""Mistral: Llama with a sliding window."""

from rlhf.models.families import Family, windowed_layer
from rlhf.models.layers.fused_layers import fuse_layers

FAMILY = Family(
    layer=windowed_layer, streamline=lambda model: fuse_layers(model, lambda _: model.config.sliding_window)
)
