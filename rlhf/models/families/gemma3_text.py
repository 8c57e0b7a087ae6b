"""Gemma 3's text model. Its own modules scale the embeddings, and give each layer its window and rotary base."""

from torch import Tensor

from rlhf.backends import backend_for
from rlhf.models.families import Family
from rlhf.models.fused_layers import FusedNorm, fuse_layers


class _OffsetNorm(FusedNorm):
    eps: float

    def forward(self, hidden: Tensor) -> Tensor:
        return backend_for(hidden.device).rms_norm(hidden.float(), 1 + self.weight.float(), self.eps).to(hidden.dtype)


FAMILY = Family(
    packs=lambda config: not (config.use_bidirectional_attention or config.attn_logit_softcapping),
    logit_cap=lambda config: config.final_logit_softcapping,
    streamline=lambda model: fuse_layers(model, norm=_OffsetNorm),
)
