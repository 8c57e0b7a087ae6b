"""`TRLConfig` and its sections. The values are validated later, when they are converted to our config."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from rlhf.config.layers import flatten
from rlhf.config.yaml_files import read_yaml
from rlhf.errors import InputError, suggest
from rlhf.types import Json


@dataclass
class _Section:
    @classmethod
    def from_dict(cls, values: Mapping[str, Json]) -> Self:
        known = [item.name for item in fields(cls)]
        for key in values.keys() - known:
            raise InputError(f"{cls.__name__} has no key `{key}`. {suggest(key, known)}")
        return cls(**copy.deepcopy(dict(values)))


@dataclass
class TrainConfig(_Section):
    total_steps: int = 10_000
    seq_length: int = 1024
    epochs: int = 100
    batch_size: int = 32
    checkpoint_interval: int = 10_000
    eval_interval: int = 100
    pipeline: str = "PromptPipeline"
    trainer: str = "AcceleratePPOTrainer"
    trainer_kwargs: dict[str, Json] = field(default_factory=dict)
    project_name: str = "trlx"
    run_name: str | None = None
    entity_name: str | None = None
    group_name: str | None = None
    checkpoint_dir: str = "ckpts"
    rollout_logging_dir: str | None = None
    save_best: bool = True
    save_optimizer: bool = True
    resume_from_checkpoint: str | None = None
    tracker: str | None = "wandb"
    logging_dir: str | None = None
    tags: list[str] = field(default_factory=list)
    seed: int = 1000
    minibatch_size: int | None = None


@dataclass
class ModelConfig(_Section):
    model_path: Json = None  # a name, or a `PretrainedConfig` for random weights
    model_arch_type: str = "causal"
    num_layers_unfrozen: int = -1
    peft_config: Json = None
    model_extra_configs: dict[str, Json] = field(default_factory=dict)


@dataclass
class TokenizerConfig(_Section):
    tokenizer_path: str | None = None
    padding_side: str = "left"
    truncation_side: str = "right"
    tokenizer_extra_configs: dict[str, Json] = field(default_factory=dict)


@dataclass
class OptimizerConfig(_Section):
    name: str = "adamw"
    kwargs: dict[str, Json] = field(default_factory=dict)


@dataclass
class SchedulerConfig(_Section):
    name: str = "cosine_annealing"
    kwargs: dict[str, Json] = field(default_factory=dict)


@dataclass
class PPOConfig(_Section):
    name: str = "PPOConfig"
    ppo_epochs: int = 4
    num_rollouts: int = 128
    chunk_size: int = 128
    init_kl_coef: float = 0.001
    target: float | None = None
    horizon: int = 10_000
    gamma: float = 1
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 1
    scale_reward: str | bool | None = "ignored"
    ref_mean: float | None = None
    ref_std: float | None = None
    cliprange_reward: float | None = 10
    gen_kwargs: dict[str, Json] = field(default_factory=dict)
    gen_experience_kwargs: dict[str, Json] | None = None
    num_value_layers_unfrozen: int = 0


@dataclass
class SFTConfig(_Section):
    name: str = "SFTConfig"
    gen_kwargs: dict[str, Json] = field(default_factory=dict)


@dataclass
class TRLConfig:
    method: PPOConfig | SFTConfig
    model: ModelConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    tokenizer: TokenizerConfig
    train: TrainConfig

    @classmethod
    def load_yaml(cls, yml_fp: str | Path) -> Self:
        return cls.from_dict(read_yaml(Path(yml_fp)))

    @classmethod
    def from_dict(cls, config: Mapping[str, Json]) -> Self:
        name = str(config.get("method", {}).get("name", "PPOConfig"))
        method = {"ppo": PPOConfig, "sft": SFTConfig}.get(name.lower().removesuffix("config"))
        if not method:
            raise InputError(f"The method `{name}` is not supported. Use PPOConfig or SFTConfig.")
        parts: dict[str, Json] = {item.name: item.type for item in fields(TRLConfig)} | {"method": method}
        for key in config.keys() - parts.keys():
            raise InputError(f"TRLConfig has no section `{key}`. {suggest(key, parts)}")
        return cls(**{key: part.from_dict(config.get(key) or {}) for key, part in parts.items()})

    def to_dict(self) -> dict[str, Json]:
        # Whatever a script assigned is kept, so that a mistyped attribute is an error and is not ignored.
        return {item.name: copy.deepcopy(vars(getattr(self, item.name))) for item in fields(self)}

    def evolve(self, **changes: Json) -> Self:
        return self.update(self, changes)

    @classmethod
    def update(cls, baseconfig: "TRLConfig | Mapping[str, Json]", config: Mapping[str, Json]) -> Self:
        """A copy with changes, given nested or by dotted keys."""
        values = baseconfig.to_dict() if isinstance(baseconfig, TRLConfig) else copy.deepcopy(dict(baseconfig))
        for key, value in flatten(dict(config)).items():
            *outer, last = key.split(".")
            parent = values
            for name in outer:
                parent[name] = parent.get(name) or {}
                parent = parent[name]
            if value != {} or last not in parent:
                parent[last] = value
        return cls.from_dict(values)
