"""The output head, fused with its loss and backward pass. Logits exist only a chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.buffers import recycled, rows_of
from rlhf.models.kernels import ComputeCopy
from rlhf.models.products import add_product, cache_blocks, set_product, wide_product

CHUNK_LOGITS = 1 << 25

# Takes logits [n, vocabulary] of any precision, which it may overwrite, and which tokens they are for. Returns the
# summed loss and its gradient by the logits as `matrix * factors[:, None]`: scaling rows is cheaper after the products.
Objective = Callable[[Tensor, slice], tuple[Tensor, Tensor, Tensor]]


def chunks(tokens: int, vocabulary: int) -> Iterator[slice]:
    count = -(-tokens // max(128, CHUNK_LOGITS // vocabulary))
    return (slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count))


class FusedHead(nn.Module):
    """Shares the parameters of the model's own head. Its features are the last hidden states."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.width = linear.out_features
        self.compute_copy = ComputeCopy(dtype)

    def matrix(self) -> Tensor:
        # Taking the mean row from all rows leaves the softmax as it was. Without it Pythia's logits lie near 1,000,
        # where bf16 steps by 4.
        return self.compute_copy.of(self.weight, centred=self.compute_copy.dtype != torch.float32)

    def forward(self, features: Tensor, objective: Objective | None = None) -> Tensor:
        """With an objective, its differentiable loss. With none, logits that the caller may overwrite."""
        if objective:
            return _FusedLoss.apply(features, self.weight, self.bias, self, objective)
        if prepacked := self.compute_copy.prepacked:
            return prepacked.apply(features, torch.float32, self.bias)
        matrix = self.matrix()
        logits = wide_product(features.detach().to(matrix.dtype), matrix.t(), self.compute_copy.int16)
        return logits if self.bias is None else logits.float().add_(self.bias.detach())


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, head: FusedHead, objective: Objective
    ) -> Tensor:
        matrix, int16 = head.matrix(), head.compute_copy.int16
        total = hidden.new_zeros((), dtype=torch.float32)
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = recycled(matrix.shape, torch.float32, matrix.device) if ctx.needs_input_grad[1] else None
        for_bias = None
        headroom = 256 if matrix.dtype == torch.float16 else 1  # a sum over tokens could overflow fp16
        for rows in chunks(len(hidden), head.width):
            loss, gradient, factors = objective(head.forward(hidden[rows]), rows)
            total += loss
            if ctx.needs_input_grad[2]:
                for_bias = add_product(for_bias, factors[None], gradient.float())
            live = _live_rows(factors)
            scaled = (hidden[rows] * (factors / headroom)[:, None])[live].to(matrix.dtype)
            unscaled = torch.zeros_like(scaled, dtype=torch.float32)
            for block in cache_blocks(matrix):
                part = rows_of(gradient[:, block], live).to(matrix.dtype)
                add_product(unscaled, part, matrix[block], int16)
                if for_weight is not None and rows.start:
                    add_product(for_weight[block], part.t(), scaled, int16)
                elif for_weight is not None:
                    set_product(for_weight[block], part.t(), scaled, int16)
            for_hidden[rows][live] = factors[live, None] * unscaled
            del gradient, part
        ctx.gradients = [(for_hidden, 1), (for_weight, headroom), (None if for_bias is None else for_bias[0], 1)]
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # the only reference, so that autograd need not copy them
        return *(None if part is None else part.mul_(upstream * scale) for part, scale in gradients), None, None


def _live_rows(factors: Tensor) -> Tensor | slice:
    """The tokens that have a gradient, which those that PPO clips do not. Counting them would stall a GPU."""
    if factors.device.type == "cpu" and len(live := factors.nonzero()[:, 0]) < len(factors):
        return live if len(live) else slice(1)
    return slice(None)


class OwnLogits(nn.Module):
    """For a model that computes its own logits, which are then the features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Tensor, objective: Objective | None = None) -> Tensor:
        logits = features.detach().to(torch.float32, copy=True)
        if not objective:
            return logits
        with torch.no_grad():
            loss, gradient, factors = objective(logits, slice(0, len(logits)))
        return loss + ((features - features.detach()).float() * gradient * factors[:, None]).sum()
