"""A model's parameter counts and dimensions, read from its config with no weights."""

import warnings
from dataclasses import dataclass
from typing import Self

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig

from rlhf.algorithms.base import Term
from rlhf.config.schema import Model
from rlhf.models.families import Layer
from rlhf.models.forward.packed_model import logit_transform
from rlhf.models.io.quantized import stored_method
from rlhf.models.layers.layout import can_pack
from rlhf.models.structure import (
    block_matmuls,
    buildable,
    layer_kinds,
    layer_stacks,
    loads_without_wrapper,
    output_width,
    text_body,
    text_config,
    vision_parts,
)
from rlhf.models.weights.storage import downcasts_embeddings, has_simple_tables
from rlhf.models.weights.tuning import add_lora, freeze
from rlhf.types import Metrics


@dataclass(frozen=True)
class Block:
    """The widths of one layer's activations. A part that it lacks has the width 0."""

    queries: int
    keys: int
    gates: int  # of attention's output
    channels: int  # of a recurrent layer's convolution
    recurrent: int  # a recurrent layer's output
    mlp: int  # the dense MLP, or the shared experts
    routed: int  # how many experts a token goes to
    expert: int

    @classmethod
    def of(cls, layer: nn.Module, kind: Layer, config: PreTrainedConfig) -> Self:
        """`config` is the text model's, or this layer's own."""
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        linears = {name.rpartition(".")[2]: part for name, part in layer.named_modules() if isinstance(part, nn.Linear)}
        channels = sum(part.out_channels for part in layer.modules() if isinstance(part, nn.Conv1d))
        recurrent = linears["out_proj"].in_features if channels and "out_proj" in linears else 0
        queries = (kind.mixer != "linear") * heads * (getattr(config, "head_dim", None) or width // heads)
        gates = queries * ("q_proj" in linears and linears["q_proj"].out_features == 2 * queries)
        inner = getattr(config, "intermediate_size", None) or getattr(config, "ffn_dim", None)
        mlp, routed, expert = inner if isinstance(inner, int) else 4 * width, 0, 0
        if stacks := _stacked(layer):
            routed = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", len(stacks[0]))
            expert = min(stack[0].numel() for stack in stacks) // width
            mlp = linears["down_proj"].in_features if "down_proj" in linears else 0
        return cls(queries, kind.kv_width, gates, channels, recurrent, mlp, routed, expert)


@dataclass(frozen=True)
class Size:
    total: int
    trainable: int
    blocks: int
    shrinkable: int  # the parameters of `blocks` that can be stored in 16 or 4 bits while frozen
    experts: int  # the parameters of `blocks` in routed experts
    active: int  # the parameters of `blocks` that one token uses
    head: int  # the head's parameters
    pinned: int  # `total` with each tensor rounded up to a power of two, as pinned host memory is
    each: tuple[Block, ...]
    width: int
    heads: int
    vocabulary: int  # 0 for a classifier, which has no output head
    state: int  # the numbers in a sequence's recurrent state
    packs: bool  # whether it runs on the fast path
    fuses_head: bool  # whether its logits exist only a chunk at a time
    caps_logits: bool
    gated: bool  # whether the MLP is gated, and so multiplies two of its inner vectors
    stored: torch.dtype  # the dtype that its files load in
    tables_shrink: bool  # whether a GPU may keep its frozen embeddings and head in 16 bits, if they are stored so

    @classmethod
    def of(cls, config: PreTrainedConfig, settings: Model, has_head: bool = True) -> Self:
        text = text_config(config)
        drops_wrapper = (
            has_head
            and not settings.train_vision
            and loads_without_wrapper(config)
            and type(text) in transformers.MODEL_MAPPING
        )
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(buildable(text if drops_wrapper else config))
        body, kinds = text_body(model), layer_kinds(config)
        layers = [layer for stack in layer_stacks(body) for layer in stack]
        own = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text] * len(kinds)
        each = tuple(Block.of(layer, kinds[i % len(kinds)], own[i % len(kinds)]) for i, layer in enumerate(layers))
        blocks = sum(weight.numel() for layer in layers for weight in layer.parameters())
        idle = sum(
            w[block.routed :].numel() for layer, block in zip(layers, each, strict=True) for w in _stacked(layer)
        )
        vocabulary = text.vocab_size if has_head else 0
        head, transform = vocabulary * output_width(config), logit_transform(config) if has_head else None
        untied = 0 if getattr(config, "tie_word_embeddings", False) else head
        return cls(
            total=model.num_parameters() + untied,
            blocks=blocks,
            shrinkable=sum(getattr(module, name).numel() for module, name in block_matmuls(body)),
            experts=sum(weight.numel() for weight in _stacked(body)),
            active=blocks - idle,
            head=head,
            pinned=sum(map(power_of_two, [untied, *(weight.numel() for weight in model.parameters())])),
            each=each,
            width=text.hidden_size,
            heads=getattr(text, "num_attention_heads", 1),
            vocabulary=vocabulary,
            state=sum(kind.state for kind in kinds) or sum(map(_mamba_state, body.modules())),
            packs=can_pack(config),
            fuses_head=transform is not None,
            caps_logits=bool(transform and transform.cap),
            gated=any("gate" in name for layer in layers for name, _ in layer.named_parameters()),
            stored=torch.bfloat16 if stored_method(config) else config.dtype or torch.float32,
            tables_shrink=has_head and downcasts_embeddings(config, settings) and has_simple_tables(body),
            trainable=_trainable(model, layers, settings, head, untied),  # last, since it may add adapters
        )

    @property
    def layers(self) -> int:
        return len(self.each)

    @property
    def cached(self) -> int:
        """The numbers that a token takes in the KV cache."""
        return 2 * sum(block.keys for block in self.each)

    @property
    def is_fused(self) -> bool:
        """Whether a GPU runs it with `FusedLayer`."""
        return self.packs and self.gated

    def throughput(self, terms: list[Term], seconds: float, extra_passes: float) -> Metrics:
        """FLOPs are those of the weights' matmuls: forward, backward, and `extra_passes` more forward passes.

        These are model FLOPs, as is usual, so work that the fast path skips counts as done.
        """
        tokens = sum(len(example) for term in terms for example in term.examples)
        targets = sum(term.count if term.targets is None else term.targets for term in terms)
        per_pass = 2 * (self.active * tokens + self.head * targets)
        return {
            "throughput/samples_per_second": sum(len(term.examples) for term in terms) / seconds,
            "throughput/tokens_per_second": tokens / seconds,
            "throughput/tflops": per_pass * (2 + self.trainable / self.total + extra_passes) / seconds / 1e12,
        }


def _trainable(
    model: transformers.PreTrainedModel, layers: list[nn.Module], settings: Model, head: int, untied: int
) -> int:
    top, weights = settings.top_layers(len(layers)), [weight for layer in layers for weight in layer.parameters()]
    if settings.lora and (_stacked(model) or settings.lora.other_settings):  # peft chooses experts' ranks by family
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            freeze(model.requires_grad_(False), settings, has_new_tokens=False)
            add_lora(model, settings.lora, settings)
        return model.num_parameters(only_trainable=True)
    vision = sum(w.numel() for part in vision_parts(model) for w in part.parameters()) if settings.train_vision else 0
    if settings.lora:
        adapters = settings.lora.r * sum(sum(weight.shape) for weight in weights if weight.ndim == 2)
        return vision + adapters * (top or len(layers)) // len(layers)
    if top is None:
        return vision + text_body(model).num_parameters() + untied
    return vision + sum(weight.numel() for weight in weights) * top // len(layers) + head


def _stacked(module: nn.Module) -> list[nn.Parameter]:
    return [weight for name, weight in module.named_parameters() if ".experts." in f".{name}" and weight.ndim == 3]


def _mamba_state(module: nn.Module) -> int:
    return getattr(module, "ssm_state_size", 0) * getattr(module, "intermediate_size", 0)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0
