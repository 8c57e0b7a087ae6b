"""SmolLM3: Llama, with no RoPE in every fourth layer."""

import torch
from torch import Tensor

from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import FusedAttention, fuse_layers
from rlhf.models.layers.layout import Layout


class _Attention(FusedAttention):
    use_rope: bool

    def mix(self, projected: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        tables = (cos, sin) if self.use_rope else (torch.ones_like(cos), torch.zeros_like(sin))
        return super().mix(projected, layout, *tables)


FAMILY = Family(streamline=lambda model: fuse_layers(model, attention=_Attention))
