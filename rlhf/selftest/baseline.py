"""Decoding and training in plain transformers, as a script would do them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.backends import backend_for
from rlhf.config.schema import Model
from rlhf.models.forward.plain import pad
from rlhf.models.weights.tuning import add_lora
from rlhf.types import Tokens

_MICRO_BATCH = 4  # sequences. Their fp32 logits alone take gigabytes.


def generate(model: PreTrainedModel, prompts: Sequence[Sequence[int]], tokens: int) -> Tensor:
    ids, mask = pad(prompts, model.device, left=True)
    options = {"do_sample": True, "top_k": 0, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)


def trainer(model: PreTrainedModel, settings: Model, dtype: torch.dtype) -> Callable[[list[Tokens]], None]:
    """Returns an optimizer step: fp32 trained weights under autocast, fused AdamW, and padded micro-batches."""
    if settings.lora:
        add_lora(model.requires_grad_(False), settings.lora, settings)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    optimizer, device = torch.optim.AdamW(weights, 1e-6, fused=True), weights[0].data.device

    def step(batch: list[Tokens]) -> None:
        by_length = sorted((tokens.ids for tokens in batch), key=len)
        for start in range(0, len(batch), _MICRO_BATCH):
            ids, mask = pad(by_length[start : start + _MICRO_BATCH], device)
            with torch.autocast(backend_for(device).name, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=ids, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
