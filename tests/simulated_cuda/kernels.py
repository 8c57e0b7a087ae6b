"""Stand-ins for kernels that only a GPU has. Each refuses what the real one refuses, and is one launch."""

import functools
import inspect
import sys
import types
import weakref
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import varlen
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from rlhf.backends import cuda
from rlhf.backends.cuda import compiled, linear_attention, paged_cache
from simulated_cuda import device

_HALF = (torch.bfloat16, torch.float16)


def _on_the_host(kernel):
    @functools.wraps(kernel)
    def run(*args, **kwargs):
        with mock.patch.object(Tensor, "device", torch._C.TensorBase.device):
            return kernel(*args, **kwargs)

    return run


def _sequences(query, key, value, for_queries, for_keys, most_queries, most_keys, scale, window):
    """For each: its queries' rows, its keys' rows, and the scores [heads, queries, keys]."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in _HALF
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and {t.stride(2) for t in (query, key, value)} == {1}
    assert for_queries.dtype == for_keys.dtype == torch.int32 and for_queries.is_contiguous()
    starts, firsts = (torch._C.TensorBase.tolist(bounds) for bounds in (for_queries, for_keys))
    assert (starts[0], starts[-1], firsts[0], firsts[-1]) == (0, len(query), 0, len(key))
    for own, seen in zip(map(slice, starts, starts[1:]), map(slice, firsts, firsts[1:]), strict=True):
        scores = _by_head(query[own], query) @ _by_head(key[seen], query).mT * scale
        count, length = scores.shape[1:]
        assert 0 < count <= most_queries and length <= most_keys
        behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
        left, right = (length if side < 0 else side for side in window)
        yield own, seen, scores.masked_fill((behind > left) | (-behind > right), -torch.inf)


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


@varlen._varlen_attn.register_kernel("cpu")
def _flash(query, key, value, starts, firsts, most_queries, most_keys, causal, scale, window, *_):
    output, log_totals = torch.empty_like(query), torch.zeros(query.shape[1], len(query))
    for own, seen, scores in _sequences(query, key, value, starts, firsts, most_queries, most_keys, scale, window):
        output[own] = (scores.softmax(-1) @ _by_head(value[seen], query)).transpose(0, 1)
        log_totals[:, own] = scores.logsumexp(-1)
    return output, log_totals, torch.zeros(2, dtype=torch.uint64)


@varlen._varlen_attn_backward.register_kernel("cpu")
def _flash_backward(upstream, query, key, value, _, __, starts, firsts, most_queries, most_keys, *rest):
    for_query, for_key, for_value = map(torch.empty_like, (query, key, value))
    scale, window = rest[2:]
    for own, seen, scores in _sequences(query, key, value, starts, firsts, most_queries, most_keys, scale, window):
        weights, for_output = scores.softmax(-1), _by_head(upstream[own], query)
        for_weights = for_output @ _by_head(value[seen], query).mT
        for_scores = weights * (for_weights - (for_weights * weights).sum(-1, keepdim=True)) * scale
        for_query[own] = (for_scores @ _by_head(key[seen], query)).transpose(0, 1)
        for target, each in (
            (for_key, for_scores.mT @ _by_head(query[own], query)),
            (for_value, weights.mT @ for_output),
        ):
            target[seen] = each.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return for_query, for_key, for_value


_pools = weakref.WeakValueDictionary()


def _addresses_of(pool, real=paged_cache.addresses_of):
    _pools[(addresses := real(pool))[0]] = pool
    return addresses


@torch.library.custom_op("simulated_cuda::paged_attention", mutates_args=[])
def _paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    if (pool := _pools.get(int(addresses[0]))) is None:
        raise device.DeviceFault("the attention kernel reads a cache that was freed")
    table = table[:, : int(positions.max()) // paged_cache.PAGE + 1]
    table = table.where(torch.arange(table.shape[1]) <= positions[:, None] // paged_cache.PAGE, table[:, :1])
    attend = _on_the_host(paged_cache.attend_by_gathering)
    return attend(query, key, value, pool, table, positions, scale, window, sinks).clone()


def _matmul(left, right, out_dtype):
    assert left.dtype == right.dtype and left.dtype in _HALF and out_dtype == torch.float32
    return left.float() @ right.float()


_aten = torch.library.Library("aten", "IMPL")
_aten.impl("mm.dtype", _matmul, "CPU")
_aten.impl("mm.dtype_out", lambda *factors, out: out.copy_(_matmul(*factors)), "CPU")
_aten.impl("addmm.dtype_out", lambda total, *factors, out: out.copy_(total + _matmul(*factors)), "CPU")


def _grouped_mm(left, right, *, offs, real=F.grouped_mm):
    """For any other dtype than bf16, a GPU reads the offsets on the host."""
    assert left.dtype == right.dtype == torch.bfloat16 or not device.on_gpu(left)
    return real(left, right, offs=offs)


def _by_twin(twin, query, key, value, **options):
    """transformers' own functions in plain PyTorch, which take the arguments of flash-linear-attention's."""
    query, key = (part.repeat_interleave(value.shape[2] // key.shape[2], 2) for part in (query, key))
    return inspect.unwrap(twin)(query, key, value, **options)


def _chunked_delta_rule(query, key, value, *, g, beta, cu_seqlens, cu_seqlens_cpu, **options):
    assert len(query) == 1 and value.dtype in _HALF and device.on_gpu(cu_seqlens)

    def chunk_gated_delta_rule(*inputs):
        sequences = zip(*(each.split(cu_seqlens_cpu.diff().tolist(), 1) for each in inputs), strict=True)
        found = [_by_twin(qwen.torch_chunk_gated_delta_rule, *p[:3], g=p[3], beta=p[4], **options) for p in sequences]
        return torch.cat([output for output, _ in found], 1), torch.cat([state for _, state in found])

    return _OneKernel.apply(chunk_gated_delta_rule, query, key, value, g, beta)


def _recurrent_delta_rule(*inputs, **options):
    def fused_recurrent_gated_delta_rule(*inputs):
        return _by_twin(qwen.torch_recurrent_gated_delta_rule, *inputs, **options)

    return device.as_one_kernel(fused_recurrent_gated_delta_rule, *inputs)


class _OneKernel(torch.autograd.Function):
    """Saves only its inputs. Only its first output has a gradient."""

    @staticmethod
    def forward(ctx, function, *inputs):
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return device.as_one_kernel(function, *inputs)

    @staticmethod
    def backward(ctx, upstream, _):
        @torch.enable_grad()
        def backward(*inputs):
            return torch.autograd.grad(ctx.function(*inputs)[0], inputs, upstream)

        return None, *device.as_one_kernel(backward, *(each.detach().requires_grad_() for each in ctx.saved_tensors))


FLA = types.SimpleNamespace(
    chunk_gated_delta_rule=_chunked_delta_rule, fused_recurrent_gated_delta_rule=_recurrent_delta_rule
)


def _compile(function=None, real=torch.compile, **options):
    """The compiler would see through the simulation, so our functions run as written, and count as one kernel."""
    if not sys._getframe(1).f_globals["__name__"].startswith("rlhf."):
        return real(function, **options)
    return functools.partial(device.as_one_kernel, function)


PATCHES = {
    compiled: {"_variants": {}},
    cuda: {"_has_triton": lambda: True},
    paged_cache: {"attend_by_kernel": _paged_attention, "addresses_of": _addresses_of},
    F: {"grouped_mm": _grouped_mm},
    linear_attention: {"is_installed": lambda: True, "kernels": lambda: FLA},
    torch: {"compile": _compile},
}
