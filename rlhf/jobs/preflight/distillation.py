"""Decides whether a student learns on its own samples. If it does, the run is an RL run with a teacher."""

import logging
from collections.abc import Sized
from contextlib import suppress

from rlhf.config.fields import AUTO
from rlhf.config.objectives import defaults_of
from rlhf.config.schema import RL, Config
from rlhf.data.parsing.records import RULES, has_only_prompts
from rlhf.errors import InputError
from rlhf.jobs.preflight.early_checks import Given, data_sources, resumed_checkpoint

log = logging.getLogger(__name__)


def resolve_distillation(trainer: str, config: Config, given: Given) -> tuple[str, Config]:
    """Returns the trainer that will run, and its config. Calling it again on the result changes nothing."""
    settings = config.distill
    if trainer == "distill" and settings.on_policy == AUTO:
        settings = settings.model_copy(update={"on_policy": _suits_on_policy(config, given)})
        config = config.model_copy(update={"distill": settings})
    if trainer == "distill" and not settings.on_policy and settings.is_served:
        raise InputError("A server grades only the student's own samples. Set `distill.on_policy: true`.")
    if trainer == "rl" and config.rl.algorithm == "distill" and settings.on_policy == AUTO:
        config = config.model_copy(update={"distill": settings.model_copy(update={"on_policy": True})})
    if trainer == "rl" and config.rl.algorithm == "distill" and not config.distill.on_policy:
        raise InputError("`rl.algorithm: distill` learns from a teacher alone, so it needs `distill.on_policy: true`.")
    if trainer not in ("rl", "distill") or not config.has_teacher:
        return trainer, config
    if not settings.teacher:
        raise InputError("No teacher is set. Give `--distill.teacher`: a folder, a Hub id or a vLLM server's address.")
    return "rl", config.model_copy(update={"rl": _rl_settings(config)})


def _suits_on_policy(config: Config, given: Given) -> bool:
    if checkpoint := resumed_checkpoint(config):
        return checkpoint.state["identity"]["trainer"] == "rl"
    if config.distill.is_served or config.has_turns:
        return True
    if given.data is not None and not isinstance(given.data, Sized):
        given.data = list(given.data)  # it is read twice
    found: dict[bool, str] = {}
    for source in (each for each in data_sources("distill", config, given, RULES) if each.spec.use != "eval"):
        with suppress(InputError):  # reading the data reports this along with any other problem
            found.setdefault(has_only_prompts(source.spec, source.rows), source.spec.path)
    if len(found) > 1:
        raise InputError(
            f"{found[False]} has replies, and {found[True]} has none. Set `distill.on_policy`: true to learn on the "
            "student's own replies to all the prompts, or false to learn on the data's text."
        )
    if found:
        why = "the records have no replies" if True in found else "the records have text to learn from"
        log.info("Chose distill.on_policy: %s (%s).", True in found, why)
    return True in found


def _rl_settings(config: Config) -> RL:
    settings, values = config.rl, config.rl.model_dump(exclude_unset=True)
    if not (config.trained_rewards or config.own_rewards) and settings.algorithm != "distill":
        if "algorithm" in values:
            log.warning(
                "No reward trains, so the teacher alone does, in place of `rl.algorithm: %s`.", values["algorithm"]
            )
        implied = defaults_of(settings.algorithm)
        values = {key: value for key, value in values.items() if key not in implied or value != implied[key]}
        values |= {"algorithm": "distill", "resample": 0, "critic": None}
    # A pull towards the starting model would work against the teacher.
    return RL.model_validate(values if settings.kl_target else {"kl_coef": 0.0} | values)
