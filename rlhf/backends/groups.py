"""Rows that are sorted into groups, as a mixture of experts sorts its tokens by expert."""

from functools import cached_property

import torch
from torch import Tensor


class Groups:
    """Each token gives one row to each of its groups. Only `spans` waits for the device."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        """`chosen` is [tokens, groups of a token]."""
        self.tokens, self.count = len(chosen), count
        self.ids, self.order = chosen.flatten().sort(stable=True)  # each row's group, and its place in `chosen`
        self.ends = torch.searchsorted(self.ids, torch.arange(count, device=chosen.device), right=True, out_int32=True)
        self._sources, self._places = self.order // chosen.shape[1], self.order.argsort()

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """Each group that has rows, with those rows."""
        ends = self.ends.tolist()
        return [(group, rows) for group, rows in enumerate(map(slice, [0, *ends], ends)) if rows.stop > rows.start]

    @cached_property
    def padded_rows(self) -> Tensor:
        """Each row's place if every group had room for all the tokens."""
        return self.ids * self.tokens + self._sources

    def spread(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self._sources)

    def summed(self, rows: Tensor) -> Tensor:
        """Adds up each token's rows in fp32. Unlike `index_add_`, it does so in a fixed order on a GPU too."""
        return rows.index_select(0, self._places).unflatten(0, (self.tokens, -1)).sum(1, dtype=torch.float32)


def suits_grouped_mm(*operands: Tensor) -> bool:
    """PyTorch's grouped matmul needs each operand's rows or columns to be contiguous, and aligned to 16 bytes."""
    return all(
        min(each.stride()[-2:]) == 1
        and not (each.data_ptr() % 16 or max(each.stride()[-2:]) * each.element_size() % 16)
        and min(each.shape[-2:]) > 1
        for each in operands
    )
