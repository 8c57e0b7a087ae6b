"""The optimizer and its learning rate."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.backends import backend_for
from rlhf.config.fields import AUTO
from rlhf.config.schema import Optimizer
from rlhf.models.value_head import ValueHead

_HEADS = ("score", "out_proj", "classifier")


def parameter_groups(model: nn.Module, settings: Optimizer) -> list[dict[str, Any]]:
    """Biases and norms get no weight decay. A scalar head, which starts untrained, may have its own learning rate."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    value_heads = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, ValueHead))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            *outer, module, _ = ["", *name.split(".")]
            is_head = name.startswith(value_heads) or (module in _HEADS and not any(map(str.isdecimal, outer)))
            lr = settings.head_lr if is_head and settings.head_lr not in (None, AUTO) else settings.lr
            groups.setdefault((lr, settings.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    return [
        {"params": params, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()
    ]


def torch_optimizer(groups: list[dict[str, Any]], settings: Optimizer) -> torch.optim.Optimizer:
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(groups, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps, fused=True)


def fastest_optimizer(groups: list[dict[str, Any]], settings: Optimizer) -> torch.optim.Optimizer:
    if settings.name != "adamw":
        return torch_optimizer(groups, settings)
    return backend_for(groups[0]["params"][0].device).adamw(groups, betas=tuple(settings.betas), eps=settings.eps)


def total_norm(gradients: list[Tensor]) -> Tensor:
    dense = (gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients)
    return torch.nn.utils.get_total_norm([backend_for(part.device).with_same_norm(part) for part in dense])


def moment_names(settings: Optimizer) -> list[str]:
    """Returns the names of the optimizer's per-parameter state tensors."""
    if settings.name == "sgd":
        return ["momentum_buffer"] if settings.momentum > 0 else []
    return ["exp_avg", "exp_avg_sq"]


def lr_factor(step: int, total_steps: int, settings: Optimizer) -> float:
    """Depends on the step alone, unlike transformers' schedulers, so there is no state to restore."""
    if step < settings.warmup_steps:
        return (step + 1) / settings.warmup_steps
    span = max(1, (settings.schedule_steps or total_steps) - settings.warmup_steps)
    done = min(1.0, (step - settings.warmup_steps) / span)
    shape = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.final_lr_ratio + (1 - settings.final_lr_ratio) * shape
