"""gpt-oss: experts with biases, and attention with a learned sink for each head."""

from dataclasses import replace

from torch import Tensor

from rlhf.models.families import Family, dense_layer
from rlhf.models.layers.fused_layers import FusedLayer, fuse_layers


class _Layer(FusedLayer):
    def after_attention(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden, normed = self.post_attention_layernorm(hidden, mixed, hidden.dtype)
        return hidden + self.mlp(normed)[0]


FAMILY = Family(
    layer=lambda config, index: replace(dense_layer(config, index), mlp="experts"),
    router="mlp.router",
    streamline=lambda model: fuse_layers(model, kind=_Layer, repeats_angles=False),
)
