"""The load-balancing loss for a mixture of experts (Fedus et al. 2021, equations 4 to 6)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from rlhf.models.structure import text_body, text_config


def balancing_coef(config: PreTrainedConfig) -> float:
    """Returns the loss's coefficient, which is 0 unless the model's config turns the loss on."""
    config = text_config(config)
    if not getattr(config, "output_router_logits", False) or not hasattr(config, "num_experts_per_tok"):
        return 0.0
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0.0)


def balancing_loss(router_logits: Sequence[Tensor], mask: Tensor, chosen: int) -> Tensor:
    """Takes each layer's router logits [rows, experts], and how often each row counts. Even routing gives `chosen`."""
    probabilities = torch.stack([layer.flatten(0, -2) for layer in router_logits]).float().softmax(-1)
    picks = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(chosen).indices, 1.0)
    weights = mask.reshape(-1, 1) / (mask.sum() * len(router_logits))
    return probabilities.shape[-1] * (picks * weights).sum((0, 1)) @ (probabilities * weights).sum((0, 1))


@contextmanager
def recording_balance(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Records the balancing loss of each forward pass of `model`. transformers does not compute it for classifiers."""
    chosen = text_config(model.config).num_experts_per_tok
    masks: list[Tensor] = []
    losses: list[Tensor] = []

    def record(_: nn.Module, __: object, given: dict[str, Any], output: ModelOutput) -> None:
        mask = given["layout"].uses() if "layout" in given else masks.pop()
        losses.append(balancing_loss(output.router_logits, mask, chosen))

    with (
        model.register_forward_pre_hook(lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True),
        text_body(model).register_forward_hook(record, with_kwargs=True),
    ):
        yield losses
