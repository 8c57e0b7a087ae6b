"""Matrix products by the fastest kernel that the hardware has. `int16` lets fp32 factors be rounded to 16 bits."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from rlhf.models.buffers import recycled
from rlhf.models.native import library
from rlhf.models.native.library import cpu_capabilities as _cpu
from rlhf.models.own_products import OwnPrepacked, own_product

_FEW_ROWS = 128
_CACHED_NUMBERS = 1 << 20
_PREPACKED_NUMBERS = 1 << 22  # small enough for `malloc` to reuse memory

# Packed batches seldom repeat a shape, and these two caches would each keep a thousand kernels of a megabyte or two.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(_cpu().get("avx512_bf16") or _cpu().get("amx_bf16"))


def has_fast_int16(device: torch.device) -> bool:
    """With VNNI, or on AMD's Zen 3. Older CPUs multiply integers no faster than floats."""
    return library.runs_on(device) and bool(_cpu().get("avx512_vnni") or library.call("is_zen3_or_later"))


def has_matrix_unit() -> bool:
    """Intel's AMX. Without it, a CPU multiplies bf16 at most a little faster than 16-bit integers."""
    return bool(_cpu().get("amx_bf16"))


def _on_amd(left: Tensor) -> bool:
    return left.is_cpu and left.dtype == torch.float32 and "AMD" in _cpu().get("cpu_name", "")


def _prefers_own(left: Tensor, int16: bool = False) -> bool:
    """On AMD, our kernel is faster than MKL and oneDNN both."""
    return (int16 or _on_amd(left)) and library.takes(left)


def _prefers_onednn(left: Tensor) -> bool:
    """For AMD without our kernel. There MKL leaves AVX-512 unused, and is slow on the thin products of decoding."""
    if not _on_amd(left) or _prefers_own(left):
        return False
    return torch.backends.mkldnn.is_available() and (_cpu()["avx512_f"] or len(left) <= _FEW_ROWS)


def affine(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int16: bool = False) -> Tensor:
    """`rows @ weight.T + bias`, with the sum in `dtype` and no autograd."""
    if _prefers_own(rows, int16) and dtype == rows.dtype:
        return own_product(rows.new_empty(len(rows), len(weight)), rows, weight.t(), bias, int16=int16)
    result = product(rows, weight.t(), int16).to(dtype)
    return result if bias is None else result.add_(bias)


def product(left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
    """`left @ right` for two matrices, with no autograd."""
    if _prefers_own(left, int16):
        return own_product(left.new_empty(len(left), right.shape[1]), left, right, int16=int16)
    if not len(left) or not _prefers_onednn(left):
        return left @ right
    if left.stride(1) != 1 and left.numel() > right.numel() + len(left) * right.shape[1]:
        return product(right.t(), left.t()).t()  # oneDNN would have to transpose `left`, and this transposes less
    return _onednn_linear(left, right.t())


def wide_product(left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
    """`product` for a result so large that its memory is worth recycling."""
    result = recycled((len(left), right.shape[1]), left.dtype, left.device)
    for columns in cache_blocks(right.t()) if _prefers_onednn(left) else [slice(None)]:
        set_product(result[:, columns], left, right[:, columns], int16)
    return result


def set_product(result: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> None:
    """`result[:] = left @ right`, with no second tensor if that can be helped."""
    if _prefers_own(left, int16):
        own_product(result, left, right, int16=int16)
    elif left.dtype == result.dtype and not _prefers_onednn(left):
        torch.mm(left, right, out=result)
    else:
        result.copy_(product(left, right))


def cache_blocks(matrix: Tensor) -> Iterator[slice]:
    """Runs of rows that fit a CPU's cache, where several passes cost little more than one. A GPU takes all at once."""
    rows = max(1, _CACHED_NUMBERS // matrix.shape[1] if matrix.device.type == "cpu" else len(matrix))
    return (slice(start, min(start + rows, len(matrix))) for start in range(0, len(matrix), rows))


def add_product(total: Tensor | None, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
    """`total + left @ right` in fp32, in place."""
    if total is None:
        return product(left, right, int16).float()
    if _prefers_own(left, int16):
        return own_product(total, left, right, add=True, int16=int16)
    if left.dtype == total.dtype and not _prefers_onednn(left):
        return total.addmm_(left, right)
    return total.add_(product(left, right))


class Prepacked:
    """A weight [out, in] in oneDNN's own layout. With few rows, arranging it so takes a quarter of each product."""

    def __init__(self, weight: Tensor) -> None:
        self.dtype, self.width, self.step = weight.dtype, len(weight), max(1, _PREPACKED_NUMBERS // weight.shape[1])
        self.blocks = [torch.ops.mkldnn._reorder_linear_weight(part.contiguous()) for part in weight.split(self.step)]

    @staticmethod
    def helps(device: torch.device, dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            fast = device.type == "cpu" and torch.backends.mkldnn.is_available() and has_fast_bf16(device)
            return fast and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # the environment can turn it off
        return _prefers_onednn(torch.empty(1, device=device, dtype=dtype))

    def apply(self, rows: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        """`rows @ weight.T + bias` in `dtype`, with no autograd."""
        rows = rows.to(self.dtype)
        if len(self.blocks) == 1 and dtype == self.dtype:
            return _onednn_linear(rows, self.blocks[0], None if bias is None else bias.to(dtype))
        result = recycled((len(rows), self.width), dtype, rows.device)
        for columns, block in zip(result.split(self.step, 1), self.blocks, strict=True):
            columns.copy_(_onednn_linear(rows, block))
        return result if bias is None else result.add_(bias)


def prepack(weight: Tensor, int16: bool = False) -> Prepacked | OwnPrepacked | None:
    """A weight [out, in] laid out for many thin products, where that helps."""
    # On Intel, MKL is as fast as our AVX-512 kernel for many rows, but up to three times slower for few.
    if _prefers_own(weight, int16) or (_cpu().get("avx512_vnni") and library.takes(weight)):
        return OwnPrepacked(weight, int16)
    return Prepacked(weight) if Prepacked.helps(weight.device, weight.dtype) else None


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.clone()  # given a slice with gaps, oneDNN is hundreds of times slower
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
