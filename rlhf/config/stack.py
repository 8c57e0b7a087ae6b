"""Stacks named configs, files and overrides into one checked config."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlhf.config.catalog import Catalog
from rlhf.config.dialects import open_assistant, trlx
from rlhf.config.fields import Json, Section
from rlhf.config.layers import Layer, Merged
from rlhf.config.migration import is_complete, migrated
from rlhf.config.objectives import defaults_of
from rlhf.config.overrides import Flag
from rlhf.config.schema import RL, Config
from rlhf.config.secrets import check_no_placeholder, remember_secrets
from rlhf.config.validation import validate
from rlhf.errors import InputError

ConfigSource = str | Path | Mapping[str, Json] | Config

_CHECKED = "the given Config"


def load_config(
    configs: Sequence[ConfigSource],
    overrides: Mapping[str, Json] | None = None,
    config_dir: str | Path | None = None,
    trainer: str = "rl",
) -> Config:
    """`trainer` matters only to foreign configs, whose keys mean different things to different trainers."""
    return validate(stack(configs, overrides or {}, config_dir, trainer))


def stack(
    configs: Sequence[ConfigSource],
    overrides: Mapping[str, Json],
    config_dir: str | Path | None,
    trainer: str,
    needs_secrets: bool = True,
) -> Merged:
    """Foreign layers are merged by their own rules and translated. Native ones, then the overrides, go on top."""
    catalog = Catalog(config_dir)
    layers = [layer for source in configs for layer in _layers(source, catalog)]
    values = {key: value.read(key) if isinstance(value, Flag) else value for key, value in overrides.items()}
    any_assistant = any(open_assistant.recognises(layer.values, False) for layer in layers)
    assistant = [layer for layer in layers if open_assistant.recognises(layer.values, any_assistant)]
    from_trlx = [layer for layer in layers if trlx.recognises(layer.values)]
    if assistant and from_trlx:
        raise InputError(
            f"{assistant[0].origin} is Open-Assistant's and {from_trlx[0].origin} trlx's. Stack only one kind."
        )

    merged, foreign = Merged(), Merged()
    if assistant:
        if trainer == "sft" and "defaults" in catalog.own:
            assistant.insert(0, catalog.find("defaults"))
        for layer in assistant:
            # Its sections merge shallowly.
            foreign.values = {key: value for key, value in foreign.values.items() if key not in layer.values}
            foreign.add(layer)
        for key in [key for key in values if key.partition(".")[0] not in Config.model_fields]:
            foreign.set(key, values.pop(key), f"--{key}")
        if "datasets" in values or any("datasets" in layer.values for layer in layers if layer not in assistant):
            foreign.values.pop("datasets", None)  # replaced below, so its names need not be known here
        open_assistant.translate(foreign, merged, trainer, catalog.folder)
    elif from_trlx:
        for layer in from_trlx:
            foreign.add(layer)
        trlx.translate(foreign, merged, trainer)
    for layer in layers:
        if layer not in assistant and layer not in from_trlx:
            merged.add(_without_empty_sections(layer))
    for key, value in values.items():
        merged.set(key, value, f"--{key}")
    for layer in layers:
        _drop_old_algorithm_defaults(layer, merged)
    remember_secrets(merged.values)
    if needs_secrets:
        check_no_placeholder(merged, trusted={_CHECKED, *(f"--{key}" for key in overrides)})
    return merged


def _drop_old_algorithm_defaults(layer: Layer, merged: Merged) -> None:
    """A saved config spells out its algorithm's defaults, which would override those of a later `rl.algorithm`."""
    then, now, is_saved = layer.values.get("rl"), merged.values.get("rl"), is_complete(layer.values)
    if not ((is_saved or layer.origin == _CHECKED) and isinstance(then, dict) and isinstance(now, dict)):
        return
    old, new = (defaults_of(values.get("algorithm")) for values in (then, now))
    if old == new:
        return
    implied = {key: RL.model_fields[key].default for key in new if is_saved} | old
    for key, value in implied.items():
        if key in now and now[key] == value and merged.source(("rl", key)).startswith(layer.origin):
            del now[key], merged.sources["rl", key]


def _without_empty_sections(layer: Layer) -> Layer:
    """`rl:` with all its keys commented out is null to YAML."""
    values = copy.copy(layer.values)
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section) and values.get(name, {}) is None:
            del values[name]
    return Layer(values, layer.origin)


def _layers(source: ConfigSource, catalog: Catalog) -> list[Layer]:
    if isinstance(source, Config):
        return [Layer(source.model_dump(exclude_unset=True), _CHECKED)]
    if isinstance(source, Mapping):
        return [migrated(Layer(dict(source), "the given config"), from_file=False)]
    names = [str(source)] if Path(source).is_file() else str(source).split(",")
    return [migrated(catalog.find(name.strip()), from_file=True) for name in names if name.strip()]
