"""Granite's mixtures of experts, which scale their embeddings, residual branches and logits."""

from dataclasses import replace

from torch import Tensor, nn

from rlhf.models.families import Family, dense_layer
from rlhf.models.layers.fused_layers import FusedLayer, fuse_layers


class _ScaledBranches(FusedLayer):
    block_sparse_moe: nn.Module
    residual_multiplier: float

    def after_attention(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden = hidden.add(mixed, alpha=self.residual_multiplier)
        hidden, normed = self.post_attention_layernorm(hidden, None, hidden.dtype)
        return hidden.add(self.block_sparse_moe(normed), alpha=self.residual_multiplier)


FAMILY = Family(
    layer=lambda config, index: replace(dense_layer(config, index), mlp="experts"),
    mlp="block_sparse_moe",
    router="block_sparse_moe.router",
    logit_scale=lambda config: 1 / config.logits_scaling,
    streamline=lambda model: fuse_layers(model, kind=_ScaledBranches),
)
