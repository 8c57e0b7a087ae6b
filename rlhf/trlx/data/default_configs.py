"""The configs that trlx scripts start from, with trlx's values."""

from typing import NoReturn

from rlhf.errors import InputError
from rlhf.trlx.data.configs import (
    ModelConfig,
    OptimizerConfig,
    PPOConfig,
    SchedulerConfig,
    SFTConfig,
    TokenizerConfig,
    TrainConfig,
    TRLConfig,
)
from rlhf.trlx.models.modeling_ilql import ILQLConfig

default_ilql_config = ILQLConfig


def default_ppo_config() -> TRLConfig:
    return _default(PPOConfig(), ModelConfig("lvwerra/gpt2-imdb", num_layers_unfrozen=2), TrainConfig(), lr=3e-5)


def default_sft_config() -> TRLConfig:
    train = TrainConfig(total_steps=1000, batch_size=8, trainer="AccelerateSFTTrainer")
    return _default(SFTConfig(), ModelConfig("gpt2"), train, lr=1e-4)


def _default(method: PPOConfig | SFTConfig, model: ModelConfig, train: TrainConfig, lr: float) -> TRLConfig:
    method.gen_kwargs = {"max_new_tokens": 40, "top_k": 0, "top_p": 1.0, "do_sample": True}
    optimizer = OptimizerConfig(kwargs={"lr": lr, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-6})
    scheduler = SchedulerConfig(kwargs={"T_max": 1e12, "eta_min": lr})
    return TRLConfig(method, model, optimizer, scheduler, TokenizerConfig("gpt2"), train)


def __getattr__(name: str) -> NoReturn:
    if name.startswith("default_nemo"):
        raise InputError("NeMo is not supported. Use a Hugging Face model with DeepSpeed.")
    raise AttributeError(name)
