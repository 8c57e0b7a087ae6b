"""Open-Assistant's config sections. Its RL trainer also reads `ppo_config.yaml`, which is in trlx's dialect."""

import logging
import os
from pathlib import Path

from rlhf.config import launcher
from rlhf.config.dialects import trlx
from rlhf.config.dialects.translation import Translation
from rlhf.config.fields import Json
from rlhf.config.layers import Layer, Merged
from rlhf.config.schema import Config, Dataset
from rlhf.config.yaml_files import read_yaml
from rlhf.errors import InputError, suggest

log = logging.getLogger(__name__)

_NO_EFFECT = """debug log_dir verbose show_dataset_stats fuse_gelu use_flash_attention sort_by_length use_custom_sampler
    random_offset_probability residual_dropout residual_dropout_lima eval_accumulation_steps poly_eps superhot_config
    system_property_dropout system_add_length system_prefix seq2seqmodel is_reward_model logging_steps metrics
    per_device_eval_batch_size val_max_length""".split()  # noqa: SIM905
_UNSUPPORTED = [
    "int8_training",
    "quantization",
    "samples_mixing",
    "use_system_tag",
    "use_system_prefix",
    "per_digit_tokens",
    "superhot",
]
_RL = """batch_size chunk_size num_rollouts total_steps num_eval_prompts triton_host_rm triton_host_sft rank_model
    sft_model sft_config rank_config""".split()  # noqa: SIM905
_SUPERVISED = """model_name learning_rate adam_beta1 adam_beta2 adam_epsilon weight_decay warmup_steps max_grad_norm
    num_train_epochs max_length per_device_train_batch_size gradient_accumulation_steps gradient_checkpointing
    eval_steps save_steps save_strategy save_total_limit freeze_layer label_masking peft_model peft_type
    deepspeed_config loss_fn pooling score_l2_reg max_replies deepspeed""".split()  # noqa: SIM905
_COMMON = "rng_seed datasets_extra cache_dir eval_size dtype log_wandb wandb_entity resume_from_checkpoint".split()  # noqa: SIM905
KEYS = frozenset([*_NO_EFFECT, *_UNSUPPORTED, *_RL, *_SUPERVISED, *_COMMON])
SHARED_KEYS = frozenset(["datasets", "output_dir"])

_DTYPES = {name: name for name in ("fp16", "bf16", "fp32", "auto")}
_DTYPES |= {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_DATASET_OPTIONS = {name: name for name in ("fraction", "size", "val_split", "lang", "top_k")}
_DATASET_OPTIONS |= {"max_val_set": "max_val"}


def recognises(values: dict[str, Json], among_its_kind: bool) -> bool:
    """A section that only names data sets could be in either dialect, so it follows the other sections."""
    if set(values) & (set(Config.model_fields) - SHARED_KEYS):
        return False
    datasets = values.get("datasets")
    items = datasets if isinstance(datasets, list) else []
    named = any(
        isinstance(item, dict) and len(item) == 1 and not set(item) & set(Dataset.model_fields) for item in items
    )
    bare = among_its_kind and any(isinstance(item, str) for item in items)
    return bool(set(values) & KEYS) or named or bare


def translate(foreign: Merged, native: Merged, trainer: str, folder: Path) -> None:
    t = Translation(foreign, native, "Open-Assistant")
    if trainer == "rl":
        _rl(t, folder / "ppo_config.yaml")
    else:
        _supervised(t, trainer)
    t.put("model.chat_format", "open_assistant", "datasets")
    t.copy(
        {
            "rng_seed": "seed",
            "output_dir": "output_dir",
            "wandb_entity": "tracking.entity",
            "resume_from_checkpoint": "train.resume",
        }
    )
    if t.peek("datasets") is not None or t.peek("datasets_extra"):
        items = [(key, item) for key in ("datasets", "datasets_extra") for item in t.get(key, list, [])]
        t.put("datasets", [_dataset(t, key, item) for key, item in items], "datasets")
    if (log_wandb := t.get("log_wandb", bool)) is not None:
        t.track_with("wandb", "log_wandb") if log_wandb else t.put("tracking.wandb", False, "log_wandb")
    t.ignore(*sorted(KEYS | SHARED_KEYS))
    t.finish(trainer)


def _rl(t: Translation, base_file: Path) -> None:
    base = Merged()
    if not base_file.is_file():
        key = next((key for key in t.foreign.values if key in KEYS), "datasets")
        raise InputError(
            f"{t.source(key)} is in Open-Assistant's dialect, whose RL trainer also needs {base_file}. Add that file, "
            "or use the native keys of docs/config.md, such as `optimizer.lr` and `train.batch_size`."
        )
    base.add(Layer(read_yaml(base_file), str(base_file)))
    for path in ("train.batch_size", "train.total_steps", "method.chunk_size", "method.num_rollouts"):
        if t.peek(key := path.partition(".")[2]) is not None:
            base.set(path, t.count(key, 1), t.source(key))
    trlx.translate(base, t.native, "rl")
    t.native.values["model"].pop("tokenizer", None)  # the policy's tokenizer is used, whatever the base file says
    if t.native.values["rl"].pop("kl_target", None):
        log.warning("The KL coefficient is fixed, as it is in effect in Open-Assistant. `rl.kl_target` would adapt it.")

    t.copy({"sft_model": "model.name", "sft_config.model_name": "model.name"})
    t.copy({"eval_size": "train.eval_size", "num_eval_prompts": "train.eval_size"})
    t.copy({"sft_config.freeze_layer": "model.frozen_layers"})
    if (unfrozen := t.get("sft_config.num_layers_unfrozen", int, -1)) >= 0:
        t.put("model.trainable_layers", unfrozen, "sft_config.num_layers_unfrozen")
    t.put("model.precision", _precision(t, "sft_config.dtype" if t.peek("sft_config.dtype") else "dtype"), "dtype")
    if reference := os.environ.get("TRITON_HOST_REF", t.get("triton_host_sft", str)):
        t.put("rl.reference_triton", reference, "triton_host_sft")

    fallback, server = t.get("rank_model", str), os.environ.get("TRITON_HOST_RM", t.get("triton_host_rm", str))
    if name := t.get("rank_config.model_name", str, fallback):
        precision = "fp32" if server else _precision(t, "rank_config.dtype").replace("auto", "fp32")
        reward = {"triton": server, "tokenizer": name} if server else {"model": name, "precision": precision}
        t.put("rewards", [reward | {"append_eos": True}], "rank_config")  # its reward models always get an EOS
    for section in ("sft_config", "rank_config"):
        t.refuse(f"{section}.quantization")
        names = (
            "cache_dir dtype batch_size is_reward_model pooling freeze_layer num_layers_unfrozen residual_dropout "
            "residual_dropout_lima use_flash_attention seq2seqmodel"
        )
        t.ignore(*names.split(), under=section)


def _supervised(t: Translation, trainer: str) -> None:
    t.copy(
        {
            "model_name": "model.name",
            "freeze_layer": "model.frozen_layers",
            "learning_rate": "optimizer.lr",
            "adam_epsilon": "optimizer.eps",
            "weight_decay": "optimizer.weight_decay",
            "warmup_steps": "optimizer.warmup_steps",
            "max_grad_norm": "optimizer.max_grad_norm",
            "num_train_epochs": "train.epochs",
            "max_length": "train.max_tokens",
            "eval_size": "train.eval_size",
            "eval_steps": "train.eval_every",
            "save_steps": "train.checkpoint_every",
            "save_total_limit": "train.keep_checkpoints",
            "gradient_checkpointing": "memory.gradient_checkpointing",
            "score_l2_reg": "rm.score_l2",
            "max_replies": "rm.max_replies",
        }
    )
    t.put("optimizer.betas", [t.get("adam_beta1", float, 0.9), t.get("adam_beta2", float, 0.95)], "adam_beta1")
    t.put("model.precision", _precision(t, "dtype"), "dtype")
    micro = t.count("per_device_train_batch_size", 8)
    batch = micro * t.count("gradient_accumulation_steps", 1) * launcher.ranks()
    t.put("train.batch_size", batch, "per_device_train_batch_size")
    t.put("memory.micro_batch_tokens", micro * t.count("max_length", 512), "per_device_train_batch_size")
    if not t.choose("save_strategy", {"steps": True, "epoch": True, "no": False, "false": False}, "steps"):
        t.put("train.checkpoint_every", 0, "save_strategy")
    elif t.peek("save_strategy") == "epoch":
        log.warning("`save_strategy: epoch` saves every `save_steps` steps here, and at the end.")
    file = launcher.setting("DEEPSPEED_CONFIG_FILE")
    if t.get("deepspeed", bool):
        t.put("train.deepspeed", file := t.get("deepspeed_config", str, "configs/zero_config.json"), "deepspeed_config")
    if not (file and "scheduler" in launcher.read_deepspeed_file(Path(file))):
        t.put("optimizer.schedule", "linear", "warmup_steps")
    if t.get("peft_model", bool):
        t.put("model.lora", t.choose("peft_type", {"lora": {"r": 16, "alpha": 32}}, "lora"), "peft_model")
    loss = "crossentropyloss" if trainer == "sft" else "rmloss"
    t.choose("loss_fn", {loss: None}, loss)
    t.refuse("pooling", harmless=(None, "last"))
    t.refuse("label_masking", harmless=(None, True))
    t.refuse(*_UNSUPPORTED)


def _precision(t: Translation, key: str) -> str:
    name = t.choose(key, _DTYPES, "auto")
    if name == "fp16" and not launcher.device_prefers_half():
        log.warning("%s is fp16, which does not suit a CPU, so the precision is chosen automatically.", t.source(key))
        return "auto"
    return name


def _dataset(t: Translation, key: str, item: Json) -> dict[str, Json]:
    name, options = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, {})
    if not isinstance(name, str) or not isinstance(options, dict | None):
        raise InputError(f"{t.source(key)}: each data set is `- name` or `- name: {{options}}`, not {item!r}.")
    options = {option: value for option, value in (options or {}).items() if value is not None}
    source = {"path": name}
    if name == "oasst_export":
        file, repo = options.pop("input_file_path", None), options.pop("hf_dataset_name", "OpenAssistant/oasst1")
        source = {"path": repo, "split": "train+validation"}  # Open-Assistant pools them, then holds out `val_split`
        if file:
            source = {"path": str(Path(t.get("cache_dir", str, "."), str(file)))}
    elif "/" not in name and not Path(name).exists():
        t.problems.add(
            f"{t.source(key)}: there is no built-in data set `{name}`. Give its Hub id or its file in place of the "
            "name, as in `- tatsu-lab/alpaca: {val_split: 0.05}`; the layout is recognised."
        )
        return {}
    for option in options.keys() - _DATASET_OPTIONS.keys():
        t.problems.add(f"{t.source(key)}: `{name}` has no option `{option}`. {suggest(option, _DATASET_OPTIONS)}")
    return {**source, "val_split": 0.2} | {
        ours: options[theirs] for theirs, ours in _DATASET_OPTIONS.items() if theirs in options
    }
