"""Phi-3 and Phi-4: Llama with joined projections."""

from torch import Tensor
from transformers import PreTrainedConfig

from rlhf.models.families import Family
from rlhf.models.fused_layers import FusedAttention, fuse_layers


class _JoinedAttention(FusedAttention):
    config: PreTrainedConfig

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        heads = self.config.num_attention_heads, *[self.config.num_key_value_heads] * 2
        return self.get_submodule("qkv_proj")(hidden).split([count * self.head_dim for count in heads], -1)


FAMILY = Family(
    mlp_inputs=("mlp.gate_up_proj",),
    token_wise=lambda config: ("self_attn.qkv_proj",),
    streamline=lambda model: fuse_layers(model, lambda _: model.config.sliding_window, _JoinedAttention),
)
