"""GPT-2, whose products are `Conv1D` modules."""

from rlhf.models.families import Family

FAMILY = Family(
    packs=lambda config: not (config.scale_attn_by_inverse_layer_idx or config.add_cross_attention),
    layers="h",
    attention="attn",
    attention_output="attn.c_proj",
    mlp_inputs=(),
    token_wise=lambda config: (),  # positions are added to the embeddings
    transposed_weights=True,
)
