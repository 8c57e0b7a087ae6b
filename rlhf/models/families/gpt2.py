"""GPT-2, whose matmuls are `Conv1D` modules."""

from typing import Any

from transformers import PreTrainedModel

from rlhf.models.families import Family


def _streamline(model: PreTrainedModel) -> None:
    # This check looks for padding, of which there is none, and would force a GPU sync at every step.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None


def _shard_heads(attention: Any, ranks: int) -> None:
    attention.split_size //= ranks


FAMILY = Family(
    packs=lambda config: not (config.scale_attn_by_inverse_layer_idx or config.add_cross_attention),
    layers="h",
    attention="attn",
    attention_output="attn.c_proj",
    mlp_inputs=(),
    token_wise=lambda config: (),  # positions are added to the embeddings
    mlp_output="mlp.c_proj",
    fused_projections=lambda config: {"attn.c_attn": [config.hidden_size] * 3},
    share_heads=_shard_heads,
    transposed_weights=True,
    quantizes=False,
    streamline=_streamline,
)
