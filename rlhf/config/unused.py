"""Finds the keys that are set, but that the run will not use."""

import logging
from collections.abc import Iterator

from rlhf.config.catalog import PRESET_FILE
from rlhf.config.datasets import task_of
from rlhf.config.fields import AUTO, Section
from rlhf.config.layers import Merged
from rlhf.config.schema import Config
from rlhf.config.trainers import TRAINERS

log = logging.getLogger(__name__)


def warn_of_unused_keys(config: Config, merged: Merged, trainer: str, samples: bool = False) -> None:
    """Warns only of the user's own keys: a preset serves several trainers, and a translated config warns itself."""
    sources = {key: merged.source(tuple(key.split("."))) for key in unused_keys(config, trainer, samples)}
    if own := [key for key, source in sources.items() if not source.startswith(str(PRESET_FILE)) and "`" not in source]:
        log.warning("These keys have no effect in this run: %s.", ", ".join(own))


def unused_keys(config: Config, trainer: str, samples: bool = False) -> list[str]:
    """Returns the dotted keys that are changed but have no effect. `samples` is set if SFT has a `metric_fn`."""
    rl, optimizer, is_rl = config.rl, config.optimizer, TRAINERS[trainer].samples
    has_critic = is_rl and rl.objective.uses_critic
    is_taught = is_rl and config.has_teacher
    has_tools = bool(config.for_episodes("tools") or config.for_episodes("environment"))
    # Maps keys, or entire sections, to whether this run uses them.
    used = {
        "rewards tools environment agent rl guards.max_kl sampling.sampler train.best_by": is_rl,
        "environment_args": is_rl and bool(config.environment),
        "sampling.max_turns sampling.max_episode_tokens": config.has_turns,
        "sampling.max_observation_tokens sampling.tool_timeout sampling.tool_concurrency": has_tools,
        "sampling.agent_timeout": bool(config.for_episodes("agent")),
        "sampling evaluation memory.decode_rows": is_rl or samples,
        "evaluation.temperature evaluation.top_p evaluation.top_k": not config.evaluation.greedy,
        "sampling.server": is_rl,
        "sampling.server_weights sampling.server_folder": bool(config.sampling.server),
        "sampling.server_timeout": bool(config.vllm_servers),
        "rl.importance_cap": bool(config.sampling.server or rl.staleness),
        "rl.gamma": not rl.objective.uses_groups,
        "rl.lam rl.value_clip_range rl.value_coef rl.whiten_advantages": has_critic,
        "rl.group_size": rl.objective.uses_groups,
        "rl.kl_in": rl.kl_coef > 0,
        "rl.reference_triton": config.uses_reference,
        "rl.clip_range": rl.surrogate == "clipped" or not rl.clip_range_high,
        "rl.kl_horizon": rl.kl_target is not None,
        "rl.reward_std": rl.scale_reward == "fixed",
        "rl.ptx": bool(rl.ptx.datasets),
        "sft": trainer == "sft",
        "rm.score_l2": trainer == "rm",
        "rm.max_replies": TRAINERS[trainer].purpose(config) == "rm",
        "dpo.simpo_gamma": config.dpo.loss == "simpo",
        "dpo": trainer == "dpo",
        "distill": trainer == "distill" or is_taught,
        "distill.alpha_lm distill.alpha_kld distill.alpha_mse distill.temperature": not is_taught,
        "distill.coef": is_taught,
        "distill.api_key_env": config.distill.is_served,
        "distill.temperature": config.distill.alpha_kld > 0,
        "train.epochs": not is_rl,
        "train.max_tokens": not is_rl or bool(rl.ptx.datasets),
        "model.template_options": config.model.chat_format in ("auto", "template"),
        "optimizer.head_lr": has_critic or TRAINERS[trainer].trains_classifier,
        "optimizer.betas optimizer.eps": optimizer.name != "sgd",
        "optimizer.momentum": optimizer.name == "sgd",
        "optimizer.schedule_steps optimizer.final_lr_ratio": optimizer.schedule != "constant",
        "memory.offload_reference": trainer == "distill"
        or (is_taught and not config.distill.is_served)
        or (is_rl and config.uses_reference and not rl.reference_triton),
        "memory.offload_rewards": is_rl and any(reward.kind == "model" for reward in config.rewards),
        "pipeline.micro_batches pipeline.schedule": config.pipeline.stages > 1,
        "tracking.project tracking.entity tracking.name tracking.group tracking.tags": config.tracking.wandb,
    }
    unused = tuple(f"{key}." for keys, is_used in used.items() if not is_used for key in keys.split())
    keys = [key for key in _changed(config) if f"{key}.".startswith(unused)]
    lists = {"rl.ptx.datasets": rl.ptx.datasets} if is_rl else {"datasets": config.datasets}
    return keys + [f"{name}.{n}.{key}" for name, own in lists.items() for n, s in enumerate(own) for key in task_of(s)]


def _changed(section: Section, prefix: str = "") -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), Section):
            yield from _changed(value, f"{prefix}{name}.")
        elif value != field.default and not (value is False and field.default == AUTO):
            yield prefix + name
