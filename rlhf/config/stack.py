"""Stacks named configs, files and overrides into one checked config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.config.catalog import Catalog
from rlhf.config.layers import Layer, Merged
from rlhf.config.overrides import Flag
from rlhf.config.schema import Config
from rlhf.config.validation import validate

ConfigSource = str | Path | Mapping[str, Any] | Config


def load_config(
    configs: Sequence[ConfigSource], overrides: Mapping[str, Any] | None = None, config_dir: str | Path | None = None
) -> Config:
    return validate(stack(configs, overrides or {}, config_dir))


def stack(configs: Sequence[ConfigSource], overrides: Mapping[str, Any], config_dir: str | Path | None) -> Merged:
    catalog = Catalog(config_dir)
    merged = Merged()
    for layer in (layer for source in configs for layer in _layers(source, catalog)):
        merged.add(layer)
    for key, value in overrides.items():
        merged.set(key, value.read(key) if isinstance(value, Flag) else value, f"--{key}")
    return merged


def _layers(source: ConfigSource, catalog: Catalog) -> list[Layer]:
    if isinstance(source, Config):
        source = source.model_dump()
    if isinstance(source, Mapping):
        return [Layer(dict(source), "the given config")]
    names = [str(source)] if Path(source).is_file() else str(source).split(",")
    return [catalog.find(name.strip()) for name in names if name.strip()]
