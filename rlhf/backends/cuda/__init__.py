"""NVIDIA's GPUs: PyTorch's fused operations, a few compiled functions, CUDA graphs and one Triton kernel."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from rlhf.backends.attention import Attend, AttendWithSinks, KVCache
from rlhf.backends.base import BYTES_PER_SAMPLED_LOGIT, GPU_BYTES_PER_CHUNK_LOGIT, Backend, fast_path
from rlhf.backends.cuda import linear_attention
from rlhf.backends.cuda import logits as fused
from rlhf.backends.cuda.compiled import run_compiled
from rlhf.backends.cuda.flash import HALF, FlashAttention
from rlhf.backends.cuda.paged_cache import PagedCache
from rlhf.backends.delta_rule import DeltaInputs
from rlhf.backends.groups import Groups, suits_grouped_mm
from rlhf.backends.layer_math import rotate_heads
from rlhf.types import Ints

T = TypeVar("T")
_MAX_ROWS, _MAX_TOKENS = 256, 16384  # larger batches are hardly faster
_FEW_TOKENS = 512  # for these, reading every expert's weights takes about as long as multiplying by them


class CudaBackend(Backend):
    is_gpu = True
    sync_interval = 8  # the host reads one burst of steps while the next runs, so a finished row runs up to 15 more

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each new shape, and ours seldom repeat

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:  # type: ignore[override]
        generation = torch.cuda.get_device_properties(self.device).major
        ampere, compiles = generation >= 8, generation >= 7 and _has_triton()
        possible = {
            "fp32_sums": ampere,
            "flash_attention": ampere,
            "grouped_matmuls": generation in (9, 10),  # on the others, PyTorch loops over the groups on the host
            "linear_attention": ampere and compiles and linear_attention.is_installed(),
            "fused_layers": compiles,
            "softmax": compiles,
            "divergences": compiles,
            "nucleus": compiles,
            "draws": compiles,
            "merged_weights": True,
            "paged_cache": True,
            "paged_attention": ampere and compiles,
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
        return self._unused_memory() - self.total_memory() // 5

    def free_memory(self) -> int | None:
        return None if torch.are_deterministic_algorithms_enabled() else self._unused_memory()

    def _unused_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def logits_per_chunk(self) -> int:
        """Each chunk reads and writes the head's entire gradient, so it should have thousands of tokens."""
        return self.total_memory() // GPU_BYTES_PER_CHUNK_LOGIT

    def parked(self, tensor: Tensor) -> Tensor:
        return tensor.cpu().pin_memory()

    def matmul_name(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)}, CUDA {torch.version.cuda}"

    def fast_precisions(self) -> list[str]:
        return ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(np.asarray(values)).to(dtype).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        on_host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def result() -> Tensor:
            copied.synchronize()
            return on_host

        return result

    def decode_rows(self, vocabulary: int, state_bytes: int = 0) -> int:
        """The logits get a sixteenth of the memory, and recurrent states a sixth.

        The KV cache sets no limit, since rows pause while it is full.
        """
        a_row = max(16 * BYTES_PER_SAMPLED_LOGIT * vocabulary, 6 * state_bytes)
        return min(_MAX_ROWS, _floor_power_of_two(self.total_memory() // a_row))

    def micro_batch_tokens(self) -> int:
        return min(_MAX_TOKENS, max(2048, _floor_power_of_two(self.total_memory() >> 21)))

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

    def grouped_matmul(self, rows: Tensor, weights: Tensor, groups: Groups, int16: bool = False) -> Tensor:
        if self._has_grouped_kernel(rows, weights):
            return F.grouped_mm(rows, weights, offs=groups.ends)
        if groups.tokens > _FEW_TOKENS and not torch.cuda.is_current_stream_capturing():
            return super().grouped_matmul(rows, weights, groups)
        # With room for every token in every group, the shapes are fixed and nothing waits for the host.
        padded = rows.new_zeros(groups.count * groups.tokens, rows.shape[1]).index_copy_(0, groups.padded_rows, rows)
        return (padded.unflatten(0, (groups.count, -1)) @ weights).flatten(0, 1).index_select(0, groups.padded_rows)

    def grouped_outer(self, left: Tensor, right: Tensor, groups: Groups, int16: bool = False) -> Tensor:
        if self._has_grouped_kernel(left, right):
            return F.grouped_mm(left.t(), right, offs=groups.ends)
        return super().grouped_outer(left, right, groups)

    def _has_grouped_kernel(self, left: Tensor, right: Tensor) -> bool:
        return left.dtype == torch.bfloat16 and suits_grouped_mm(left, right) and self.uses("grouped_matmuls")

    def _sums_in_fp32(self, factor: Tensor, result: torch.dtype) -> bool:
        """cuBLAS can output its fp32 accumulators directly, which avoids rounding to 16 bits and casting back."""
        return factor.dtype in HALF and result == torch.float32 and self.uses("fp32_sums")

    def attention(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> Attend:
        return FlashAttention(rows, self)

    def attention_with_sinks(self, rows: Sequence[Ints]) -> AttendWithSinks:
        return FlashAttention(rows, self)

    def delta_rule(self, inputs: DeltaInputs, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        if inputs.value.dtype not in HALF or not self.uses("linear_attention"):
            return super().delta_rule(inputs, lengths)
        bounds = np.cumsum([0, *lengths])
        return linear_attention.scan(inputs, self.upload(bounds), torch.from_numpy(bounds))

    @fast_path("linear_attention")
    def delta_rule_step_(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        return linear_attention.step_(states, inputs)

    @fast_path("paged_cache")
    def kv_cache(self, slots: int, max_tokens: int) -> KVCache:
        return PagedCache(self.device, slots, max_tokens)

    @fast_path("fused_layers")
    def fused(self, function: Callable[..., T], *arguments: object) -> T:
        return run_compiled(function, arguments, usual_rows=8192)

    @fast_path("fused_layers")
    def copy_rotated(
        self, parts: Sequence[Tensor], copies: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: float
    ) -> None:
        turned = (self.fused(rotate_heads, part, cos, sin * direction, None, None, 0, 0.0, 0.0) for part in parts[:2])
        for copy, part in zip(copies, (*turned, parts[2]), strict=True):
            copy.copy_(part)

    @fast_path("softmax")
    def score_(
        self, logits: Tensor, targets: Tensor, temperature: float, leave_gradient: bool
    ) -> tuple[Tensor, Tensor | float]:
        scale = self._number(1 / temperature)
        picked, *normalisers = run_compiled(fused.score, (logits, targets, scale), usual_rows=2048)
        if leave_gradient:
            run_compiled(fused.probabilities_, (logits, *normalisers, scale), usual_rows=2048)
            logits.scatter_(1, targets, picked.expm1().to(logits.dtype))
        return picked[:, 0], 1.0

    @fast_path("draws")
    def draw(self, logits: Tensor, noise: Tensor, temperature: float, block: int) -> tuple[Tensor, Tensor] | None:
        return run_compiled(fused.draw, (logits.contiguous(), noise.contiguous(), temperature, block), usual_rows=128)

    @fast_path("divergences")
    def divergences_(
        self, logits: Sequence[Tensor], vocabulary: int, targets: Tensor, floors: Tensor, temperature: float
    ) -> Tensor:
        sides = (side[:, :vocabulary] for side in logits)
        arguments = *sides, targets[:, None], floors[:, None], self._number(1 / temperature)
        return run_compiled(fused.divergences, arguments, usual_rows=2048)

    @fast_path("nucleus")
    def keep_nucleus_(self, probabilities: Tensor, top_p: float) -> Tensor:
        """Positive floats sort like their bit patterns, so the cutoff is found digit by digit, with no sort."""
        needed = top_p * probabilities.sum(-1, keepdim=True)
        found = torch.zeros_like(needed, dtype=torch.int32)
        for shift in (*range(30 - fused.DIGIT_BITS, 0, -fused.DIGIT_BITS), 0):  # a probability has 30 bits
            arguments = probabilities, found, needed, self._number(1 << shift, torch.int32)
            found = run_compiled(fused.next_digit, arguments, usual_rows=16)
        cutoffs = torch.minimum(found.view(torch.float32), probabilities.amax(-1, keepdim=True))
        probabilities.masked_fill_(probabilities < cutoffs, 0)
        return cutoffs[:, 0]

    def _number(self, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        """A Python number would be compiled in."""
        return torch.full((), value, dtype=dtype, device=self.device)


def _floor_power_of_two(limit: int) -> int:
    return 1 << max(0, limit.bit_length() - 1)


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


BACKEND = CudaBackend
