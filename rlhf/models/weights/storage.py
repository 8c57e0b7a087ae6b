"""Stores frozen weights in 16 bits where that does not change the model's results."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.backends.modules import mix_in
from rlhf.config.schema import Model
from rlhf.models.forward.packed_model import logit_transform
from rlhf.models.structure import block_matmuls, text_body
from rlhf.models.weights.precision import Precision
from rlhf.models.weights.tuning import non_text_parts


def downcasts(settings: Model, precision: Precision) -> bool:
    """Whether a GPU may store them in 16 bits."""
    return precision.name in ("bf16", "fp16") and not precision.half_weights and settings.weights != "fp32"


def downcasts_embeddings(config: PreTrainedConfig, settings: Model) -> bool:
    """Whether the embeddings and head may be 16-bit too. A head that is not fused runs in its stored dtype."""
    targets = settings.lora.target_modules if settings.lora else []
    adapted = "lm_head" in targets or "embed_out" in targets
    is_pattern = isinstance(targets, str) and targets not in ("all-linear", "peft_default")
    return not (adapted or is_pattern) and logit_transform(config) is not None


def has_simple_tables(model: PreTrainedModel) -> bool:
    """Another subclass may compute with its rows in the weight's dtype."""
    return _is_simple(model.get_input_embeddings())


def downcast_frozen(model: PreTrainedModel, dtype: torch.dtype, tables: bool) -> set[torch.Tensor]:
    """Casts frozen block weights to `dtype`, as their matmuls would anyway, and the other large ones if lossless."""
    body = text_body(model)
    weights = [getattr(module, name) for module, name in block_matmuls(body)]
    embeddings = {name: module for name, module in body.named_modules() if _is_simple(module)}
    if tables and has_simple_tables(model):
        parts = filter(None, [*embeddings.values(), model.get_output_embeddings(), *non_text_parts(model)])
        for own in (list(part.parameters()) for part in parts):
            weights += own if all(_is_lossless(weight, dtype) for weight in own) else []
    downcast = {weight for weight in weights if not weight.requires_grad and weight.is_floating_point()}
    for weight in downcast:
        weight.data = weight.data.to(dtype)
    for name in (name for name, table in embeddings.items() if table.weight in downcast):
        mix_in(body, name, _Fp32Rows)
    return downcast


class _Fp32Rows(nn.Module):
    weight: Tensor

    def forward(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.weight).float()
        return rows * scale if (scale := vars(self).get("scalar_embed_scale")) else rows


def _is_simple(module: nn.Module) -> bool:
    """Gemma's embeddings only scale their rows."""
    return type(module) is nn.Embedding or isinstance(module, _Fp32Rows) or "scalar_embed_scale" in vars(module)


def _is_lossless(weight: Tensor, dtype: torch.dtype) -> bool:
    parts = weight.detach().flatten().split(1 << 24)
    return weight.dtype == dtype or all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)
