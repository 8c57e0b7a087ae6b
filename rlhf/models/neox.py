"""GPT-NeoX's attention layer for packed sequences, in one copy where `transformers` slices and joins a dozen times."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXAttention

from rlhf.models.native import library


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
        ctx.shape, parts = joined.shape, joined.new_empty(joined.movedim(2, 0).shape).unbind()
        copy_rotated(joined.unbind(2), parts, cos, sin, 1.0)
        return parts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        joined = gradients[0].new_empty(ctx.shape)
        copy_rotated(gradients, joined.unbind(2), cos, sin, -1.0)
        return joined, None, None


def copy_rotated(parts: Sequence[Tensor], copies: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: float) -> None:
    """Of queries, keys and values. Only the start of each query and key turns."""
    tensors, turning = (*parts, *copies, cos, sin), 2 * cos.shape[2]
    if turning <= parts[0].shape[2] and all(library.takes(tensor) and tensor.stride(2) == 1 for tensor in tensors):
        library.call("rotate", *tensors, direction)
        return
    for part, copy in zip(parts, copies, strict=True):
        copy.copy_(part)
    for part, copy in zip(parts[:2], copies[:2], strict=True):
        (first, second), (new_first, new_second) = (heads[..., :turning].chunk(2, -1) for heads in (part, copy))
        new_first.mul_(cos).addcmul_(second, sin, value=-direction)
        new_second.mul_(cos).addcmul_(first, sin, value=direction)


def streamline_neox(model: Any) -> None:
    for module in model.modules():
        if type(module) is GPTNeoXAttention:
            module.__class__ = PackedNeoXAttention
