"""Migrates configs that earlier releases saved, so that they keep their meaning."""

import copy

from rlhf.config.fields import Json
from rlhf.config.layers import Layer

_FIRST_SECTIONS = {
    "model": "name tokenizer precision weights chat_format added_tokens trainable_layers frozen_layers lora "
    "random_init",
    "sampling": "max_prompt_tokens max_new_tokens min_new_tokens temperature top_p top_k stop",
    "rl": "algorithm group_size iterations rollouts epochs kl_coef kl_target kl_horizon gamma lam clip_range "
    "value_clip_range value_coef whiten_advantages scale_reward reward_std clip_reward no_eos_penalty critic "
    "reference_triton ptx",
    "rm": "score_l2 max_replies",
    "sft": "label_smoothing",
    "dpo": "beta",
    "distill": "teacher alpha_lm alpha_kld alpha_mse temperature",
    "train": "batch_size epochs max_steps max_tokens truncation_side eval_every eval_size checkpoint_every "
    "keep_checkpoints keep_best export resume deepspeed timeout",
    "optimizer": "name lr head_lr betas eps momentum weight_decay max_grad_norm schedule warmup_steps schedule_steps "
    "final_lr_ratio",
    "memory": "decode_rows micro_batch_tokens gradient_checkpointing offload_reference offload_rewards",
    "pipeline": "stages micro_batches",
    "guards": "max_skipped_steps max_kl max_rollbacks",
    "tracking": "wandb tensorboard project entity name group tags",
    "hub": "repo private",
}


def is_complete(values: dict[str, Json]) -> bool:
    """Whether a run saved this config: a run saves every key, while a person writes only some."""
    return all(
        isinstance(values.get(section), dict) and set(keys.split()) <= set(values[section])
        for section, keys in _FIRST_SECTIONS.items()
    )


def migrated(layer: Layer, from_file: bool) -> Layer:
    if not is_complete(layer.values):
        return layer
    values = copy.copy(layer.values)
    if values["distill"]["teacher"]:  # until this key came, a student always learnt on the data's text
        values["distill"] = {"on_policy": False} | values["distill"]
    if {"revision", "template_options"} <= set(values["model"]):
        return Layer(values, layer.origin)
    values["guards"] = copy.copy(values["guards"])
    if values["guards"]["max_kl"] is None:
        values["guards"]["max_kl"] = "auto"
    if from_file:
        values["overwrite"] = False  # it applied to the run that the saved one replaced
    return Layer(values, layer.origin)
