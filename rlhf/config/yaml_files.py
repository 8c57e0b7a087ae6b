"""YAML with today's scalars (`1e-6` is a number, `no` is text), line numbers, and no duplicate keys."""

import re
from pathlib import Path
from typing import Any

import yaml

from rlhf.errors import InputError
from rlhf.text_files import open_text

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?([0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))",
    "merge": r"<<",
}


class Located(dict[str, Any]):
    """A mapping that knows the line of each key."""

    lines: dict[str, int]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def located_mapping(self, node: Any) -> Located:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            if key.value in seen and key.tag != _TAG + "merge":
                problem = f"duplicate key `{key.value}`, first given on line {seen[key.value]}; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen[key.value] = key.start_mark.line + 1
        merged = Located()
        merged.lines = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _TAG + "merge"):
            built = self.construct_object(value, deep=True)
            if key.tag != _TAG + "merge":
                merged[key.value], merged.lines[key.value] = built, seen[key.value]
                continue
            for base in reversed(built if isinstance(built, list) else [built]):
                if not isinstance(base, Located):
                    raise yaml.MarkedYAMLError(problem="`<<` takes a mapping", problem_mark=key.start_mark)
                merged.update(base)
                merged.lines.update(base.lines)
        return merged

    def integer(self, node: Any) -> int:
        return int(node.value, 0 if "x" in node.value or "o" in node.value else 10)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either YAML version would take for a number or a switch."""


for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
    _Dumper.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "map", _Loader.located_mapping)
_Loader.add_constructor(_TAG + "int", _Loader.integer)
_Dumper.add_representer(Located, _Dumper.represent_dict)


def parse_yaml(text: str, origin: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        context = f" ({error.context})" if error.context else ""
        raise InputError(f"{origin}{line}: {error.problem}{context}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid YAML ({str(error).splitlines()[0]}).") from None
    _check_size(value, origin)
    return value


def read_yaml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: over {MAX_CHARACTERS:,} characters, which is too large for a config.")
    value = parse_yaml(text, str(path))
    if not isinstance(value, dict | None):
        raise InputError(f"{path}: expected `key: value` lines, found a {type(value).__name__}.")
    return value or {}


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=120)


def _check_size(value: Any, origin: str) -> None:
    """Aliases let a few lines stand for billions of values."""
    pending, count = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{origin}: expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels. Simplify it.")
        if isinstance(item, dict | list):
            pending += [(child, depth + 1) for child in (item.values() if isinstance(item, dict) else item)]
