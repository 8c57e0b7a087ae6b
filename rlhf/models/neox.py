"""GPT-NeoX's attention layer for packed sequences, in one copy where `transformers` slices and joins a dozen times."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXAttention


class PackedNeoXAttention(GPTNeoXAttention):
    def forward(self, hidden: Tensor, *arguments: Any, layout: Any = None, **options: Any) -> Any:
        if layout is None:
            return super().forward(hidden, *arguments, **options)
        joined = self.query_key_value(hidden).view(hidden.shape[1], -1, 3, self.head_size)
        cos, sin = (table[0, :, None, : table.shape[2] // 2] for table in options["position_embeddings"])
        mixed = layout.attend(self.layer_idx, *_SplitAndRotate.apply(joined, cos, sin), self.scaling)
        return self.dense(mixed.flatten(1)[None]), None


class _SplitAndRotate(torch.autograd.Function):
    """[tokens, heads, 3, head size] -> the queries, the keys and the values."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        parts = joined.movedim(2, 0).clone(memory_format=torch.contiguous_format)
        _rotate_(parts[:2], cos, sin)
        return parts.unbind()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        joined = torch.stack(gradients, 2)
        _rotate_(joined.movedim(2, 0)[:2], cos, -sin)
        return joined, None, None


def _rotate_(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Only the start of each head turns."""
    first, second = heads[..., : 2 * cos.shape[-1]].chunk(2, -1)
    turned = (first * cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).addcmul_(first, sin)
    first.copy_(turned)


def streamline_neox(model: Any) -> None:
    for module in model.modules():
        if type(module) is GPTNeoXAttention:
            module.__class__ = PackedNeoXAttention
