"""Reads a checkpoint: its state, its tensors, and the config of the run that wrote it."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from rlhf.config.schema import Config
from rlhf.config.secrets import without_secrets
from rlhf.config.stack import ConfigSource, stack
from rlhf.config.validation import validate
from rlhf.errors import InputError, brief
from rlhf.files import file_checksum
from rlhf.resources import lack_of_descriptors

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2  # a tensor may span several files; format 1 is the same, but no tensor does
CHECKPOINT_NAME = re.compile(r"\d{6}|[1-9]\d{6,}", re.ASCII)
STATE = "state.json"
UNFINISHED = ".unfinished"  # in a run folder, until the run has exported its model
SCORE = "merit"  # the key under which an evaluation's score is stored


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / STATE).read_text(encoding="utf-8"))
            version, checksum = state["format"], state.pop("checksum", None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            if lack_of_descriptors(error):
                raise
            raise Damaged(f"its {STATE} is unreadable ({brief(error)})") from None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has checkpoint format {version}, but this version reads up to {FORMAT}. Upgrade.")
        if checksum != state_checksum(state):
            raise Damaged(f"its {STATE} does not match its checksum")
        return cls(path, state)

    @property
    def round(self) -> int:
        return self.state["progress"]["round"]

    @property
    def eval_score(self) -> float | None:
        return self.state[SCORE]

    @property
    def eval_scores(self) -> list[float | None]:
        """The score of each example. Release 0.1 did not store them."""
        return self.state["progress"].get("eval_scores", [])

    @property
    def data_rules(self) -> int:
        """The version of the rules by which its run reads and splits data."""
        return self.state.get("data_rules", 1)

    @property
    def has_linear_critic(self) -> bool:
        """Release 0.1's value head was one linear layer."""
        stored = self.state["tensors"]
        return "weight/critic.score.weight" in stored and "weight/critic.token.weight" not in stored

    @property
    def stored_config(self) -> Config | None:
        """The config as its run had it, or None for a format 1 checkpoint that was moved out of its run."""
        if "config" not in self.state and not (self.run / "config.yaml").is_file():
            return None
        return validate(stack([self.config_source], {}, None, "rl", needs_secrets=False))

    @property
    def evaluation(self) -> dict[str, Any]:
        """The stored settings that its score depends on. Release 0.1 left the rewards out of them."""
        # It also stored null for a limit that is now derived and stored.
        settings = {key: value for key, value in self.state.get("evaluation", {}).items() if value is not None}
        if "rewards" in settings or "config" not in self.state or self.state["identity"]["trainer"] != "rl":
            return settings
        return settings | {"rewards": rewards_digest(self.state["config"])}

    def fast_paths(self, default: list[str]) -> list[str]:
        """Returns the fast paths that its run used. Release 0.1 called `matmuls` `products`."""
        return ["matmuls" if name == "products" else name for name in self.state.get("fast_paths", default)]

    def scored_under(self, settings: dict[str, Any] | None) -> bool:
        own = self.evaluation
        return all(own.get(key, value) == value for key, value in (settings or {}).items())

    def verify(self) -> None:
        for name, checksum in self.state["files"].items():
            if not (self.path / name).is_file() or file_checksum(self.path / name) != checksum:
                raise Damaged(f"{name} is missing or does not match its checksum")

    def tensor(self, name: str) -> "Tensor":
        if name not in self.state["tensors"]:
            raise InputError(
                f"{self.path} has no `{name}`, so it comes from a different model or different `model` settings."
            )
        if isinstance(place := self.state["tensors"][name], str):
            return self._read(place, name)
        import torch

        return torch.cat([self._read(file, name) for file in place["files"]]).view(place["shape"])

    def shape(self, name: str) -> list[int]:
        if not isinstance(place := self.state["tensors"][name], str):
            return place["shape"]
        with safe_open(self.path / place, "pt") as file:
            return file.get_slice(name).get_shape()

    def _read(self, file: str, name: str) -> "Tensor":
        with safe_open(self.path / file, "pt") as opened:
            return opened.get_tensor(name)

    @property
    def run(self) -> Path:
        """The folder of its run, unless it was moved out."""
        return Path(os.path.abspath(self.path)).parent.parent

    @property
    def config_source(self) -> ConfigSource:
        """Its own copy of the config, or else its run's."""
        if "config" not in self.state and not (self.run / "config.yaml").is_file():
            raise InputError(
                f"{self.path} does not say which model it was trained from. Put it back in its run's `checkpoints` "
                "folder, which has the config.yaml beside it."
            )
        return self.state.get("config") or self.run / "config.yaml"

    def config(self, base: str | None = None) -> Config:
        """Returns its config with the model paths resolved. `base` replaces the model that the run started from."""
        # These settings shaped the weights, so they override any later edits to config.yaml.
        fixed = {
            key: value
            for key, value in self.state["identity"].items()
            if key.startswith(("seed", "model.lora.", "model.added_tokens", "model.random_init")) and value is not None
        }
        config = validate(stack([self.config_source], fixed, None, "rl", needs_secrets=False))
        name, tokenizer = config.model_name, config.model.tokenizer
        located = {"name": base or self.locate(name, config), "tokenizer": tokenizer and self.locate(tokenizer, config)}
        return config.model_copy(update={"model": config.model.model_copy(update=located)})

    def locate(self, name: str, config: Config) -> str:
        """A path in the config is relative to where the run was started, and that folder may have moved with it."""
        inside = Path(config.output_dir).parts
        around = self.run.parents[len(inside) - 1] if inside and self.run.parts[-len(inside) :] == inside else None
        places = (Path(folder, name) for folder in (around, self.state.get("directory")) if folder)
        return next((str(place) for place in places if place.exists()), name)


def checkpoint_at(name: str | Path) -> Checkpoint | None:
    """Returns None if the folder is not a checkpoint."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path / "config.json") or not any(path.glob("tensors-*.safetensors")):
        return None
    with refusing_damaged(path):
        return Checkpoint.open(path)


@contextmanager
def refusing_damaged(path: Path) -> Iterator[None]:
    """For a checkpoint that the user named, so that no other can take its place."""
    try:
        yield
    except Damaged as cause:
        raise InputError(f"The checkpoint {path} is damaged: {cause}. Name another.") from None


def checkpoints_in(folder: Path) -> list[Path]:
    """Lists the checkpoint folders, newest first."""
    numbered = (path for path in folder.glob("*") if CHECKPOINT_NAME.fullmatch(path.name))
    return sorted(numbered, key=lambda path: -int(path.name))


def outdated_model_notice(run: Path) -> str | None:
    """A run that was resumed or overwritten keeps its earlier model until it ends again."""
    numbered, is_outdated = checkpoints_in(run / "checkpoints"), (run / UNFINISHED).exists()
    with suppress(Damaged):  # release 0.1 leaves no mark
        is_outdated |= bool(numbered) and not Checkpoint.open(numbered[0]).state["progress"].get("has_ended", True)
    if not is_outdated:
        return None
    newer = f" For the newer weights name {numbered[0]}." if numbered else ""
    return f"{run} has trained on since it exported its model, and has not finished.{newer}"


def rewards_digest(config: dict[str, Any]) -> int:
    """Digests the settings that define the rewards, but not where a reward's code, model or server is located."""

    def name(source: str | None) -> str:
        path = Path((source or "").rpartition(":")[2])
        return path.parent.name if path.name == "model" else path.name

    def own_rewards(holder: dict[str, Any]) -> list[list[Any]]:
        environment = [name(holder.get("environment")), holder.get("environment_args") or {}]
        if isinstance(agent := holder.get("agent"), dict):
            return [environment, [Path(word).name for word in agent["command"]]]
        return [environment, [name(agent)]] if agent else [environment]

    config = without_secrets(config)  # an earlier release redacted less
    described = own_rewards(config)
    for spec in config.get("datasets", ()):
        if any(spec.get(key) is not None for key in ("rewards", "environment", "agent")):
            described += [[spec["rewards"]], *own_rewards(spec)]
    for reward in config["rewards"]:
        if reward.get("use", "train") == "train":
            settings = ("args", "label", "output", "input", "revision", "judge_model", "rubric", "reference")
            if not reward.keys() & {"function", "model", "judge", "triton"}:  # a newer kind, whose keys all count
                described.append([reward])
                continue
            reward = {"args": {}, "output": "auto", "input": "sample"} | reward  # release 0.1 stored these for any kind
            described.append([name(reward.get("function") or reward.get("model")), *map(reward.get, settings)])
    return zlib.crc32(json.dumps(described, sort_keys=True).encode())


def state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
