"""A search space: config keys, each with a range or a list of choices."""

import math
from dataclasses import dataclass
from pathlib import Path

from rlhf.config.fields import Json, read_switch
from rlhf.config.validation import types_at
from rlhf.config.yaml_files import read_number, read_yaml
from rlhf.errors import InputError

_RANGE_KEYS = {"low", "high", "log"}


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    is_integer: bool  # the key takes only integers

    def rounded(self, value: float) -> float:
        """Rounds to a thousandth of the range, or on a log scale of the value if that is smaller."""
        unit = min(self.high - self.low, value) if self.log else self.high - self.low
        return (
            value if self.is_integer else min(max(round(value, 3 - math.floor(math.log10(unit))), self.low), self.high)
        )


Space = dict[str, Range | list[Json]]


def read_space(path: Path) -> Space:
    """Keys may be dotted or nested, as in a config."""
    space: Space = {}

    def read(values: dict[str, Json], prefix: str) -> None:
        for name, value in values.items():
            key = f"{prefix}{name}"
            if key in space or key in ("output_dir", "overwrite", "train.resume"):
                raise InputError(f"{path}: `{key}` appears twice, or is one that the sweep sets itself. Remove it.")
            if isinstance(value, dict) and value and not value.keys() & _RANGE_KEYS:
                read(value, f"{key}.")
            else:
                space[key] = value if isinstance(value, list) and value else _range(path, key, value)

    read(read_yaml(path), "")
    if not space:
        raise InputError(
            f"{path} names no key. Write lines such as `optimizer.lr: {{low: 1e-6, high: 1e-4, log: true}}`."
        )
    return space


def _range(path: Path, key: str, value: Json) -> Range:
    fields = value if isinstance(value, dict) else {}
    low, high = read_number(fields.get("low")), read_number(fields.get("high"))
    log = read_switch(fields.get("log", False))
    if fields.keys() - _RANGE_KEYS or {type(low), type(high)} - {int, float} or not isinstance(log, bool):
        raise InputError(
            f"{path}: give `{key}` a list of choices, or two numbers as `low` and `high`, and maybe `log`."
        )
    if not low < high or (log and low <= 0):
        raise InputError(f"{path}: `{key}` needs `low` below `high`, and with `log` above 0.")
    kinds = types_at(tuple(int(part) if part.isdecimal() else part for part in key.split(".")))
    return Range(low, high, log, is_integer=float not in kinds and isinstance(low, int) and isinstance(high, int))
