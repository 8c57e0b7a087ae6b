"""GPT-NeoX, which is Pythia's architecture."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXAttention

from rlhf.backends import backend_for
from rlhf.backends.modules import FunctionCtx, replace_module
from rlhf.models.families import Family
from rlhf.models.layers.layout import Layout, attend


class PackedNeoXAttention(GPTNeoXAttention):
    """Makes one copy where transformers slices and concatenates a dozen times."""

    def forward(
        self, hidden: Tensor, *args: object, layout: Layout | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        if layout is None:
            return super().forward(hidden, *args, **options)
        qkv = self.query_key_value(hidden).view(hidden.shape[1], -1, 3, self.head_size)
        cos, sin = (table[0, :, None, : table.shape[2] // 2] for table in options["position_embeddings"])
        query, key, value = _SplitAndRotate.apply(qkv, cos, sin)
        mixed = attend(self, layout, query, key, value, self.scaling, None)
        return self.dense(mixed.flatten(1)[None]), None


class _SplitAndRotate(torch.autograd.Function):
    """Splits [tokens, heads, 3, head size] into queries, keys and values, and applies RoPE."""

    @staticmethod
    def forward(ctx: FunctionCtx, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.shape, parts = qkv.shape, qkv.new_empty(qkv.movedim(2, 0).shape).unbind()
        backend_for(cos.device).copy_rotated(qkv.unbind(2), parts, cos, sin, 1.0)
        return parts

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        qkv = gradients[0].new_empty(ctx.shape)
        backend_for(cos.device).copy_rotated(gradients, qkv.unbind(2), cos, sin, -1.0)
        return qkv, None, None


def streamline_neox(model: PreTrainedModel) -> None:
    for index, layer in enumerate(model.base_model.layers):
        if type(layer.attention) is GPTNeoXAttention:
            replace_module(layer, "attention", PackedNeoXAttention, layer.attention.config, index)


FAMILY = Family(
    attention="attention",
    attention_output="attention.dense",
    mlp_inputs=("mlp.dense_h_to_4h",),
    mlp_output="mlp.dense_4h_to_h",
    token_wise=lambda config: ("attention.query_key_value", *(["mlp"] if config.use_parallel_residual else [])),
    # Pythia's last attention scores are so large that rounding here causes most of the gradient's total error.
    exact_matmuls=lambda config: (f"layers.{config.num_hidden_layers - 1}.attention.query_key_value",),
    streamline=streamline_neox,
)
