"""The output head, fused with its loss and backward pass. Logits exist only a chunk of tokens at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from rlhf.backends import backend_for
from rlhf.backends.modules import FunctionCtx
from rlhf.models.layers.linear import ComputeCopy
from rlhf.models.layers.logit_transform import LogitTransform
from rlhf.world import is_sharded

# Takes logits [n, vocabulary] of any dtype, which it may overwrite, and their slice of the tokens. Returns the summed
# loss, and its gradient with respect to the logits as `matrix * factors[:, None]`: scaling is cheaper after the matmul.
Objective = Callable[[Tensor, slice], tuple[Tensor, Tensor, Tensor]]

# Takes the same arguments, and returns a row for each token.
Reader = Callable[[Tensor, slice], Tensor]


def chunks(tokens: int, vocabulary: int) -> Iterator[slice]:
    count = -(-tokens // max(128, backend_for().logits_per_chunk() // vocabulary))
    return (slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count))


class FusedHead(nn.Module):
    """Shares the parameters of the model's own head. Its features are the last hidden states."""

    uses_compute_copy = True

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, transform: LogitTransform) -> None:
        super().__init__()
        self.weight, self.bias, (self.scale, self.cap) = linear.weight, linear.bias, transform
        self.width = linear.out_features
        self.compute_copy = ComputeCopy(dtype)

    def matrix(self) -> Tensor:
        # Subtracting the mean row from every row does not change the softmax. Without it, Pythia's logits are near
        # 1,000, where bf16 values are 4 apart. It would change capped logits.
        return self.compute_copy.of(self.weight, centred=self.compute_copy.dtype != torch.float32 and not self.cap)

    def forward(self, features: Tensor, objective: Objective | None = None, read: Reader | None = None) -> Tensor:
        """Returns `objective`'s differentiable loss, or `read`'s results, or else logits that the caller may overwrite.

        One call handles all chunks, since ZeRO-3 gathers the weight at each call and ranks differ in their chunk count.
        """
        features = features if self.scale == 1 else features.float() * self.scale
        if objective:
            return _FusedLoss.apply(features, self.weight, self.bias, self, objective)
        matrix = self.matrix()
        if read:
            return torch.cat(
                [read(self.logits(features[rows], matrix), rows) for rows in chunks(len(features), self.width)]
            )
        return self.logits(features, matrix)

    def logits(self, features: Tensor, matrix: Tensor) -> Tensor:
        logits = self._uncapped(features, matrix)
        return logits.float().div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def _uncapped(self, features: Tensor, matrix: Tensor) -> Tensor:
        if prepacked := self.compute_copy.prepacked:
            return prepacked.apply(features, torch.float32, self.bias)
        backend = backend_for(features.device)
        logits = backend.wide_matmul(features.detach().to(matrix.dtype), matrix.t(), self.compute_copy.int16)
        return logits if self.bias is None else logits.float().add_(self.bias.detach())


def fused_head(head: nn.Module | None, dtype: torch.dtype, transform: LogitTransform | None) -> FusedHead | None:
    """Returns None for a head that must run as it is. One with an adapter is no `nn.Linear`."""
    if transform is None or type(head) is not nn.Linear or (head.bias is not None and transform.scale != 1):
        return None
    return FusedHead(head, dtype, transform)


class _FusedLoss(torch.autograd.Function):
    """The last chunk's gradients are deferred to the backward pass, where they can be scaled before their matmuls."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, hidden: Tensor, weight: Tensor, bias: Tensor, head: FusedHead, objective: Objective
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        ctx.gradients = _Gradients(head, hidden.detach(), *ctx.needs_input_grad[1:3])
        ctx.deferred = list[tuple[slice, Tensor, Tensor]]()
        for rows in chunks(len(hidden), head.width):
            if ctx.deferred:
                ctx.gradients.add(*ctx.deferred.pop())
            logits = head.logits(hidden[rows], ctx.gradients.matrix)
            slopes = (logits / head.cap).square_().neg_().add_(1) if head.cap else None
            loss, gradient, factors = objective(logits, rows)
            total += loss
            ctx.deferred.append((rows, gradient if slopes is None else slopes.mul_(gradient), factors))
            del logits, slopes, gradient
        if ctx.deferred and not ctx.gradients.can_defer:
            ctx.gradients.add(*ctx.deferred.pop())
        return total

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # the only reference, so that autograd need not copy them
        gradients.scale(upstream)
        if ctx.deferred:
            rows, gradient, factors = ctx.deferred.pop()
            gradients.add(rows, gradient, factors * upstream)
        return gradients.grad_hidden, gradients.grad_weight, gradients.grad_bias, None, None


class _Gradients:
    """Accumulates a head's gradients, a chunk of tokens at a time."""

    def __init__(self, head: FusedHead, hidden: Tensor, of_weight: bool, of_bias: bool) -> None:
        self.hidden, self.matrix, self.int16, self.of_weight = hidden, head.matrix(), head.compute_copy.int16, of_weight
        self.grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        self.grad_weight: Tensor | None = None
        self.grad_bias = self.grad_hidden.new_zeros(head.width) if of_bias else None
        self.headroom = 256 if self.matrix.dtype == torch.float16 else 1  # a sum over tokens could overflow fp16
        self.can_defer = self.headroom == 1 and not is_sharded(head.weight)  # ZeRO-3 reshards the weight

    def add(self, rows: slice, gradient: Tensor, factors: Tensor) -> None:
        """Takes what an `Objective` returns, and overwrites `gradient`."""
        backend = backend_for(gradient.device)
        if self.grad_bias is not None:
            backend.add_matmul(self.grad_bias[None], factors[None], gradient.float())
        gradient, live = backend.live_rows_(gradient, factors)
        scaled = (self.hidden[rows] * (factors / self.headroom)[:, None])[live].to(self.matrix.dtype)
        unscaled = torch.zeros_like(scaled, dtype=torch.float32)
        write = backend.set_matmul if self.grad_weight is None else backend.add_matmul
        if self.of_weight and self.grad_weight is None:
            self.grad_weight = backend.empty(self.matrix.shape, torch.float32)
        for block in [slice(None)] if self.int16 else backend.cache_blocks(self.matrix):  # int16 needs no blocks
            part = gradient[:, block].to(self.matrix.dtype)
            backend.add_matmul(unscaled, part, self.matrix[block], self.int16)
            if self.grad_weight is not None:
                write(self.grad_weight[block], part.t(), scaled, self.int16)
        self.grad_hidden[rows][live] = factors[live, None] * unscaled

    def scale(self, factor: Tensor) -> None:
        for part, headroom in ((self.grad_hidden, 1), (self.grad_weight, self.headroom), (self.grad_bias, 1)):
            if part is not None:
                part.mul_(factor * headroom)


class OwnLogits(nn.Module):
    """For a model that computes its own logits, which are then the features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Tensor, objective: Objective | None = None, read: Reader | None = None) -> Tensor:
        if read:
            return torch.cat([read(self.forward(features[rows]), rows) for rows in chunks(len(features), self.width)])
        logits = features.detach().to(torch.float32, copy=True)
        if not objective:
            return logits
        with torch.no_grad():
            loss, gradient, factors = objective(logits, slice(0, len(logits)))
        return loss + ((features - features.detach()).float() * gradient * factors[:, None]).sum()
