"""Gemma 4's text model. The last layers may read the keys of earlier ones, and experts may run beside the MLP."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.models.families import Family, Layer, dense_layer
from rlhf.models.families.gemma3_text import restore_embedding_scales
from rlhf.models.layers.fused_layers import fuse_norms
from rlhf.models.structure import text_body


def _layer(config: PreTrainedConfig, index: int) -> Layer:
    layer = replace(dense_layer(config, index), mlp="experts and shared" if config.enable_moe_block else "dense")
    return layer if index < config.num_hidden_layers - config.num_kv_shared_layers else replace(layer, kv_width=0)


def _weights(router: Any, probabilities: Tensor, chosen: Tensor) -> Tensor:
    picked = probabilities.gather(1, chosen)
    return picked / picked.sum(-1, keepdim=True) * router.per_expert_scale[chosen]


def _streamline(model: PreTrainedModel) -> None:
    fuse_norms(model)
    restore_embedding_scales(model)
    sources = {}
    for index, attention in enumerate(layer.self_attn for layer in text_body(model).layers):
        if not attention.is_kv_shared_layer:
            sources[attention.layer_type] = index
        attention.cache_layer = sources[attention.layer_type]


FAMILY = Family(
    packs=lambda config: config.use_bidirectional_attention != "all",
    layer=_layer,
    mlp_inputs=(),
    router="router",
    router_weights=_weights,
    token_wise=lambda config: (),
    splits=False,
    logit_cap=lambda config: config.final_logit_softcapping,
    streamline=_streamline,
)
