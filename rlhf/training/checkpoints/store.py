"""Checkpoints on disk: safetensors and JSON, written atomically and verified before use. See docs/runs.md."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlhf.checksums import file_checksum
from rlhf.errors import Diverged, RunError, brief, redact
from rlhf.models.checkpoint import FORMAT, SCORE, STATE, Checkpoint, Damaged, state_checksum
from rlhf.reporting.ledger import Ledger
from rlhf.reporting.signatures import CHECKPOINT_NAME

log = logging.getLogger(__name__)

_SHARD_BYTES = 1 << 28


class Checkpoints:
    """A run's `checkpoints` folder. Only rank 0 uses it, so hosts need not share a disk."""

    def __init__(self, folder: Path, spared: Path | None = None) -> None:
        """`spared` is the checkpoint that the run starts from."""
        self.folder, self.ledger = folder, Ledger(folder.parent)
        self._spared = spared and spared.resolve()

    def paths(self) -> list[Path]:
        """Newest first."""
        numbered = (path for path in self.folder.glob("*") if CHECKPOINT_NAME.fullmatch(path.name))
        return sorted(numbered, key=lambda path: -int(path.name))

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
        rated = [checkpoint for checkpoint in self._readable() if checkpoint.eval_score is not None]
        return max(rated, key=lambda checkpoint: checkpoint.state[SCORE], default=None)

    def write(self, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> Path:
        final = self.folder / f"{state['progress']['round']:06d}"
        try:
            with self.ledger.scratch(self.folder / "partial") as partial:
                state = {"format": FORMAT, **json.loads(redact(json.dumps(state))), "files": {}, "tensors": {}}
                for number, shard in enumerate(_shards(tensors)):
                    name = f"tensors-{number:04d}.safetensors"
                    save_file(shard, partial / name)
                    state["files"][name] = file_checksum(partial / name)
                    state["tensors"] |= dict.fromkeys(shard, name)
                    shard.clear()
                text = json.dumps(state | {"checksum": state_checksum(state)}, indent=1)
                (partial / STATE).write_text(text, encoding="utf-8")
                publish(partial, final, self.ledger)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"The checkpoint {final} could not be written ({brief(error)}). Earlier ones are whole. Free some "
                "disk space, then continue with --train.resume true."
            ) from None
        return final

    def prune(self, keep: int, keep_best: bool) -> None:
        best = self.best() if keep_best else None
        for path in self.paths()[keep:]:
            if foreign := self.ledger.foreign(path):
                log.warning("%s is kept, since no run wrote %s.", path, foreign[0])
            elif path.resolve() != self._spared and not (best and path == best.path):
                self.ledger.discard(path)

    def set_aside_after(self, round_index: int) -> None:
        """Later checkpoints are damaged, diverged or passed over. They stay on disk, but no run resumes from them."""
        for path in self.paths():
            if int(path.name) > round_index:
                aside, spared = path.with_suffix(".abandoned"), path.resolve() == self._spared
                if aside.resolve() != self._spared:
                    self.ledger.remove(aside)
                aside = self.ledger.move(path, aside)
                self._spared = aside.resolve() if spared else self._spared

    def _readable(self) -> Iterator[Checkpoint]:
        for path in self.paths():
            try:
                yield Checkpoint.open(path)
            except Damaged:
                continue


def publish(partial: Path, final: Path, ledger: Ledger | None = None) -> None:
    """Puts a finished folder in place, so that a crash at any moment never leaves half of one there."""
    ledger = ledger or Ledger(final.parent)
    for path in [*partial.rglob("*"), partial]:
        if path.is_file():
            # safetensors writes mode 0600, while the folder's mode follows the umask.
            with suppress(OSError):  # some network disks have no modes
                path.chmod(partial.stat().st_mode & 0o666)
        _sync(path)
    ledger.seal(partial, checksums=not (partial / STATE).exists())  # a damaged checkpoint is still a run's
    previous = os.path.lexists(final) and ledger.move(final, final.with_name(f"{final.name}.previous"))
    ledger.move(partial, final)
    _sync(final.parent)
    if previous:
        ledger.remove(previous)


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
