"""AdamW by our own CPU kernel. It takes an embedding's gradient as the rows that were used, with the same result."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlhf.models.native import library

_NO_GRADIENT, _AT_REST = -1, -2  # see adamw.cpp


class CpuAdamW(torch.optim.AdamW):
    """Keeps the state that PyTorch's fused AdamW keeps, and like it divides gradients by `grad_scale` as it reads."""

    grad_scale: Tensor | float = 1.0

    @staticmethod
    def takes(parameters: Iterable[Tensor]) -> bool:
        return all(library.takes(parameter) and parameter.is_contiguous() for parameter in parameters)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (first, second), lr = self.state[weight], group["betas"], group["lr"]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        step, places = float(state["step"].add_(1)), None
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            places, gradient = _places(gradient.indices()[0], state), gradient.values()
        else:
            state.pop("moving", None)
        moments = _as_matrix(state["exp_avg"]), _as_matrix(state["exp_avg_sq"])
        factors = 1 / float(self.grad_scale), 1 - lr * group["weight_decay"], 1 - first, 1 - second
        sizes = math.sqrt(1 - second**step), lr / (1 - first**step), group["eps"]
        tensors = _as_matrix(weight), _as_matrix(gradient.contiguous()), places, *moments
        library.call("adamw", *tensors, *map(float, (*factors, *sizes)))

    def forget_moving_rows(self) -> None:
        """For when the moments have been changed from outside."""
        for state in self.state.values():
            state.pop("moving", None)


def _places(used: Tensor, state: dict[str, Tensor]) -> Tensor:
    """A row that has never had a gradient has no moments, so there is no need to read it."""
    if "moving" not in state:
        state["moving"] = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
    places = torch.where(state["moving"].index_fill_(0, used, True), _NO_GRADIENT, _AT_REST)
    return places.index_copy_(0, used, torch.arange(len(used)))


def row_norms(gradient: Tensor) -> Tensor:
    matrix = _as_matrix(gradient.contiguous())
    norms = matrix.new_empty(len(matrix))
    library.call("row_norms", matrix, norms)
    return norms


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.view(-1, tensor.shape[-1] if tensor.ndim else 1)
