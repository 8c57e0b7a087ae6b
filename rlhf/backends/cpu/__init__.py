"""The CPU backend: our C++ kernels where they can be built, and otherwise cache-friendly PyTorch operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.backends.attention import Attend, KVCache
from rlhf.backends.base import fast_path
from rlhf.backends.cpu import attention, buffers, layers
from rlhf.backends.cpu.adamw import CpuAdamW, row_norms
from rlhf.backends.cpu.matmuls import CpuMatmuls
from rlhf.backends.cpu.native import library
from rlhf.backends.modules import Repeats
from rlhf.types import Ints

_WORTH_SKIPPING = 0.8


class CpuBackend(CpuMatmuls):
    paths = (
        *("matmuls", "attention", "kv_cache", "repeated_tokens", "rotary", "gelu"),
        *("softmax", "divergences", "nucleus", "adamw"),
    )
    install = staticmethod(layers.install)
    release_buffers = staticmethod(buffers.release_buffers)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return buffers.recycled(shape, dtype, self.device)

    @fast_path("attention")
    def attention(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> Attend:
        if library.runs_on(self.device):
            return attention.FusedAttention(rows, first_read)
        if sum(map(len, rows)) > attention.TILE * len(rows):
            return attention.TiledAttention(rows, first_read)
        return attention.UnfusedAttention(rows, self.device)

    @fast_path("kv_cache")
    def kv_cache(self, slots: int, max_tokens: int) -> KVCache:
        return attention.CpuCache(self.device, slots, max_tokens)

    @fast_path("repeated_tokens")
    def repeats_in(self, ids: Ints) -> Repeats | None:
        """This is for CPUs only, since a GPU would sum the gradients of a repeated token in no fixed order."""
        _, rows, which = np.unique(ids, return_index=True, return_inverse=True)
        return (torch.from_numpy(rows), torch.from_numpy(which)) if len(rows) < _WORTH_SKIPPING * len(ids) else None

    @fast_path("rotary")
    def copy_rotated(
        self, parts: Sequence[Tensor], copies: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: float
    ) -> None:
        if 2 * cos.shape[2] <= parts[0].shape[2] and library.takes_rows(*parts, *copies, cos, sin):
            library.call("rotate", *parts, *copies, cos, sin, direction)
        else:
            super().copy_rotated(parts, copies, cos, sin, direction)

    @fast_path("softmax")
    def score_(
        self, logits: Tensor, targets: Tensor, temperature: float, leave_gradient: bool
    ) -> tuple[Tensor, Tensor | float]:
        if not library.takes_rows(logits, bf16_too=True):
            return super().score_(logits, targets, temperature, leave_gradient)
        chosen = logits.gather(1, targets).float()
        found = chosen.new_empty(len(logits), 2)
        library.call("partitions", logits, found, 1 / temperature, leave_gradient)
        peaks, totals = found.split(1, 1)
        logprobs = (chosen - peaks) / temperature - totals.log()
        if leave_gradient:
            logits.scatter_(1, targets, (logprobs.expm1() * totals).to(logits.dtype))
        return logprobs[:, 0], totals[:, 0]

    @fast_path("softmax")
    def live_rows_(self, gradient: Tensor, factors: Tensor) -> tuple[Tensor, Tensor | slice]:
        """Fills the rows that PPO clipped with the last live rows. On a GPU this would force a host sync."""
        if factors.all():
            return gradient, slice(None)
        live = factors.nonzero()[:, 0]
        order, gradient = torch.arange(max(1, len(live))), gradient.contiguous()
        for hole, source in zip((factors[: len(live)] == 0).nonzero()[:, 0], live[live >= len(live)], strict=True):
            gradient[hole], order[hole] = gradient[source], source
        return gradient[: len(order)], order

    @fast_path("divergences")
    def divergences_(
        self, logits: Sequence[Tensor], vocabulary: int, targets: Tensor, floors: Tensor, temperature: float
    ) -> Tensor:
        own, other = (side[:, :vocabulary] for side in logits)
        if own.shape != other.shape or not library.takes_rows(own, other, bf16_too=True):
            return super().divergences_(logits, vocabulary, targets, floors, temperature)
        found = floors.new_empty(len(floors), 3)
        library.call("divergences", own.float(), other.float(), targets, floors, 1 / temperature, found)
        return found

    @fast_path("nucleus")
    def keep_nucleus_(self, probabilities: Tensor, top_p: float) -> Tensor:
        if not library.takes_rows(probabilities):
            return self.keep_from_(probabilities, _nucleus_by_shortlist(probabilities, top_p))
        cutoffs = probabilities.new_empty(len(probabilities))
        library.call("keep_nucleus", probabilities, cutoffs, float(top_p))
        return cutoffs

    def with_same_norm(self, gradient: Tensor) -> Tensor:
        """Returns the row norms. One fp32 sum over an entire embedding drops the small terms, and comes out too low."""
        if gradient.ndim < 2:
            return gradient
        by_kernel = self.uses("adamw") and library.takes(gradient)
        return row_norms(gradient) if by_kernel else torch.linalg.vector_norm(gradient, dim=-1)

    @fast_path("adamw")
    def adamw(self, groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
        takes = all(CpuAdamW.takes(group["params"]) for group in groups)
        return CpuAdamW(groups, fused=True, **options) if takes else super().adamw(groups, **options)

    def allow_sparse_gradients(self, model: nn.Module, optimizer: torch.optim.Optimizer, allowed: bool) -> None:
        for module in model.modules():
            if isinstance(module, layers.KernelEmbedding):
                module.used_rows_only = allowed and isinstance(optimizer, CpuAdamW)


def _nucleus_by_shortlist(probabilities: Tensor, top_p: float) -> Tensor:
    """Tokens under (1 - top_p) / vocabulary cannot be in the nucleus, so only the others are sorted."""
    cutoffs = []
    for row, mass in zip(probabilities.numpy(), probabilities.sum(-1).tolist(), strict=True):
        likely = np.sort(row.compress(row > (1 - top_p) * mass / len(row)))[::-1]
        last = likely[:-1].cumsum(dtype=np.float64).searchsorted(top_p * mass)
        cutoffs.append(float(likely[last]) if len(likely) else 0.0)
    return probabilities.new_tensor(cutoffs)[:, None]


BACKEND = CpuBackend
