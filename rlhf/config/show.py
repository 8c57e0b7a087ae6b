"""A resolved config as YAML, with the source of each value beside it."""

import json
from collections.abc import Iterator

from rlhf.config.fields import Json
from rlhf.config.layers import KeyPath, Merged
from rlhf.config.schema import Config
from rlhf.config.secrets import without_secrets
from rlhf.errors import printable


def public_values(config: Config) -> dict[str, Json]:
    return without_secrets(config.model_dump())


def annotated(config: Config, merged: Merged) -> str:
    return printable("".join(_lines(public_values(config), (), merged)))


def _lines(values: dict[str, Json] | list[Json], path: KeyPath, merged: Merged) -> Iterator[str]:
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        name = "-" if isinstance(key, int) else f"{key if key.isidentifier() else json.dumps(key)}:"
        start = "  " * len(path) + name
        if value and (isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict))):
            yield start + "\n"
            yield from _lines(value, (*path, key), merged)
        else:
            # JSON is YAML, and spells every value on one line.
            text = json.dumps(value, ensure_ascii=False)
            setting = f"{start} {text if text.isprintable() else json.dumps(value)}"
            yield f"{setting:44}  # {merged.sources.get((*path, key), 'default')}\n"
