"""Qwen3.5's text model. Most layers have linear attention, and the others gate their attention's output."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.backends.modules import mix_in
from rlhf.models.families import Family, ImageLayout, Layer, dense_layer
from rlhf.models.layers.delta_net import PackedDeltaNet
from rlhf.models.layers.fused_layers import FusedAttention, FusedLayer, fuse_layers
from rlhf.models.layers.layout import Layout
from rlhf.models.structure import text_body


class _GatedAttention(FusedAttention):
    def mix(self, projected: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        keys = projected.shape[1] // (2 * self.num_key_value_groups + 2)
        query, gate = projected[:, : -2 * keys].unflatten(1, (-1, 2, self.head_dim)).unbind(2)
        mixed = super().mix(torch.cat([query.flatten(1), projected[:, -2 * keys :]], 1), layout, cos, sin)
        return mixed * gate.sigmoid().flatten(1)


class _HybridLayer(FusedLayer):
    linear_attn: PackedDeltaNet

    def attend(self, normed: Tensor, options: dict[str, Any]) -> Tensor:
        if "linear_attn" in self._modules:
            return self.linear_attn(hidden_states=normed, layout=options["layout"])
        return super().attend(normed, options)


def describe(config: PreTrainedConfig, index: int) -> Layer:
    if (layer := dense_layer(config, index)).mixer != "linear":
        return layer
    values = config.linear_num_value_heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    return Layer("linear", 0, values * config.linear_key_head_dim + channels * (config.linear_conv_kernel_dim - 1))


def _streamline(model: PreTrainedModel) -> None:
    for layer in text_body(model).layers:
        if hasattr(layer, "linear_attn"):
            mix_in(layer, "linear_attn", PackedDeltaNet)
    fuse_layers(model, kind=_HybridLayer, attention=_GatedAttention, norm_offset=1.0)


FAMILY = Family(
    layer=describe,
    token_wise=lambda config: (),
    splits=False,
    streamline=_streamline,
    images=ImageLayout(grid_positions=True),
)
