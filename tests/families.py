"""A tiny random model of each family that people train."""

import kit
import torch
import transformers

_LAYERS = 2
_SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "attention_hidden_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], _LAYERS),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp", "lru_width"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len", "context_length"], 128),
    **dict.fromkeys(["head_dim", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "qk_rope_head_dim", "rotary_dim"], 8),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "linear_num_key_heads"], 2),
    **{"linear_num_value_heads": 4, "sliding_window": 6, "initializer_range": 0.15},
    **{"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1},
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_LATENT = {"num_key_value_heads": 4}
_PER_LAYER = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}

_USUAL = """llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe phi phi3 phimoe gemma gpt2 gpt_neox gptj opt
    bloom falcon starcoder2 stablelm cohere olmo2 olmoe granite granitemoe glm4 glm4_moe smollm3 apertus seed_oss
    ernie4_5 minimax_m2"""

# What each needs beside those sizes.
FAMILIES = {
    **{kind: {} for kind in _USUAL.split()},
    **dict.fromkeys(["gemma2", "gemma3_text", "gpt_oss", "olmo3", "cohere2", "exaone4"], _SLIDING),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _LINEAR),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], _LATENT),
    "gemma4_text": _SLIDING | _PER_LAYER | {"global_head_dim": 16},
    "llama4_text": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 8, "mamba_head_dim": 8}
    | {"n_groups": 1, "ssm_state_size": 8, "chunk_size": 8},
    "mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "falcon_mamba": {},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 6},
    "rwkv": {},
}

_GEMMA_EXPERTS = {"enable_moe_block": True, "top_k_experts": 2, "num_experts": 4, "moe_intermediate_size": 16}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _SLIDING["layer_types"] * 2}

# The families with experts, recurrent layers or unusual attention that are on the fast path, with their options on.
RECENT = {
    "qwen3_moe": ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "granitemoe": ("granitemoe", {"logits_scaling": 0.5, "residual_multiplier": 0.6, "embedding_multiplier": 3.0}),
    "mixtral": ("mixtral", {}),
    "glm4_moe": ("glm4_moe", {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5, "use_qk_norm": True}),
    "gpt_oss": ("gpt_oss", {"max_position_embeddings": 131072}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"layer_types": ["full_attention", "linear_attention"]}),
    "gemma4": ("gemma4_text", _SHARED_KEYS | {"final_logit_softcapping": 2.0}),
    "gemma4 with experts": ("gemma4_text", _GEMMA_EXPERTS | {"attention_k_eq_v": True}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo3": ("olmo3", {}),
}


def config_of(kind, **changes):
    kind_of_config = transformers.CONFIG_MAPPING[kind]
    known = kind_of_config().to_dict()
    return kind_of_config(**{key: value for key, value in _SIZES.items() if key in known} | FAMILIES[kind] | changes)


def make_family(folder, kind, dtype=torch.float32, **changes):
    """Norms, biases and scales are random too, since their usual zeros and ones would hide a mistake."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind, **changes))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif not tensor.any():  # some routers start at zero, where every expert ties
            tensor.normal_(std=0.15)
    model.to(dtype).save_pretrained(folder)
    kit.make_tokenizer().save_pretrained(folder)
    return str(folder)
