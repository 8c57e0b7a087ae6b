"""Olmo 3. It normalises each branch's output instead of its input, and queries and keys over all heads together."""

from typing import Any

import torch
from torch import Tensor

from rlhf.models.families import Family
from rlhf.models.layers.fused_layers import FusedAttention, FusedLayer, FusedNorm, fuse_layers
from rlhf.models.layers.layout import Layout


class _Attention(FusedAttention):
    head_norms = ()
    q_norm: FusedNorm
    k_norm: FusedNorm

    def mix(self, projected: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        keys = projected.shape[1] // (self.num_key_value_groups + 2)
        query, key, value = projected.tensor_split([-2 * keys, -keys], 1)
        return super().mix(torch.cat([self.q_norm(query), self.k_norm(key), value], 1), layout, cos, sin)


class _Layer(FusedLayer):
    post_feedforward_layernorm: FusedNorm

    def packed(self, hidden: Tensor, options: dict[str, Any]) -> Tensor:
        mixed = self.attend(hidden.to(self.attention_dtype or hidden.dtype), options)
        hidden = hidden + self.post_attention_layernorm(mixed, None, hidden.dtype)[1]
        branch = self.mlp(hidden.to(self.mlp_dtype(hidden, mixed)))
        return hidden + self.post_feedforward_layernorm(branch, None, hidden.dtype)[1]


FAMILY = Family(splits=False, streamline=lambda model: fuse_layers(model, kind=_Layer, attention=_Attention))
