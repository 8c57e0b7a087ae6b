"""Gemma 3's text model. Its own modules scale the embeddings, and give each layer its window and rotary base."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.backends import backend_for
from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import FusedNorm, fuse_layers


class _OffsetNorm(FusedNorm):
    eps: float

    def forward(self, hidden: Tensor) -> Tensor:
        return backend_for(hidden.device).rms_norm(hidden.float(), 1 + self.weight.float(), self.eps).to(hidden.dtype)


def _streamline(model: PreTrainedModel) -> None:
    fuse_layers(model, norm=_OffsetNorm)
    # The scale was created in the dtype that the weights loaded in, and they may have been upcast since.
    embedding = model.get_input_embeddings()
    for module in (module for module in embedding.modules() if hasattr(module, "scalar_embed_scale")):
        module.embed_scale = torch.tensor(module.scalar_embed_scale, device=module.embed_scale.device)


FAMILY = Family(
    packs=lambda config: not (config.use_bidirectional_attention or config.attn_logit_softcapping),
    logit_cap=lambda config: config.final_logit_softcapping,
    streamline=_streamline,
)
