"""Reads `--any.key VALUE` flags."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.config.fields import Json
from rlhf.config.validation import types_at
from rlhf.config.yaml_files import parse_yaml
from rlhf.errors import InputError


@dataclass(frozen=True)
class Flag:
    """A flag's raw text. How it is parsed depends on the key's type: `--output_dir 007` stays a string."""

    text: str

    def read(self, key: str) -> Json:
        types = [kind for kind in types_at(tuple(key.split("."))) if kind is not type(None)]
        wants_text = types == [str] and self.text != "null"
        wants_texts = types_at((*key.split("."), 0)) == [str]
        if wants_text or (wants_texts and self.text != "null" and not self.text.startswith("[")):
            return self.text
        return parse_yaml(self.text, f"--{key}")


def parse_flags(arguments: Sequence[str]) -> dict[str, Flag | bool]:
    """Takes `--key VALUE`, `--key=VALUE`, and for switches `--key` and `--no-key`."""
    flags: dict[str, Flag | bool] = {}
    pending = list(arguments)
    while pending:
        flag = pending.pop(0)
        if not flag.startswith("--"):
            raise InputError(f"Unexpected argument `{flag}`. An override looks like `--rl.iterations 10`.")
        key, equals, text = flag[2:].partition("=")
        value: Flag | bool
        if equals:
            value = Flag(text)
        elif pending and not pending[0].startswith("--"):
            value = Flag(pending.pop(0))
        else:
            key, value = key.removeprefix("no-"), not key.startswith("no-")
        key = key.replace("-", "_")
        if key in flags:
            raise InputError(f"--{key} is given twice. Keep one.")
        flags[key] = value
    return flags
