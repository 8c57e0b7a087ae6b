"""Matmuls by the fastest kernel that the CPU has: ours, oneDNN's or MKL's."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends.base import Backend, fast_path
from rlhf.backends.cpu.buffers import recycled
from rlhf.backends.cpu.native import library
from rlhf.backends.cpu.native.library import cpu_capabilities as _cpu
from rlhf.backends.groups import Groups, suits_grouped_mm
from rlhf.backends.modules import PackedWeight

_FEW_ROWS = 128
_THIN = 64  # a matmul with an adapter's factor takes less time than a call from Python
_CACHED_NUMBERS = 1 << 20
_PREPACKED_NUMBERS = 1 << 22  # small enough for `malloc` to reuse memory

# Packed batches seldom repeat a shape, and these two caches would each keep a thousand kernels of a megabyte or two.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


class CpuMatmuls(Backend):
    def fast_precisions(self) -> list[str]:
        # Before VNNI and AMD's Zen 3, CPUs multiply integers no faster than floats.
        int16 = self.has_int16() and (_cpu().get("avx512_vnni") or library.call("is_zen3_or_later"))
        fast = ["int16"] if int16 else []  # int16 keeps more bits than bf16, and needs no copies
        if _has_bf16():
            fast.append("bf16")
        # Without Intel's AMX, bf16 matmuls are at most a little faster than int16 ones.
        return fast[::-1] if _cpu().get("amx_bf16") else fast

    def has_int16(self) -> bool:
        return library.runs_on(self.device)

    def cache_blocks(self, matrix: Tensor) -> Iterator[slice]:
        rows = max(1, _CACHED_NUMBERS // matrix.shape[1])
        return (slice(start, min(start + rows, len(matrix))) for start in range(0, len(matrix), rows))

    @fast_path("matmuls")
    def matmul(self, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        if _prefers_own(left, int16):
            return own_matmul(left.new_empty(len(left), right.shape[1]), left, right, int16=int16)
        if not len(left) or not _prefers_onednn(left):
            return left @ right
        if left.stride(1) != 1 and left.numel() > right.numel() + len(left) * right.shape[1]:
            return self.matmul(right.t(), left.t()).t()  # oneDNN would transpose `left`, and this transposes less
        return _onednn_linear(left, right.t())

    @fast_path("matmuls")
    def set_matmul(self, result: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        if _prefers_own(left, int16):
            return own_matmul(result, left, right, int16=int16)
        if _prefers_onednn(left):
            return result.copy_(self.matmul(left, right))
        return super().set_matmul(result, left, right)

    @fast_path("matmuls")
    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        if _prefers_own(left, int16):
            return own_matmul(total, left, right, add=True, int16=int16)
        if _prefers_onednn(left):
            return total.add_(self.matmul(left, right))
        return super().add_matmul(total, left, right, int16)

    @fast_path("matmuls")
    def wide_matmul(self, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        result = self.empty((len(left), right.shape[1]), left.dtype)
        for columns in self.cache_blocks(right.t()) if _prefers_onednn(left) else [slice(None)]:
            self.set_matmul(result[:, columns], left, right[:, columns], int16)
        return result

    @fast_path("matmuls")
    def affine(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int16: bool = False
    ) -> Tensor:
        if _prefers_own(rows, int16) and dtype == rows.dtype:
            return own_matmul(rows.new_empty(len(rows), len(weight)), rows, weight.t(), bias, int16=int16)
        return super().affine(rows, weight, bias, dtype, int16)

    @fast_path("matmuls")
    def grouped_matmul(self, rows: Tensor, weights: Tensor, groups: Groups, int16: bool = False) -> Tensor:
        if min(weights.shape[1:]) <= _THIN and suits_grouped_mm(rows, weights):
            return F.grouped_mm(rows, weights, offs=groups.ends)
        return super().grouped_matmul(rows, weights, groups, int16)

    @fast_path("matmuls")
    def prepack(self, weight: Tensor, int16: bool = False) -> PackedWeight | None:
        # On Intel, MKL is as fast as our AVX-512 kernel for many rows, but up to three times slower for few.
        if _prefers_own(weight, int16) or (_cpu().get("avx512_vnni") and library.takes(weight)):
            return OwnPrepacked(weight, int16)
        return Prepacked(weight) if Prepacked.helps(weight.device, weight.dtype) else None


def _has_bf16() -> bool:
    return bool(_cpu().get("avx512_bf16") or _cpu().get("amx_bf16"))


def _on_amd(left: Tensor) -> bool:
    return left.is_cpu and left.dtype == torch.float32 and "AMD" in _cpu().get("cpu_name", "")


def _prefers_own(left: Tensor, int16: bool = False) -> bool:
    """On AMD, our kernel is faster than both MKL and oneDNN."""
    return (int16 or _on_amd(left)) and library.takes(left)


def _prefers_onednn(left: Tensor) -> bool:
    """True on AMD without our kernel, where MKL leaves AVX-512 unused and is slow on decoding's small matmuls."""
    if not _on_amd(left) or _prefers_own(left):
        return False
    return torch.backends.mkldnn.is_available() and (_cpu()["avx512_f"] or len(left) <= _FEW_ROWS)


def own_matmul(
    result: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    add: bool = False,
    int16: bool = False,
    prepacked: Tensor | None = None,
) -> Tensor:
    """Computes `result[:] = left @ right + bias`, or `+=` with `add`, with our kernel."""
    fits = left.shape[1] == len(right) and result.shape == (len(left), right.shape[1]) and result.stride(1) == 1
    if not (fits and left.numel() and right.numel() and all(map(library.takes, (result, left, right)))):
        result = result.addmm_(left, right, beta=int(add))  # PyTorch also reports any shape mismatch
        return result if bias is None else result.add_(bias)
    bias = None if bias is None else bias.to(left).expand(right.shape[1]).contiguous()
    library.call("matmul", result, _readable(left), _readable(right), prepacked, bias, add, int16)
    return result


class OwnPrepacked:
    """A weight [out, in] in our kernel's layout, so that each matmul need not pack and round it again."""

    def __init__(self, weight: Tensor, int16: bool) -> None:
        self.right, self.int16 = _readable(weight.t()), int16
        self.packed = recycled((library.call("prepack", self.right, None, int16),), torch.float32, weight.device)
        library.call("prepack", self.right, self.packed, int16)

    def apply(self, rows: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        result = recycled((len(rows), self.right.shape[1]), torch.float32, rows.device)
        return own_matmul(result, rows.float(), self.right, bias, int16=self.int16, prepacked=self.packed).to(dtype)


class Prepacked:
    """A weight [out, in] in oneDNN's layout. With few rows, repacking would take a quarter of each matmul's time."""

    def __init__(self, weight: Tensor) -> None:
        self.dtype, self.width, self.step = weight.dtype, len(weight), max(1, _PREPACKED_NUMBERS // weight.shape[1])
        self.blocks = [torch.ops.mkldnn._reorder_linear_weight(part.contiguous()) for part in weight.split(self.step)]

    @staticmethod
    def helps(device: torch.device, dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            fast = device.type == "cpu" and torch.backends.mkldnn.is_available() and _has_bf16()
            return fast and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # the environment can turn it off
        return _prefers_onednn(torch.empty(1, device=device, dtype=dtype))

    def apply(self, rows: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        rows = rows.to(self.dtype)
        if len(self.blocks) == 1 and dtype == self.dtype:
            return _onednn_linear(rows, self.blocks[0], None if bias is None else bias.to(dtype))
        result = recycled((len(rows), self.width), dtype, rows.device)
        for columns, block in zip(result.split(self.step, 1), self.blocks, strict=True):
            columns.copy_(_onednn_linear(rows, block))
        return result if bias is None else result.add_(bias)


def _readable(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.contiguous()


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.clone()  # given a slice with gaps, oneDNN is hundreds of times slower
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
