"""NVIDIA's GPUs: PyTorch's fused operations, a few compiled functions, CUDA graphs and one Triton kernel."""

import functools
import importlib.util
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends.attention import Attend, KVCache
from rlhf.backends.base import Backend, fast_path
from rlhf.backends.cuda.flash import HALF, FlashAttention
from rlhf.backends.cuda.paged_cache import PagedCache
from rlhf.backends.modules import rotated
from rlhf.types import Ints

_MAX_ROWS = 256


class CudaBackend(Backend):
    is_gpu = True
    sync_interval = 16  # reading tokens back stalls the GPU, so a finished row may run a few extra steps

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:  # type: ignore[override]
        ampere = torch.cuda.get_device_properties(self.device).major >= 8
        triton = ampere and _has_triton()  # `torch.compile` needs it too
        possible = {
            "fp32_sums": ampere,
            "flash_attention": ampere and torch.__version__ >= "2.13",
            "rms_norm": True,
            "rotary": triton,
            "softmax": triton,
            "paged_cache": True,
            "paged_attention": triton,
            "cuda_graphs": True,
        }
        return tuple(name for name, runs in possible.items() if runs)

    def uses(self, name: str) -> bool:
        return name in self.paths and super().uses(name)

    def now(self) -> torch.cuda.Event:
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def total_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def spare_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached - self.total_memory() // 5

    def parked(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().pin_memory()

    def matmul_name(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)}, CUDA {torch.version.cuda}"

    def fast_precisions(self) -> list[str]:
        return ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(np.asarray(values)).to(dtype).pin_memory().to(self.device, non_blocking=True)

    def decode_rows(self, bytes_per_row: int | None) -> int:
        """Returns a power of two that takes at most half the free memory, even if every row reaches full length."""
        if not bytes_per_row or torch.are_deterministic_algorithms_enabled():  # the count changes the rounding
            return super().decode_rows(bytes_per_row)
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        fitting = (torch.cuda.mem_get_info(self.device)[0] + unused) // (2 * bytes_per_row)
        return min(_MAX_ROWS, 1 << max(0, fitting.bit_length() - 1))

    def set_matmul(self, result: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        if self._sums_in_fp32(left, result.dtype):
            return torch.mm(left, right, out_dtype=result.dtype, out=result)
        return super().set_matmul(result, left, right)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        if self._sums_in_fp32(left, total.dtype):
            return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        return super().add_matmul(total, left, right)

    def affine(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int16: bool = False
    ) -> Tensor:
        if not self._sums_in_fp32(rows, dtype):
            return super().affine(rows, weight, bias, dtype)
        result = torch.mm(rows, weight.t(), out_dtype=dtype)
        return result if bias is None else result.add_(bias)

    def _sums_in_fp32(self, factor: Tensor, result: torch.dtype) -> bool:
        """cuBLAS can output its fp32 accumulators directly, which avoids rounding to 16 bits and casting back."""
        return factor.dtype in HALF and result == torch.float32 and self.uses("fp32_sums")

    def attention(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> Attend:
        return FlashAttention(rows, self)

    @fast_path("paged_cache")
    def kv_cache(self, slots: int, max_tokens: int) -> KVCache:
        return PagedCache(self.device, slots, max_tokens)

    @fast_path("rms_norm")
    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight.to(hidden.dtype), eps)

    @fast_path("rotary")
    def rotated(self, heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        return self._rotated(heads.detach(), cos, sin, dtype)

    @fast_path("rotary")
    def copy_rotated(
        self, parts: Sequence[Tensor], copies: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: float
    ) -> None:
        sin = sin if direction > 0 else -sin
        rotated_parts = (self.rotated(heads, cos, sin, heads.dtype) for heads in parts[:2])
        for copy, part in zip(copies, (*rotated_parts, parts[2]), strict=True):
            copy.copy_(part)

    @fast_path("softmax")
    def score_(
        self, logits: Tensor, targets: Tensor, temperature: float, leave_gradient: bool
    ) -> tuple[Tensor, Tensor | float]:
        scale = torch.full((), 1 / temperature, device=logits.device)  # a float would be compiled in
        return self._score_(logits, targets, scale, leave_gradient), 1.0

    @functools.cached_property
    def _rotated(self) -> Callable[..., Tensor]:
        return torch.compile(rotated, dynamic=True)

    @functools.cached_property
    def _score_(self) -> Callable[..., Tensor]:
        return torch.compile(score_, dynamic=True)


def score_(logits: Tensor, targets: Tensor, scale: Tensor, leave_gradient: bool) -> Tensor:
    """`Backend.score_`, written for `torch.compile`. Once compiled, it makes no fp32 copy of the logits."""
    shifted = (logits.float() - logits.amax(-1, keepdim=True)) * scale
    logprobs = shifted - shifted.exp().sum(-1, keepdim=True).log()
    picked = logprobs.gather(1, targets)
    if leave_gradient:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        logits.copy_(torch.where(is_target, picked.expm1(), logprobs.exp()))
    return picked[:, 0]


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


BACKEND = CudaBackend
