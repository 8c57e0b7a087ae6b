"""Architecture-specific details. Each module named after a `model_type` defines its `FAMILY`."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    """The callables take the text model's config. Module names are paths within a layer, and Llama's by default."""

    # Whether tokens interact only by causal attention, through transformers' `AttentionInterface`.
    packs: Callable[[PreTrainedConfig], bool] = lambda config: True
    has_batch_cache: bool = True  # whether its own cache can decode prompts of unequal length together
    layers: str = "layers"  # relative to the body
    attention: str = "self_attn"
    attention_output: str = "self_attn.o_proj"
    mlp: str = "mlp"
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # their outputs may be 16-bit
    # The modules of the first layer whose input depends on the token alone, and not on its position.
    token_wise: Callable[[PreTrainedConfig], tuple[str, ...]] = lambda config: (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
    )
    exact_matmuls: Callable[[PreTrainedConfig], tuple[str, ...]] = lambda config: ()  # in the body; never int16
    # The next three fields are for tensor parallelism. A layer's other matmuls are column-parallel.
    mlp_output: str = "mlp.down_proj"
    fused_projections: Callable[[PreTrainedConfig], dict[str, list[int]]] = lambda config: {}  # their output sizes
    share_heads: Callable[[nn.Module, int], None] = lambda attention, ranks: None  # divides its head count
    transposed_weights: bool = False  # [in, out]
    head_width: Callable[[PreTrainedConfig], int] = lambda config: config.hidden_size
    logit_cap: Callable[[PreTrainedConfig], float | None] = lambda config: None  # logits are cap * tanh(x / cap)
    streamline: Callable[[PreTrainedModel], None] = lambda model: None  # installs modules for packed sequences


UNKNOWN = Family(packs=lambda config: False, mlp_inputs=())


def family_of(config: PreTrainedConfig) -> Family:
    name = f"{__name__}.{config.model_type}"
    known = config.model_type.isidentifier() and importlib.util.find_spec(name)
    return importlib.import_module(name).FAMILY if known else UNKNOWN
