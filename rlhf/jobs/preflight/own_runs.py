"""Distinguishes this user's runs from downloaded ones, whose stored config may name any code or server.

Anything inside a run folder can be forged, so each run leaves a marker file in the user's home. The marker's name is
a digest of the run's id and of the code and servers that its config names.
"""

import hashlib
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path

from reward_models import rules
from rlhf.config.paths import code_references
from rlhf.config.schema import Config
from rlhf.config.show import public_values
from rlhf.config.stack import ConfigSource, stack
from rlhf.config.validation import validate
from rlhf.errors import InputError, excerpt
from rlhf.models.io.checkpoint import STATE, Checkpoint, Damaged, checkpoint_at, checkpoints_in
from rlhf.reporting.run_folder import RunFolder


def mark_own_run(run_id: str, config: Config) -> None:
    with suppress(OSError, RuntimeError):  # without a writable home, later commands ask for --configs
        (marker := _marker_path(run_id, config)).parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def trusted_config(model: str) -> ConfigSource | None:
    """Returns the config that the model's run stored, if any. Raises if it names code or servers and is not trusted."""
    path = RunFolder(model).path
    run = RunFolder(path.absolute().parent if path.name == "model" and path.is_dir() else path)
    if not (checkpoint := checkpoint_at(path)) and not run.config.is_file():
        return None
    source, file = (checkpoint.config_source, checkpoint.path / STATE) if checkpoint else (run.config, run.config)
    run_id = checkpoint.state["reporter"]["run_id"] if checkpoint else run.read_run_id()
    run = RunFolder(checkpoint.run) if checkpoint else run
    config = validate(stack([source], {}, None, "rl", needs_secrets=False))
    names = [reference for reference in code_references(config) if not _is_builtin_rule(reference)]
    names += [reward.address for reward in config.rewards if reward.address]
    names += [shlex.join(command) for command in _commands(config)]
    is_owner = os.name != "posix" or file.stat().st_uid == os.getuid()
    if names and not (is_owner and (_marker_path(run_id, config).exists() or _has_not_moved(run, config))):
        raise InputError(
            f"{model} is not known to be from a run that you made on this machine, and its config would run or call "
            f"{excerpt(', '.join(dict.fromkeys(names)), 400)}. Pass --configs: a config of your own, "
            f"or {run.config} if you trust it."
        )
    return source


def _marker_path(run_id: str, config: Config) -> Path:
    values = public_values(config)
    rewards = [
        [reward.address and stored[reward.kind], stored.get("api_key_env"), stored.get("args")]
        for reward, stored in zip(config.rewards, values["rewards"], strict=True)
    ]
    named = [run_id, code_references(config), rewards, values["environment_args"]]
    named += [*_commands(config), *filter(None, (spec["environment_args"] for spec in values["datasets"]))]
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "rlhf/runs" / hashlib.sha256(json.dumps(named, sort_keys=True, default=str).encode()).hexdigest()


def _commands(config: Config) -> list[list[str]]:
    values = public_values(config)
    agents = (holder["agent"] for holder in (values, *values["datasets"]))
    return [agent["command"] for agent in agents if isinstance(agent, dict)]


def _is_builtin_rule(reference: str) -> bool:
    module, _, name = reference.rpartition(":")
    return module == rules.__name__ == getattr(vars(rules).get(name), "__module__", None)


def _has_not_moved(run: RunFolder, config: Config) -> bool:
    """Release 0.1 left no marker, so its runs count as the user's while they are where they were written."""
    for path in checkpoints_in(run.checkpoints):
        with suppress(Damaged):
            state = Checkpoint.open(path).state
            written = Path(state.get("directory", ""), os.path.expanduser(config.output_dir))
            return state["version"].startswith("0.1.") and written == run.path.resolve()
    return False
