"""Tracks the translation of a foreign config, in which every key must be mapped, ignored or rejected."""

import logging
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path

from rlhf.config import launcher
from rlhf.config.fields import Json, read_switch
from rlhf.config.layers import Merged, flatten
from rlhf.config.yaml_files import read_number
from rlhf.errors import InputError, Problems, suggest

log = logging.getLogger(__name__)

_KINDS = {int: "an integer", float: "a number", str: "text", bool: "true or false", list: "a list"}


class Translation:
    def __init__(self, foreign: Merged, native: Merged, dialect: str) -> None:
        self.foreign, self.native, self.dialect = foreign, native, dialect
        self.problems = Problems()
        self._read: set[str] = set()
        self._ignored: list[str] = []

    def get(self, key: str, kind: type | None = None, default: Json = None) -> Json:
        """Returns the value of a dotted key, or `default` if it is absent or null."""
        self._read.add(key)
        value = self.peek(key)
        value = read_switch(value) if kind is bool else read_number(value) if kind in (int, float) else value
        if value is None:
            return default
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        fits = isinstance(value, int | float if kind is float else kind or object)
        if not fits or (kind in (int, float) and isinstance(value, bool)):
            raise InputError(f"{self.source(key)} should be {_KINDS.get(kind or str, 'a mapping')}, not {value!r}.")
        return value

    def count(self, key: str, default: int) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise InputError(f"{self.source(key)} should be at least 1, not {value}.")
        return value

    def peek(self, key: str) -> Json:
        value: Json = self.foreign.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def source(self, key: str) -> str:
        return f"{self.foreign.source(tuple(key.split('.')))}: `{key}`"

    def put(self, native_key: str, value: Json, because: str) -> None:
        self.native.set(native_key, value, self.source(because))

    def copy(self, pairs: dict[str, str]) -> None:
        """Maps keys that differ only in name, from theirs to ours."""
        for theirs, ours in pairs.items():
            if (value := self.get(theirs)) is not None:
                self.put(ours, value, theirs)

    def choose(self, key: str, choices: dict[str, Json], default: str) -> Json:
        name = str(self.get(key, default=default)).lower()
        if name not in choices:
            self.problems.add(
                f"{self.source(key)} is `{self.peek(key)}`, which is not supported. {suggest(name, choices)}"
            )
        return choices.get(name, choices[default])

    def ignore(self, *names: str, under: str = "") -> None:
        keys = [f"{under}.{name}" if under else name for name in names]
        self._ignored += [key for key in keys if key not in self._read and self.peek(key) is not None]
        self._read.update(keys)

    def refuse(self, *names: str, under: str = "", harmless: Collection[Json] = (None, False, 0, {}, [])) -> None:
        """Rejects unsupported keys that would change the model or the objective, unless their value is `harmless`."""
        for key in (f"{under}.{name}" if under else name for name in names):
            if read_number(read_switch(self.get(key))) not in harmless:
                self.problems.add(f"{self.source(key)} is {self.peek(key)!r}, which is not supported. Remove it.")

    def keep_defaults(self, trainer: str) -> None:
        """Fills unset keys with the defaults that the dialect's users expect, instead of our derived ones."""
        defaults: dict[str, Json] = {"train.max_tokens": 512, "train.truncation_side": "left", "train.export": "last"}
        if trainer == "rl":  # the value head keeps its own rate, since the policy's body does not learn values for it
            defaults |= {"rl.lam": 0.95, "rl.value_clip_range": 0.2, "rl.scale_reward": "none"}
        else:
            defaults["optimizer.head_lr"] = None
        known = flatten(self.native.values)
        file = known.get("train.deepspeed") or launcher.setting("DEEPSPEED_CONFIG_FILE")
        theirs = flatten(launcher.read_deepspeed_file(Path(file))) if file and "optimizer.lr" not in known else {}
        if not any(key.endswith((".lr", ".warmup_max_lr")) and value != "auto" for key, value in theirs.items()):
            defaults["optimizer.lr"] = 1e-5
        for key, value in defaults.items():
            if key not in known:
                self.native.set(key, value, f"{self.dialect}'s default for `{key}`")

    def track_with(self, tracker: str, because: str) -> None:
        if find_spec(tracker):
            self.put(f"tracking.{tracker}", True, because)
        else:
            log.warning(
                "%s asks for %s, which is not installed, so metrics go to the run folder only.",
                self.source(because),
                tracker,
            )

    def finish(self, trainer: str) -> None:
        self.keep_defaults(trainer)
        for key in self._unread():
            self.problems.add(f"{self.source(key)} is not a key of {self.dialect}. {suggest(key, self._read)}")
        self.problems.raise_any()
        if self._ignored:
            log.warning("These %s keys have no effect here: %s.", self.dialect, ", ".join(self._ignored))

    def _unread(self) -> Iterator[str]:
        for key, value in flatten(self.foreign.values).items():
            parts = key.split(".")
            read = any(".".join(parts[:length]) in self._read for length in range(1, len(parts) + 1))
            empty_section = not value and any(known.startswith(f"{key}.") for known in self._read)
            if not read and not empty_section:
                yield key
