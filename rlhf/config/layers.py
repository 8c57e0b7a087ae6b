"""A config as layers of values that remember where they came from."""

from dataclasses import dataclass, field

from rlhf.config.fields import Json
from rlhf.errors import InputError

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Layer:
    """One section, bare file or mapping."""

    values: dict[str, Json]
    origin: str


@dataclass
class Merged:
    values: dict[str, Json] = field(default_factory=dict)
    sources: dict[KeyPath, str] = field(default_factory=dict)

    def add(self, layer: Layer) -> None:
        """Later values win, mappings merge deeply, lists replace."""
        self._merge(self.values, layer.values, (), layer.origin)

    def set(self, dotted_key: str, value: Json, origin: str) -> None:
        """Sets one key. A number in `dotted_key` picks an item of a list, or appends one."""
        holder: Json = self.values
        path: KeyPath = ()
        parts = dotted_key.split(".")
        for part, following in zip(parts, [*parts[1:], None], strict=True):
            key: str | int = part
            if isinstance(holder, list):
                if not part.isdecimal() or int(part) > len(holder):
                    raise InputError(
                        f"{origin}: `{dotted(path)}` is a list of {len(holder)}, so a position from 0 to {len(holder)} "
                        f"must follow it, as in `--{dotted(path)}.0.{parts[-1]}`."
                    )
                key = int(part)
                if key == len(holder):
                    holder.append(None)
            elif key not in holder:
                holder[key] = None
            path = (*path, key)
            if following is None:
                self._put(holder, path, value, origin)
            elif not isinstance(holder[key], dict | list):
                self._put(holder, path, [] if following.isdecimal() else {}, origin)
            holder = holder[key]

    def source(self, path: KeyPath) -> str:
        return next((self.sources[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.sources), "default")

    def _merge(self, target: dict[str, Json], values: dict[str, Json], path: KeyPath, origin: str) -> None:
        lines = getattr(values, "lines", {})
        for key, value in values.items():
            target.setdefault(key, None)
            self._put(target, (*path, key), value, origin, lines.get(key))

    def _put(self, holder: Json, path: KeyPath, value: Json, origin: str, line: int | None = None) -> None:
        key = path[-1]
        if not (isinstance(value, dict) and isinstance(holder[key], dict)):
            self.sources = {known: source for known, source in self.sources.items() if known[: len(path)] != path}
            holder[key] = {} if isinstance(value, dict) else value
        self.sources[path] = f"{origin}, line {line}" if line else origin
        if isinstance(value, dict):
            self._merge(holder[key], value, path, origin)
        elif isinstance(value, list | tuple):
            holder[key] = [None] * len(value)
            for index, item in enumerate(value):
                self._put(holder[key], (*path, index), item, origin, line)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def flatten(values: dict[str, Json], prefix: str = "") -> dict[str, Json]:
    flat: dict[str, Json] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
