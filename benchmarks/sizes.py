"""Prints the table of docs/scaling.md: what `rlhf check` would estimate for PPO on GPUs. Nothing is measured."""

import torch
from transformers import LlamaConfig

from rlhf.config import load_config
from rlhf.models.weights.precision import Precision
from rlhf.training import costs
from rlhf.training.engines.choice import Sharding
from rlhf.training.model_size import Size

# Layers, width, heads and the MLP's width. All have eight key heads and 128k tokens.
SHAPES = {
    "1B": (16, 2048, 32, 8192),
    "8B": (32, 4096, 32, 14336),
    "32B": (64, 5120, 40, 27648),
    "70B": (80, 8192, 64, 28672),
}
WORK = {
    "sampling": {"max_prompt_tokens": 1024, "max_new_tokens": 1024},
    "rl": {"rollouts": 128},
    "train": {"batch_size": 64},
    "memory": {
        "decode_rows": 16,
        "micro_batch_tokens": 2048,
        "gradient_checkpointing": True,
        "offload_reference": False,
        "offload_rewards": False,
    },
}
LAUNCHERS = {
    "none": {},
    "accelerate_config.yaml": {"sharding": Sharding.GRADIENTS, "offloads_optimizer": True},
    "fsdp2.yaml": {"sharding": Sharding.WEIGHTS, "has_fp32_shards": True},
    "zero3_offload.yaml": {"sharding": Sharding.WEIGHTS, "offloads_optimizer": True},
}
SETTINGS = {"model.lora": {}, "model.quantize": "4bit", "sampling.server": "http://gpu-host:8000"}
ROWS = [
    ("1B", 1, "none", []),
    ("8B", 1, "none", ["model.lora", "model.quantize"]),
    ("8B", 1, "none", ["model.lora"]),
    ("8B", 4, "accelerate_config.yaml", []),
    ("8B", 8, "fsdp2.yaml", []),
    ("32B", 1, "none", ["model.lora", "model.quantize"]),
    ("32B", 16, "fsdp2.yaml", ["sampling.server"]),
    ("70B", 8, "fsdp2.yaml", ["model.lora", "sampling.server"]),
    ("70B", 16, "zero3_offload.yaml", ["sampling.server"]),
    ("70B", 32, "fsdp2.yaml", ["sampling.server"]),
]


def estimate(name, gpus, launcher, keys):
    layers, width, heads, inner = SHAPES[name]
    shape = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }
    model = LlamaConfig(
        **shape, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=name == "1B", dtype=torch.bfloat16
    )
    config = load_config([WORK], {key: SETTINGS[key] for key in keys})
    precision = Precision("bf16", half_weights=gpus > 1, half_attention=gpus == 1)
    setup = costs.Setup(gpus, True, precision, **LAUNCHERS[launcher])
    return costs.estimate_memory(config, Size.of(model, config.model), setup, 2048, samples=True)


if __name__ == "__main__":
    for name, gpus, launcher, keys in ROWS:
        found, named = estimate(name, gpus, launcher, keys), ", ".join(f"`{key}`" for key in keys)
        figures = f"{found.device_peak / costs.GIB:.0f} | {found.host_total / costs.GIB:.0f}"
        print(f"| {name} | {gpus} | {launcher if gpus == 1 else f'`{launcher}`'} | {named} | {figures} |")
