"""Checkpoints on disk: safetensors and JSON, written atomically and verified before use. See docs/runs.md."""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlhf.errors import Diverged, InputError, RunError, brief, redact

log = logging.getLogger(__name__)

FORMAT = 1
STATE = "state.json"
_SHARD_BYTES = 1 << 28


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            state = json.loads((path / STATE).read_text(encoding="utf-8"))
            version, checksum = state["format"], state.pop("checksum", None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"its {STATE} is unreadable ({brief(error)})") from None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path} has checkpoint format {version}, but this version reads up to {FORMAT}. Upgrade.")
        if checksum != _state_checksum(state):
            raise Damaged(f"its {STATE} does not match its checksum")
        return cls(path, state)

    @property
    def round(self) -> int:
        return self.state["progress"]["round"]

    def verify(self) -> None:
        for name, checksum in self.state["files"].items():
            if not (self.path / name).is_file() or _file_checksum(self.path / name) != checksum:
                raise Damaged(f"{name} is missing or does not match its checksum")

    def tensor(self, name: str) -> Tensor:
        if name not in self.state["tensors"]:
            raise InputError(f"{self.path} has no `{name}`, so it comes from another model or another set-up of it.")
        with safe_open(self.path / self.state["tensors"][name], "pt") as file:
            return file.get_tensor(name)


class Checkpoints:
    """A run's `checkpoints` folder. Only rank 0 uses it, so hosts need not share a disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted((path for path in self.folder.glob("*") if path.name.isdecimal()), key=lambda p: -int(p.name))

    def newest(self, before: float = float("inf")) -> Checkpoint | None:
        """The latest whole checkpoint of a round below `before`."""
        for path in (path for path in self.paths() if int(path.name) < before):
            try:
                checkpoint = Checkpoint.open(path)
                checkpoint.verify()
            except Damaged as cause:
                log.warning("The checkpoint %s is damaged: %s. Falling back to the one before.", path, cause)
            else:
                return checkpoint
        return None

    def best(self) -> Checkpoint | None:
        rated = [checkpoint for checkpoint in self._readable() if checkpoint.state["merit"] is not None]
        return max(rated, key=lambda checkpoint: checkpoint.state["merit"], default=None)

    def write(self, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> Path:
        final = self.folder / f"{state['progress']['round']:06d}"
        partial = self.folder / "partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            state = {"format": FORMAT, **json.loads(redact(json.dumps(state))), "files": {}, "tensors": {}}
            for number, shard in enumerate(_shards(tensors)):
                name = f"tensors-{number:04d}.safetensors"
                save_file(shard, partial / name)
                state["files"][name] = _file_checksum(partial / name)
                state["tensors"] |= dict.fromkeys(shard, name)
                shard.clear()
            text = json.dumps(state | {"checksum": _state_checksum(state)}, indent=1)
            (partial / STATE).write_text(text, encoding="utf-8")
            publish(partial, final)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"The checkpoint {final} could not be written ({brief(error)}). Earlier ones are whole. Free some "
                "disk space, then continue with --train.resume true."
            ) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return final

    def prune(self, keep: int, keep_best: bool) -> None:
        best = self.best() if keep_best else None
        for path in self.paths()[keep:]:
            if not best or path != best.path:
                _remove(path)

    def set_aside_after(self, round_index: int) -> None:
        """Later checkpoints are damaged, diverged or passed over. They stay on disk, but no run resumes from them."""
        for path in self.paths():
            if int(path.name) > round_index:
                shutil.rmtree(path.with_suffix(".abandoned"), ignore_errors=True)
                path.rename(path.with_suffix(".abandoned"))

    def _readable(self) -> Iterator[Checkpoint]:
        for path in self.paths():
            try:
                yield Checkpoint.open(path)
            except Damaged:
                continue


def publish(partial: Path, final: Path) -> None:
    """Puts a finished folder in place, so that a crash at any moment never leaves half of one there."""
    for path in [*partial.iterdir(), partial]:
        _sync(path)
    previous = final.with_name(f"{final.name}.previous")
    if final.exists():
        shutil.rmtree(previous, ignore_errors=True)
        final.rename(previous)
    partial.rename(final)
    _sync(final.parent)
    shutil.rmtree(previous, ignore_errors=True)


def _remove(path: Path) -> None:
    doomed = path.with_name("removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if not is_finite(tensor):
            raise Diverged(f"`{name}` is not finite, so it was not saved")
        shard[name] = tensor.cpu().contiguous()
        if sum(held.nbytes for held in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
