"""AdamW with our own CPU kernel. It accepts an embedding's sparse gradient, with the same result as a dense one."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rlhf.backends.cpu.native import library

_NO_GRADIENT, _AT_REST = -1, -2  # see adamw.cpp


class CpuAdamW(torch.optim.AdamW):
    """Has the same state as PyTorch's fused AdamW, and likewise divides gradients by `grad_scale` as it reads them."""

    grad_scale: Tensor | float = 1.0

    def __init__(self, parameters: ParamsT, **options: Any) -> None:
        super().__init__(parameters, **options)
        if any(group["amsgrad"] or group["maximize"] for group in self.param_groups):
            raise ValueError("CpuAdamW has neither `amsgrad` nor `maximize`. Use torch.optim.AdamW.")
        self._active_rows: dict[Tensor, Tensor] = {}  # for each embedding, the rows with nonzero moments

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._active_rows.clear()

    @staticmethod
    def takes(parameters: Iterable[Tensor]) -> bool:
        return all(library.takes(parameter) and parameter.is_contiguous() for parameter in parameters)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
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
            places, gradient = self._places(weight, gradient.indices()[0]), gradient.values()
        else:
            self._active_rows.pop(weight, None)
        moments = _as_matrix(state["exp_avg"]), _as_matrix(state["exp_avg_sq"])
        factors = 1 / float(self.grad_scale), 1 - lr * group["weight_decay"], 1 - first, 1 - second
        sizes = math.sqrt(1 - second**step), lr / (1 - first**step), group["eps"]
        tensors = _as_matrix(weight), _as_matrix(gradient.contiguous()), places, *moments
        library.call("adamw", *tensors, *map(float, (*factors, *sizes)))

    def _places(self, weight: Tensor, used: Tensor) -> Tensor:
        """Maps each row to its gradient's row. One that never had a gradient has zero moments, which are not read."""
        if weight not in self._active_rows:
            self._active_rows[weight] = self.state[weight]["exp_avg"].any(1) | self.state[weight]["exp_avg_sq"].any(1)
        places = torch.where(self._active_rows[weight].index_fill_(0, used, True), _NO_GRADIENT, _AT_REST)
        return places.index_copy_(0, used, torch.arange(len(used)))


def row_norms(gradient: Tensor) -> Tensor:
    matrix = _as_matrix(gradient.contiguous())
    norms = matrix.new_empty(len(matrix))
    library.call("row_norms", matrix, norms)
    return norms


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.view(-1, tensor.shape[-1] if tensor.ndim else 1)
