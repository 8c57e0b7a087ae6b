"""Causal attention over packed sequences, in one call of PyTorch's variable-length flash kernel."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        size = query.shape[2]
        if value.dtype not in HALF or size % 8 or size > 256 or not self._backend.uses("flash_attention"):
            return self._padded(query, key, value, scale, window)
        if self._keys is not None:
            key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        (query_ends, key_ends), (max_queries, max_keys) = self._bounds, self._longest
        query, key, value = (part if part.stride(2) == 1 else part.contiguous() for part in (query, key, value))
        arguments = query, key, value, query_ends, key_ends, max_queries, max_keys
        window_size = (window - 1 if window else -1, 0)
        output = varlen_attn(*arguments, scale=scale, window_size=window_size, **_GROUPED_HEADS)
        assert isinstance(output, Tensor)
        return output

    @functools.cached_property
    def _padded(self) -> PaddedAttention:
        return PaddedAttention(self._rows, self._backend.device)
