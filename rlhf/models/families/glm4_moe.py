"""GLM-4.5 and later: dense first layers, and then shared experts beside routed ones that have sigmoid scores."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from rlhf.models.families import Family, Layer, dense_layer
from rlhf.models.layers.fused_layers import fuse_layers


def _layer(config: PreTrainedConfig, index: int) -> Layer:
    is_dense = index < config.first_k_dense_replace
    return replace(dense_layer(config, index), mlp="dense" if is_dense else "experts and shared")


def _weights(router: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    scores = logits.gather(1, chosen).sigmoid()
    shares = scores / (scores.sum(-1, keepdim=True) + 1e-20) if router.norm_topk_prob else scores
    return shares * router.routed_scaling_factor


FAMILY = Family(layer=_layer, router_weights=_weights, streamline=fuse_layers)
