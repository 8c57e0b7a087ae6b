"""Checkpoints on disk: safetensors and JSON, written atomically and verified before use. See docs/runs.md."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from rlhf.errors import Diverged, explain_file_errors
from rlhf.files import file_checksum, sync
from rlhf.intervals import beats_clearly
from rlhf.models.io.checkpoint import FORMAT, SCORE, STATE, Checkpoint, Damaged, checkpoints_in, state_checksum
from rlhf.redaction import redact
from rlhf.reporting.ledger import Ledger
from rlhf.training.engines.base import Piece

log = logging.getLogger(__name__)

_SHARD_BYTES = 1 << 28


class StoredPiece(NamedTuple):
    name: str
    shape: list[int]
    start: int
    size: int
    file: str


@dataclass
class Listing:
    """What one rank has written."""

    files: dict[str, int] = field(default_factory=dict)  # each file's checksum
    pieces: list[StoredPiece] = field(default_factory=list)


class Checkpoints:
    """A run's `checkpoints` folder. Only rank 0 reads and prunes it, so hosts need not share a disk."""

    def __init__(self, folder: Path, spared: Path | None = None, evaluation: dict[str, Any] | None = None) -> None:
        """`spared` is the run's starting checkpoint, which is never pruned. `evaluation` holds the scoring settings."""
        self.folder, self.ledger = folder, Ledger(folder.parent)
        self._spared, self._evaluation = spared and spared.resolve(), evaluation

    def paths(self) -> list[Path]:
        """Returns the checkpoint folders, newest first."""
        return checkpoints_in(self.folder)

    def newest(self, before: float = float("inf")) -> Checkpoint | None:
        """Returns the latest intact checkpoint from before round `before`."""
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
        """Returns the best checkpoint under the current evaluation settings or, if those are unknown, the latest."""
        return next((best for best in self.bests() if best.scored_under(self._evaluation)), None)

    def beats(self, scores: Sequence[float | None]) -> bool:
        """Whether the best checkpoint is better, beyond noise, than weights that got these scores."""
        best = self.best()
        # The best of many evaluations is also the luckiest, so it needs more than the usual two standard errors.
        return best is not None and beats_clearly(best.eval_scores, scores, errors=2.5)

    def to_export(self, last: Checkpoint, setting: str) -> Checkpoint | None:
        """Returns the checkpoint that `train.export` picks, for a run that ends at `last`."""
        return self.best() if setting == "best" or (setting == "auto" and self.beats(last.eval_scores)) else last

    def bests(self) -> list[Checkpoint]:
        """Returns the best checkpoint under each evaluation setting that the run has used, latest first."""
        rated, bests = [checkpoint for checkpoint in self._readable() if checkpoint.eval_score is not None], []
        while rated:
            settings = rated[0].evaluation
            bests.append(max((each for each in rated if each.scored_under(settings)), key=lambda c: c.state[SCORE]))
            rated = [each for each in rated if not each.scored_under(settings)]
        return bests

    def complete(self, state: dict[str, Any], partial: Path, listings: Sequence[Listing]) -> Path:
        """Indexes the files that the ranks wrote in `partial`, and publishes that folder as a checkpoint."""
        files = {name: checksum for listing in listings for name, checksum in listing.files.items()}
        tensors: dict[str, Any] = {}
        for name, shape, _, size, file in sorted(piece for listing in listings for piece in listing.pieces):
            if size == math.prod(shape):
                tensors[name] = file
            else:
                tensors.setdefault(name, {"shape": shape, "files": []})["files"].append(file)
        state = {"format": FORMAT, **self.storable(state), "files": files, "tensors": tensors}
        with self.explaining(state):
            text = json.dumps(state | {"checksum": state_checksum(state)}, indent=1)
            (partial / STATE).write_text(text, encoding="utf-8")
            self.ledger.publish(partial, self._place(state), checksums=False)  # the run owns it even if damaged
        return self._place(state)

    @staticmethod
    def storable(state: dict[str, Any]) -> dict[str, Any]:
        return json.loads(json.dumps(redact(state)))

    def explaining(self, state: dict[str, Any]) -> AbstractContextManager[None]:
        return explain_file_errors(f"The checkpoint {self._place(state)} could not be written")

    def _place(self, state: dict[str, Any]) -> Path:
        return self.folder / f"{state['progress']['round']:06d}"

    def prune(self, keep: int, keep_best: bool) -> None:
        bests = [best.path for best in self.bests()] if keep_best else []
        for path in self.paths()[keep:]:
            if foreign := self.ledger.foreign(path):
                log.warning("%s is kept, since no run wrote %s.", path, foreign[0])
            elif path.resolve() != self._spared and path not in bests:
                self.ledger.discard(path)

    def set_aside_after(self, round_index: int) -> None:
        """Later checkpoints are damaged, diverged or skipped. They stay on disk, but no run resumes from them."""
        for path in self.paths():
            if int(path.name) > round_index:
                aside, spared = path.with_suffix(".abandoned"), path.resolve() == self._spared
                if aside.resolve() != self._spared:
                    self.ledger.remove(aside)
                aside = self.ledger.move(path, aside)
                self._spared = aside.resolve() if spared else self._spared

    def _readable(self) -> Iterator[Checkpoint]:
        for path in self.paths():
            with suppress(Damaged):
                yield Checkpoint.open(path)


def checked(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        if not is_finite(piece.values):
            raise Diverged(f"`{piece.name}` is not finite, so it was not saved")
        if piece.values.numel():
            yield piece


def in_files(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    file: list[Piece] = []
    for piece in pieces:
        file.append(piece._replace(values=piece.values.cpu().contiguous()))
        if sum(held.values.nbytes for held in file) >= _SHARD_BYTES:
            yield file
            file.clear()
    if file:
        yield file


def write_file(path: Path, file: Sequence[Piece]) -> int:
    """Writes and syncs one file, and returns its checksum. A full tensor keeps its shape, and a shard is flat."""
    tensors = {name: values.view(shape if values.numel() == shape.numel() else -1) for name, shape, _, values in file}
    save_file(tensors, path)
    sync(path)
    return file_checksum(path)


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())
