"""Validates merged values against the schema. Each error names its file, its key and the fix."""

import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rlhf.config.fields import Json
from rlhf.config.layers import KeyPath, Merged, dotted
from rlhf.config.rewards import RewardSettings, kinds
from rlhf.config.schema import Config
from rlhf.config.yaml_files import NO_BREAK_SPACE, read_number
from rlhf.errors import Problems, excerpt, suggest


def validate(merged: Merged) -> Config:
    problems = Problems()
    try:
        return Config.model_validate(_unquoted(merged.values, ()))
    except ValidationError as invalid:
        # A value that fits no member of a union fails once for each.
        by_key = {_key_path(error): error for error in reversed(invalid.errors())}
        for path, error in reversed(by_key.items()):
            typed = dotted(path) + (error["input"] if isinstance(error["input"], str) else "")
            hint = f" It holds {NO_BREAK_SPACE}" if "\xa0" in typed else ""
            problems.add(f"{merged.source(path)}: {_explain(path, error)}{hint}")
    problems.raise_any()
    raise AssertionError("a failed validation has at least one error")


def types_at(path: KeyPath) -> list[Any]:
    """The types that the schema allows at `path`; none if it has no such key."""
    types: list[Any] = [Config]
    for key in path:
        children = []
        for kind in types:
            if _is_section(kind) and key in kind.model_fields:
                children.append(kind.model_fields[key].annotation)
            elif typing.get_origin(kind) is dict or (typing.get_origin(kind) is list and str(key).isdecimal()):
                children.append(typing.get_args(kind)[-1])
        types = list(dict.fromkeys(member for child in children for member in _members(child)))
    return types


def all_keys(path: KeyPath = ()) -> Iterator[KeyPath]:
    if any(typing.get_origin(kind) is list for kind in types_at(path)):
        yield from all_keys((*path, 0))
    for name in _keys_at(path):
        yield (*path, name)
        yield from all_keys((*path, name))


def _keys_at(path: KeyPath) -> list[str]:
    return list(dict.fromkeys(name for kind in types_at(path) if _is_section(kind) for name in kind.model_fields))


def _unquoted(value: Json, path: KeyPath) -> Json:
    """Converts a quoted number if the key accepts numbers but not strings."""
    if isinstance(value, dict):
        return {key: _unquoted(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item, (*path, index)) for index, item in enumerate(value)]
    types = types_at(path) if isinstance(value, str) else []
    return read_number(value) if (int in types or float in types) and str not in types else value


def _members(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _members(typing.get_args(annotation)[0])
    elif origin in (typing.Union, type(int | None)):
        for member in typing.get_args(annotation):
            yield from _members(member)
    elif annotation is RewardSettings:
        yield from kinds().values()
    else:
        yield annotation


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _key_path(error: ErrorDetails) -> KeyPath:
    path = error["loc"]
    while error["type"] != "extra_forbidden" and not types_at(path):
        path = path[:-1]
    return tuple(path)


def _explain(path: KeyPath, error: ErrorDetails) -> str:
    key, given = f"`{dotted(path)}`", excerpt(repr(error["input"]), 60)
    match error["type"]:
        case "extra_forbidden":
            return f"unknown key {key}. {_nearest_key(path, error['input'])}"
        case "missing":
            return f"{key} is required."
        case "value_error":
            return f"{key}: {error['ctx']['error']}."
        case "literal_error":
            choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
            return f"{key} cannot be {given}. {suggest(error['input'], choices)}"
        case "model_type":
            return f"{key} should be a mapping of keys to values, not {given}."
        case "string_type" if isinstance(error["input"], int | float):
            return f"{key} should be text, not {given}. Put it in quotes."
    return f"{key} {error['msg'].split(' ', 1)[1]}, not {given}."


def _nearest_key(path: KeyPath, value: Json) -> str:
    siblings = _keys_at(path[:-1])
    name = str(path[-1])
    name = {"learning_rate": "lr"}.get(name, name)
    elsewhere = [known for known in all_keys() if known[-1] == name or dotted(known) == name]
    if elsewhere:
        return f"Did you mean {' or '.join(f'`{dotted(known)}`' for known in elsewhere)}?"
    if len(path) == 1 and isinstance(value, dict) and value and set(value) <= set(siblings):
        return f"If it names a section, pass its folder as --config-dir and `{name}` as the config."
    return suggest(dotted(path), [dotted((*path[:-1], sibling)) for sibling in siblings])
