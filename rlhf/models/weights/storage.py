"""Stores frozen weights in 16 bits where that does not change the model's results."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import Model
from rlhf.models.families import family_of
from rlhf.models.layers.layout import can_pack
from rlhf.models.structure import layer_stacks, text_body, text_config
from rlhf.models.weights.precision import Precision


def downcasts(config: PreTrainedConfig, settings: Model, precision: Precision) -> bool:
    """Whether a GPU may store them in 16 bits. Off the fast path, code outside a layer may read its weight or dtype."""
    mixed = precision.name in ("bf16", "fp16") and not precision.half_weights
    return mixed and settings.weights != "fp32" and can_pack(config)


def downcasts_embeddings(config: PreTrainedConfig, settings: Model) -> bool:
    """Whether the embeddings and head may be 16-bit too. A capped or adapted head runs unfused, in its stored dtype."""
    targets = settings.lora.target_modules if settings.lora else []
    adapted = "lm_head" in targets or "embed_out" in targets
    is_pattern = isinstance(targets, str) and targets not in ("all-linear", "peft_default")
    return not (adapted or is_pattern or family_of(config).logit_cap(text_config(config)))


def downcast_frozen(model: PreTrainedModel, dtype: torch.dtype, tables: bool) -> set[torch.Tensor]:
    """Casts frozen block weights to `dtype`, as their matmuls would anyway, and embeddings and head if lossless."""
    layers = [module for stack in layer_stacks(text_body(model)) for module in stack.modules()]
    weights = [layer.weight for layer in layers if isinstance(layer, nn.Linear | Conv1D)]
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if tables and type(table) is nn.Embedding:  # a subclass may scale its rows in the weight's dtype
        weights += [part.weight for part in (table, head) if part is not None and _is_lossless(part.weight, dtype)]
    downcast = {weight for weight in weights if not weight.requires_grad and weight.is_floating_point()}
    for weight in downcast:
        weight.data = weight.data.to(dtype)
    if table.weight in downcast and _upcast not in table._forward_hooks.values():
        table.register_forward_hook(_upcast)
    return downcast


def _is_lossless(weight: Tensor, dtype: torch.dtype) -> bool:
    parts = weight.detach().split(4096)
    return weight.dtype == dtype or all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)


def _upcast(_: nn.Module, __: object, rows: Tensor) -> Tensor:
    return rows.float()
