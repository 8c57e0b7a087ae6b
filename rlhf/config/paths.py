"""Makes a config's local paths absolute at the start, since the user's code may change the working directory."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rlhf.config.schema import VERIFIERS, Config
from rlhf.config.secrets import leaves

_PATHS = {
    "output_dir",
    "model.name",
    "model.tokenizer",
    "model.chat_template",
    "datasets.path",
    "rewards.model",
    "rewards.tokenizer",
    "sampling.server_folder",
    "rl.critic",
    "rl.ptx.datasets.path",
    "distill.teacher",
    "train.resume",
    "train.deepspeed",
}
_CODE = {
    *("rewards.function", "tools", "environment", "agent"),
    *("datasets.tools", "datasets.environment", "datasets.agent"),
    *("sampling.sampler", "rl.advantage", "rl.loss", "train.engine"),
}


@dataclass
class Paths:
    """A run stores its paths as they were typed, so that its folder can move along with its inputs."""

    directory: str = field(default_factory=os.getcwd)
    _typed: dict[tuple[str, str], str] = field(default_factory=dict)

    def absolute(self, config: Config) -> Config:
        return _mapped(config, "", self._absolute)

    def as_typed(self, config: Config) -> Config:
        return _mapped(config, "", lambda key, value: self._typed.get((key, value), value))

    def locate(self, name: str) -> str:
        """Returns the absolute path. A name that is not a local path, such as a Hub id, is returned unchanged."""
        path = Path(self.directory, os.path.expanduser(name))
        return str(path) if os.path.exists(path) else name

    def _absolute(self, key: str, value: str) -> str:
        if key == "output_dir":
            found = str(Path(self.directory, os.path.expanduser(value)))
        elif key in _PATHS:
            found = self.locate(value)
        elif key in _CODE and (parts := value.rpartition(":"))[0].endswith(".py"):
            found = f"{self.locate(parts[0])}:{parts[2]}"
        else:
            return value
        self._typed.setdefault((key, found), value)
        return found


def _mapped(value: Any, key: str, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, BaseModel):
        changed = {name: _mapped(item, f"{key}.{name}".lstrip("."), change) for name, item in value}
        return value.model_copy(update={name: item for name, item in changed.items() if item != getattr(value, name)})
    if isinstance(value, list):
        return [_mapped(item, key, change) for item in value]
    return change(key, value) if isinstance(value, str) else value


def code_references(config: Config) -> list[str]:
    """Returns every `file.py:name` or `module:name` in the config."""
    named = ((".".join(k for k in path if isinstance(k, str)), value) for path, value in leaves(config.model_dump()))
    return [value for key, value in named if key in _CODE and value and not value.startswith(VERIFIERS)]
