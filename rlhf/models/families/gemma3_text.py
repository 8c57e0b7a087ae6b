"""Gemma 3's text model. Its own modules scale the embeddings, and give each layer its window and rotary base."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import FusedLayer, FusedNorm, fuse_layers


class _NormedBranches(FusedLayer):
    pre_feedforward_layernorm: FusedNorm
    post_feedforward_layernorm: FusedNorm

    def after_attention(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        _, branch = self.post_attention_layernorm(mixed, None, hidden.dtype)
        hidden, normed = self.pre_feedforward_layernorm(hidden, branch, self.mlp_dtype(hidden, mixed))
        return hidden + self.post_feedforward_layernorm(self.mlp(normed), None, hidden.dtype)[1]


def restore_embedding_scales(model: PreTrainedModel) -> None:
    """A scale was created in the dtype that the weights loaded in, and they may have been upcast since."""
    for module in (module for module in model.modules() if hasattr(module, "scalar_embed_scale")):
        module.embed_scale = torch.tensor(module.scalar_embed_scale, device=module.embed_scale.device)


def _streamline(model: PreTrainedModel) -> None:
    fuse_layers(model, kind=_NormedBranches, norm_offset=1.0)
    restore_embedding_scales(model)


FAMILY = Family(
    packs=lambda config: not (config.use_bidirectional_attention or config.attn_logit_softcapping),
    logit_cap=lambda config: config.final_logit_softcapping,
    streamline=_streamline,
)
