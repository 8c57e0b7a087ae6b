"""Decides where a run starts, and refuses to resume with settings that would make the saved state meaningless."""

import logging
from typing import Any

from rlhf.config.layers import flatten
from rlhf.config.rewards import reward_names
from rlhf.config.schema import Config
from rlhf.config.show import public_values
from rlhf.config.trainers import TRAINERS
from rlhf.errors import InputError, Problems
from rlhf.models.io.checkpoint import STATE, Checkpoint, refusing_damaged
from rlhf.reporting.run_folder import RunFolder
from rlhf.training.checkpoints.store import Checkpoints

log = logging.getLogger(__name__)

CHAT_TEMPLATE = "model.chat_template (its text)"
_OTHER_LORA = "model.lora (its other settings)"
_ALWAYS = (
    "seed",
    "model.trainable_layers",
    "model.frozen_layers",
    "model.lora.r",
    "model.lora.alpha",
    "model.lora.target_modules",
    "model.quantize",
)
_FORMAT = ("model.chat_format", "model.template_options", "model.added_tokens", "model.random_init", "optimizer.name")
_RL = ("rl.algorithm", "rl.critic", "sampling.temperature", "train.best_by")
_SUPERVISED = ("train.batch_size", "train.max_tokens", "distill.teacher")
_BEFORE_THEY_WERE_STORED: dict[str, Any] = {
    **dict.fromkeys(["model.quantize", "train.best_by", "the teacher", CHAT_TEMPLATE]),
    **{
        "model.template_options": {},
        "model.image_options": {},
        "model.train_vision": False,
        "dpo.loss": "sigmoid",
        _OTHER_LORA: {},
    },
}


def identity(config: Config, trainer: str) -> dict[str, Any]:
    """The settings that the saved state depends on."""
    values = public_values(config)
    flat = flatten(values) | {"model.template_options": values["model"]["template_options"]}
    settings = {
        key: flat.get(key) for key in (*_ALWAYS, *_FORMAT, *(_RL if TRAINERS[trainer].samples else _SUPERVISED))
    }
    # A reward's code, model or server may move. Its weight may not change: the critic and statistics depend on it.
    rewards: dict[str, Any] = {"rewards (their weights)": [reward.weight for reward in config.trained_rewards]}
    # An evaluation-only reward may be added or removed, but its best scores so far must keep their meaning.
    for reward, name in zip(config.rewards, reward_names(config.rewards), strict=True):
        rewards |= {f"{name} (whether lower is better)": reward.weight < 0} if reward.use == "eval" else {}
    teacher = "a server" if config.distill.is_served else values["distill"]["teacher"]  # a server may move
    rewards["the teacher"] = teacher if config.has_teacher else None
    settings |= {f"model.{key}": values["model"][key] for key in ("image_options", "train_vision")}
    settings[_OTHER_LORA] = config.model.lora.other_settings if config.model.lora else {}
    settings |= {"dpo.loss": config.dpo.loss} if "dpo" in TRAINERS[trainer].settings else {}
    return {"trainer": trainer, **settings, **(rewards if TRAINERS[trainer].samples else {})}


def check_identity(checkpoint: Checkpoint, now: dict[str, Any]) -> None:
    problems = Problems()
    then = _BEFORE_THEY_WERE_STORED | checkpoint.state["identity"]
    for key in (key for key in now if key in then and then[key] != now[key]):
        problems.add(
            f"Cannot resume: `{key}` was {then[key]!r} in {checkpoint.path} and is now {now[key]!r}. Restore it, or "
            "start a new run in another `output_dir`."
        )
    problems.raise_any()


def with_auto_resume(config: Config, digest: str) -> Config:
    """Resumes a run that the same command left unfinished, since starting again would give the same result."""
    folder = RunFolder(config.output_dir)
    if config.overwrite or continues_in_place(config) or not folder.was_left_unfinished(digest):
        return config
    if not Checkpoints(folder.checkpoints).paths():
        return config.model_copy(update={"overwrite": True})
    return config.model_copy(update={"train": config.train.model_copy(update={"resume": True})})


def starting_point(config: Config) -> Checkpoint | None:
    """Returns the checkpoint to resume from. It writes nothing, since the run has yet to pass its checks."""
    resume, folder = config.train.resume, RunFolder(config.output_dir)
    if folder.holds_a_run and not (config.overwrite or continues_in_place(config) or folder.obstacles):
        raise InputError(
            f"{folder.path} holds an earlier run. Continue it with --train.resume true, replace it with "
            "--overwrite true, or choose another --output_dir."
        )
    if not resume:
        return None
    source = folder if resume is True else RunFolder(resume)
    if (source.path / STATE).is_file():
        with refusing_damaged(source.path):
            named = Checkpoint.open(source.path)
            named.verify()
        return named
    checkpoints = Checkpoints(source.checkpoints)
    if found := checkpoints.newest():
        return found
    if checkpoints.paths():
        raise InputError(f"Every checkpoint in {source.checkpoints} is damaged. Start again with --overwrite true.")
    if others := [path for path in sorted(source.checkpoints.glob("[!.]*")) if source.ledger.foreign(path)]:
        raise InputError(
            f"`train.resume` is set, but {source.path} holds no checkpoint under the name that a run gave it. If "
            f"{others[0]} is one, give `--train.resume {others[0]}`."
        )
    has_finished = source.model.exists() and not source.unfinished.exists()
    if resume is not True or not (source.holds_a_run or source.lock.exists()) or has_finished:
        raise InputError(f"`train.resume` is set, but {source.path} holds no checkpoint to resume. Check the path.")
    log.warning("%s stopped before its first checkpoint, so it starts again from the beginning.", source.path)
    return None


def continues_in_place(config: Config) -> bool:
    resume = config.train.resume
    if isinstance(resume, bool):
        return resume
    source, folder = RunFolder(resume).path.resolve(), RunFolder(config.output_dir)
    return any(source.is_relative_to(place.resolve()) for place in (folder.path, folder.checkpoints))
