"""SmolVLM and Idefics3: a Llama that reads an image as tiles, each with a marker of its row and column."""

from rlhf.models.families import Family, ImageLayout
from rlhf.models.layers.fused_layers import fuse_layers

FAMILY = Family(packs=lambda config: config.model_type == "llama", streamline=fuse_layers, images=ImageLayout())
