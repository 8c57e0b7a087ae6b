"""Architecture-specific details. Each module named after a `model_type` defines its `FAMILY`."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Layer:
    mixer: Literal["full", "sliding", "linear"]  # the kind of attention
    kv_width: int  # the size of a token's keys in the cache; 0 if it has none, or reads another layer's
    state: int = 0  # the numbers in a sequence's recurrent state
    mlp: Literal["dense", "experts", "experts and shared"] = "dense"


def dense_layer(config: PreTrainedConfig, index: int) -> Layer:
    """Reads a layer's kind of attention and its sizes from the keys that most configs have."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ["attention"]
    kind = kinds[index % len(kinds)]
    own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
    if kind in ("linear_attention", "mamba", "conv", "recurrent") or not hasattr(own, "num_attention_heads"):
        return Layer("linear", 0)
    heads = getattr(own, "num_key_value_heads", None) or own.num_attention_heads
    size = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
    return Layer("sliding" if kind == "sliding_attention" else "full", 0 if kind in ("mlp", "moe") else heads * size)


def windowed_layer(config: PreTrainedConfig, index: int) -> Layer:
    """For a family whose `sliding_window` holds for all layers."""
    return replace(dense_layer(config, index), mixer="sliding" if config.sliding_window else "full")


def softmax_weights(router: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(1, chosen).softmax(-1, dtype=torch.float32)
    return logits.softmax(-1, dtype=torch.float32).gather(1, chosen)


@dataclass(frozen=True)
class ImageLayout:
    """How a family places an image among the text. The callables take the text model's config."""

    grid_positions: bool = False  # M-RoPE: an image's tokens are numbered by row and column
    # The kinds of layer in which an image's tokens attend to all of that image, and not only to its earlier tokens.
    bidirectional: Callable[[PreTrainedConfig], tuple[str, ...]] = lambda config: ()
    filler_id: Callable[[PreTrainedConfig], int] = lambda config: 0  # the id that the text model gets for them


@dataclass(frozen=True)
class Family:
    """The callables take the text model's config. Module names are paths within a layer, and Llama's by default."""

    # Whether tokens interact only through transformers' `AttentionInterface`, or modules that `streamline` installs.
    packs: Callable[[PreTrainedConfig], bool] = lambda config: True
    has_batch_cache: bool = True  # whether its own cache can decode prompts of unequal length together
    layer: Callable[[PreTrainedConfig, int], Layer] = dense_layer  # describes the layer with this index
    layers: str = "layers"  # relative to the body
    attention: str = "self_attn"
    linear_attention: str = "linear_attn"
    attention_output: str = "self_attn.o_proj"
    mlp: str = "mlp"
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # their outputs may be 16-bit
    router: str = "mlp.gate"  # it returns its scores, the chosen experts' weights, and their indices
    router_weights: Callable[[Any, Tensor, Tensor], Tensor] = softmax_weights  # given it, its scores and other indices
    # The modules of the first layer whose input depends on the token alone, and not on its position.
    token_wise: Callable[[PreTrainedConfig], tuple[str, ...]] = lambda config: (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
    )
    exact_matmuls: Callable[[PreTrainedConfig], tuple[str, ...]] = lambda config: ()  # in the body; never int16
    splits: bool = True  # whether its dense attention layers allow tensor parallelism and pipelines
    # The next three fields are for tensor parallelism. A layer's other matmuls are column-parallel.
    mlp_output: str = "mlp.down_proj"
    fused_projections: Callable[[PreTrainedConfig], dict[str, list[int]]] = lambda config: {}  # their output sizes
    share_heads: Callable[[nn.Module, int], None] = lambda attention, ranks: None  # divides its head count
    transposed_weights: bool = False  # [in, out]
    quantizes: bool = True  # whether its linear layers can be 4-bit
    head_width: Callable[[PreTrainedConfig], int] = lambda config: config.hidden_size
    logit_scale: Callable[[PreTrainedConfig], float] = lambda config: 1.0
    logit_cap: Callable[[PreTrainedConfig], float | None] = lambda config: None  # logits are cap * tanh(x / cap)
    streamline: Callable[[PreTrainedModel], None] = lambda model: None  # installs modules for packed sequences
    images: ImageLayout | None = None  # every family that packs and has a vision tower needs one

    def mixer(self, layer: Layer) -> str:
        return self.linear_attention if layer.mixer == "linear" else self.attention


UNKNOWN = Family(packs=lambda config: False, mlp_inputs=())


def family_of(config: PreTrainedConfig) -> Family:
    name = f"{__name__}.{config.model_type}"
    known = config.model_type.isidentifier() and importlib.util.find_spec(name)
    return importlib.import_module(name).FAMILY if known else UNKNOWN
