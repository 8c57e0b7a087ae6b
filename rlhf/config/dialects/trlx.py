"""Translates trlx's `TRLConfig`. Its sizes are per rank, and its step counts are in batches."""

import logging
import math

from rlhf.config import launcher
from rlhf.config.dialects.translation import Translation
from rlhf.config.fields import Json
from rlhf.config.layers import Merged
from rlhf.errors import InputError

log = logging.getLogger(__name__)

_OWN_KEYS = {
    "train": {
        "seq_length",
        "total_steps",
        "checkpoint_interval",
        "eval_interval",
        "checkpoint_dir",
        "pipeline",
        "trainer",
        "tracker",
    },
    "model": {"model_path", "model_arch_type", "num_layers_unfrozen", "peft_config"},
    "optimizer": {"kwargs"},
    "tokenizer": {"tokenizer_path", "padding_side", "truncation_side"},
    "scheduler": {"name", "kwargs"},
}
_NATIVE_ONLY = {"output_dir", "datasets", "rewards", "sampling", "rl", "seed", "hub", "memory"}
_TRAINERS = {"ppoconfig": "rl", "ppo": "rl", "sftconfig": "sft", "sft": "sft"}


def recognises(values: dict[str, Json]) -> bool:
    sections = {name: keys for name, keys in values.items() if isinstance(keys, dict)}
    own = "method" in sections or any(_OWN_KEYS.get(name, set()) & set(keys) for name, keys in sections.items())
    return own and not _NATIVE_ONLY & set(values)


def translate(foreign: Merged, native: Merged, trainer: str) -> None:
    t = Translation(foreign, native, "trlx")
    names = [t.get("method.name", str, ""), t.get("train.trainer", str, "")]
    for unsupported in ("ILQL", "NeMo", "RFT"):
        if any(unsupported.lower() in name.lower() for name in names):
            raise InputError(f"{t.source('method.name')}: {unsupported} is not offered. Use PPO or SFT.")
    if t.choose("method.name", _TRAINERS, "ppo" if trainer == "rl" else "sft") != trainer:
        t.problems.add(f"{t.source('method.name')} is `{names[0]}`, which `rlhf {trainer}` does not run.")
    if not t.peek("method"):
        raise InputError(
            f"{t.source(next(iter(foreign.values)))} is in trlx's dialect, which needs a `method` section. Complete "
            "it, or use native keys."
        )
    accumulation = launcher.accumulation()
    _run(t)
    _model(t)
    _optimizer(t, accumulation)
    batch, length = t.count("train.batch_size", 32), t.count("train.seq_length", 1024)
    if t.get("train.minibatch_size"):
        t.put("memory.micro_batch_tokens", t.count("train.minibatch_size", 1) * length, "train.minibatch_size")
    _sampling(t, length)
    if trainer == "rl":
        updates, batches = _ppo(t, batch, accumulation)
    else:
        updates, batches = 1, accumulation
        t.put("train.batch_size", batch * accumulation * launcher.ranks(), "train.batch_size")
        t.copy({"train.epochs": "train.epochs", "train.seq_length": "train.max_tokens"})
    for theirs, ours, factor in (
        ("total_steps", "max_steps", updates),
        ("checkpoint_interval", "checkpoint_every", 1),
        ("eval_interval", "eval_every", 1),
    ):
        if t.get(f"train.{theirs}"):
            t.put(f"train.{ours}", math.ceil(t.count(f"train.{theirs}", 1) * factor / batches), f"train.{theirs}")
    t.finish(trainer)


def _run(t: Translation) -> None:
    t.copy(
        {
            "train.checkpoint_dir": "output_dir",
            "train.seed": "seed",
            "train.save_best": "train.keep_best",
            "train.resume_from_checkpoint": "train.resume",
            "train.project_name": "tracking.project",
            "train.entity_name": "tracking.entity",
            "train.group_name": "tracking.group",
            "train.run_name": "tracking.name",
            "train.tags": "tracking.tags",
        }
    )
    if tracker := t.choose("train.tracker", {"wandb": "wandb", "tensorboard": "tensorboard", "none": None}, "none"):
        t.track_with(tracker, "train.tracker")
    t.ignore("train.save_optimizer", "train.rollout_logging_dir", "train.logging_dir", "train.pipeline")
    t.refuse("train.trainer_kwargs")


def _model(t: Translation) -> None:
    t.copy(
        {
            "model.model_path": "model.name",
            "tokenizer.tokenizer_path": "model.tokenizer",
            "tokenizer.truncation_side": "train.truncation_side",
        }
    )
    t.put("model.chat_format", "raw", "model")
    t.choose("model.model_arch_type", {"causal": None, "seq2seq": None}, "causal")  # the model's config says which
    t.ignore("tokenizer.padding_side")
    t.refuse("model.model_extra_configs", "tokenizer.tokenizer_extra_configs")
    unfrozen = t.get("model.num_layers_unfrozen", int, -1)
    if t.peek("model.peft_config"):
        _lora(t)
        return
    t.ignore("model.peft_config")
    if unfrozen >= 0:
        t.put("model.trainable_layers", unfrozen, "model.num_layers_unfrozen")


def _lora(t: Translation) -> None:
    key = "model.peft_config"
    t.choose(f"{key}.peft_type", {"lora": None}, "lora")
    t.put("model.lora", {"r": 8, "alpha": 8, "target_modules": "peft_default"}, key)  # peft's defaults
    names = {"r": "r", "lora_alpha": "alpha", "target_modules": "target_modules"}
    t.copy({f"{key}.{theirs}": f"model.lora.{ours}" for theirs, ours in names.items()})
    t.ignore("task_type", "lora_dropout", "inference_mode", "fan_in_fan_out", "base_model_name_or_path", under=key)
    t.refuse("bias", under=key, harmless=(None, "none"))
    t.refuse("modules_to_save", "use_dora", "use_rslora", under=key)
    t.refuse("layers_to_transform", "rank_pattern", "alpha_pattern", under=key)


def _optimizer(t: Translation, accumulation: int) -> None:
    if not t.peek("optimizer") and not t.peek("scheduler"):
        t.ignore("optimizer", "scheduler")
        return
    name = t.choose("optimizer.name", {name: name for name in ("adamw", "adam", "sgd")}, "adamw")
    lr = t.get("optimizer.kwargs.lr", float, 1e-3)
    torch_defaults = {"name": name, "lr": lr, "betas": [0.9, 0.999], "weight_decay": 0.01 if name == "adamw" else 0.0}
    t.put("optimizer", torch_defaults, "optimizer")
    t.copy(
        {f"optimizer.kwargs.{key}": f"optimizer.{key}" for key in ("lr", "betas", "eps", "weight_decay", "momentum")}
    )
    t.ignore("fused", "foreach", under="optimizer.kwargs")
    t.refuse("amsgrad", "nesterov", "dampening", "maximize", under="optimizer.kwargs")
    shape = t.choose("scheduler.name", {"cosine_annealing": "cosine", "linear": "linear", "none": None}, "none")
    if shape == "cosine":
        steps = t.count("scheduler.kwargs.T_max", 10**12)
        ratio = t.get("scheduler.kwargs.eta_min", float, 0) / (lr or 1)
    elif shape == "linear":
        start = t.get("scheduler.kwargs.start_factor", float, 1 / 3)
        steps = t.count("scheduler.kwargs.total_iters", 5)
        ratio = t.get("scheduler.kwargs.end_factor", float, 1) / (start or 1)
        t.put("optimizer.lr", lr * start, "scheduler.kwargs.start_factor")
    if shape and ratio != 1:
        schedule = {"schedule": shape, "schedule_steps": math.ceil(steps / accumulation), "final_lr_ratio": ratio}
        t.put("optimizer", schedule, "scheduler")


def _sampling(t: Translation, length: int) -> None:
    key = "method.gen_experience_kwargs" if t.peek("method.gen_experience_kwargs") else "method.gen_kwargs"
    t.ignore(*{"method.gen_kwargs", "method.gen_experience_kwargs"} - {key})
    if t.peek(f"{key}.max_length") and not t.peek(f"{key}.max_new_tokens"):
        t.problems.add(f"{t.source(f'{key}.max_length')} is not supported. Give `max_new_tokens`.")
    new_tokens = t.count(f"{key}.max_new_tokens", 40)
    if t.peek(f"{key}.max_new_tokens") and new_tokens >= length:
        t.problems.add(
            f"{t.source('train.seq_length')} ({length}) leaves no room for a prompt before {new_tokens} new tokens."
        )
    t.put("sampling.max_new_tokens", new_tokens, f"{key}.max_new_tokens")
    t.put("sampling.max_prompt_tokens", max(1, length - new_tokens), "train.seq_length")
    t.copy({f"{key}.{name}": f"sampling.{name}" for name in ("min_new_tokens", "temperature", "top_p", "top_k")})
    t.ignore("max_length", "eos_token_id", "pad_token_id", "use_cache", "synced_gpus", under=key)
    t.refuse("do_sample", "num_beams", "num_return_sequences", "repetition_penalty", under=key, harmless=(None, 1))
    t.refuse("min_length", under=key, harmless=(None, -1, 0))


def _ppo(t: Translation, batch: int, accumulation: int) -> tuple[int, int]:
    """Returns the number of optimizer steps, and of trlx batches, per rollout phase."""
    rollouts, epochs, ranks = t.count("method.num_rollouts", 128), t.count("method.ppo_epochs", 4), launcher.ranks()
    per_update = min(batch * accumulation, rollouts)
    if per_update < batch * accumulation:
        log.warning(
            "An update takes all %d rollouts of a rank, since %d would span PPO epochs.", rollouts, batch * accumulation
        )
    t.put("train.batch_size", per_update * ranks, "train.batch_size")
    t.put("rl.rollouts", rollouts * ranks, "method.num_rollouts")
    t.copy(
        {
            "train.epochs": "rl.iterations",
            "method.ppo_epochs": "rl.epochs",
            "method.chunk_size": "memory.decode_rows",
            "method.init_kl_coef": "rl.kl_coef",
            "method.target": "rl.kl_target",
            "method.gamma": "rl.gamma",
            "method.lam": "rl.lam",
            "method.cliprange": "rl.clip_range",
            "method.cliprange_value": "rl.value_clip_range",
            "method.vf_coef": "rl.value_coef",
            "method.ref_std": "rl.reward_std",
        }
    )
    if t.get("method.cliprange_reward"):
        t.copy({"method.cliprange_reward": "rl.clip_reward"})
    # trlx adapts the KL coefficient once per PPO epoch by one rank's batch, and we once per iteration by all rollouts.
    horizon = t.count("method.horizon", 10_000) * rollouts * ranks / (epochs * batch)
    t.put("rl.kl_horizon", max(rollouts * ranks, round(horizon)), "method.horizon")
    scales = {"running": "running", "ref": "fixed"} | dict.fromkeys(["false", "none", "ignored"], "none")
    t.put("rl.scale_reward", t.choose("method.scale_reward", scales, "none"), "method.scale_reward")
    t.ignore("method.ref_mean")
    t.refuse("method.num_value_layers_unfrozen")
    return epochs * math.ceil(rollouts / per_update), epochs * math.ceil(rollouts / batch)
