"""Causal attention over packed sequences, in one call of PyTorch's variable-length flash kernel."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from rlhf.backends.attention import PaddedAttention
from rlhf.backends.base import Backend
from rlhf.types import Ints

HALF = (torch.bfloat16, torch.float16)
# The kernel always takes fewer KV heads than query heads. Newer versions of PyTorch want to be asked.
_GROUPED_HEADS: dict[str, Any] = dict.fromkeys({"enable_gqa"} & set(inspect.signature(varlen_attn).parameters), True)


class FlashAttention:
    """Queries a shared prefix only once. Later sequences add just their remaining queries, but read the prefix's keys.

    If there are fewer queries than keys, the kernel aligns the queries with the last keys.
    """

    def __init__(self, rows: Sequence[Ints], backend: Backend) -> None:
        self._rows, self._backend = rows, backend
        # Each distinct sequence ends in a contiguous range of rows that no earlier one has.
        distinct = [own for _, own in sorted({own[-1]: own for own in rows}.items())]
        ends = np.array([[0, *(own[-1] + 1 for own in distinct)], np.cumsum([0, *map(len, distinct)])])
        self._bounds, self._longest = backend.upload(ends, torch.int32).unbind(), np.diff(ends).max(1).tolist()
        self._keys = backend.upload(np.concatenate(distinct)) if ends[1, -1] > ends[0, -1] else None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        size = query.shape[2]
        if value.dtype not in HALF or size % 8 or size > 256 or not self._backend.uses("flash_attention"):
            return self._padded(query, key, value, scale, window, sinks)
        if self._keys is not None:
            key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        query, key, value = (part if part.stride(2) == 1 else part.contiguous() for part in (query, key, value))
        output, log_totals = self._kernel(query, key, value, scale, window)
        if sinks is None:
            return output
        log_totals = log_totals.detach().t()
        if query.requires_grad or key.requires_grad:
            # The kernel gives the log-sums no gradient. The mean score under fixed weights has the same one.
            mean_keys, _ = self._kernel(query.detach(), key.detach(), key, scale, window)
            mean_scores = (query * mean_keys).sum(-1, dtype=torch.float32) * scale
            log_totals = log_totals + (mean_scores - mean_scores.detach())
        return (output * (log_totals - sinks).sigmoid()[..., None]).to(output.dtype)

    def _kernel(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Any:
        """Returns the output, and the log of each softmax's denominator as [heads, tokens]."""
        (query_ends, key_ends), (max_queries, max_keys) = self._bounds, self._longest
        arguments = query, key, value, query_ends, key_ends, max_queries, max_keys
        window_size, both = (window - 1 if window else -1, 0), AuxRequest(lse=True)
        return varlen_attn(*arguments, return_aux=both, scale=scale, window_size=window_size, **_GROUPED_HEADS)

    @functools.cached_property
    def _padded(self) -> PaddedAttention:
        return PaddedAttention(self._rows, self._backend.device)
