"""Finds configs by name: the shipped presets, and the sections of the user's config folder."""

import logging
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path

from rlhf.config.fields import Json
from rlhf.config.layers import Layer
from rlhf.config.schema import Config
from rlhf.config.yaml_files import read_yaml
from rlhf.errors import InputError, suggest

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
PRESET_FILE = PRESETS / "presets.yaml"
YAML_SUFFIXES = (".yaml", ".yml")


class Catalog:
    def __init__(self, config_dir: str | Path | None = None) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise InputError(f"--config-dir {config_dir}: no such folder.")
        self.folder = Path(config_dir or "configs")
        self.presets = _presets(PRESET_FILE)

    @cached_property
    def own(self) -> dict[str, list[Layer]]:
        """Read only when a name is looked up, since ./configs may belong to another tool."""
        return _sections(*(path for path in sorted(self.folder.glob("[!.]*")) if path.resolve() != PRESET_FILE))

    def all(self) -> dict[str, Layer]:
        return {name: layers[0] for name, layers in (self.presets | self.own).items()}

    def find(self, name: str) -> Layer:
        if name.lower().endswith(YAML_SUFFIXES):
            if not Path(name).is_file():
                raise InputError(f"--configs {name}: no such file.")
            return Layer(read_yaml(Path(name)), name)
        if name in self.own:
            first, *others = self.own[name]
            for other in others:
                if other.values != first.values:
                    raise InputError(f"`{name}` is defined differently in {first.origin} and {other.origin}. Keep one.")
            if name in self.presets and self.presets[name][0].values != first.values:
                log.warning("%s replaces the preset of that name.", first.origin)
            return first
        if name in self.presets:
            return self.presets[name][0]
        if Path(name).is_file():
            return Layer(read_yaml(Path(name)), name)
        raise InputError(
            f"There is no config named `{name}` in the presets or {self.folder}/. {suggest(name, self.all())}"
        )


def _sections(*paths: Path) -> dict[str, list[Layer]]:
    found = defaultdict(list)
    for path in paths:
        if path.suffix.lower() in YAML_SUFFIXES and path.is_file() and _holds_sections(content := read_yaml(path)):
            for name, values in content.items():
                if isinstance(values, dict | None):
                    found[name].append(Layer(values or {}, f"{path} [{name}]"))
    return dict(found)


_presets = cache(_sections)


def _holds_sections(content: dict[str, Json]) -> bool:
    """A config folder also holds launcher files and bare configs."""
    if "distributed_type" in content:
        return False
    # A section may be named `sft` or `rl`, like a key, but then it holds keys that only a top-level config has.
    has_configs = any(
        isinstance(values, dict) and {"output_dir", "model", "rewards"} & set(values) for values in content.values()
    )
    return has_configs or not set(content) <= {*Config.model_fields, "method", "tokenizer", "scheduler"}
