"""Writes a checkpoint in the background: each rank saves its own shard from a snapshot while training goes on.

It is not `torch.distributed.checkpoint`, because our hosts need not share a disk and ZeRO's shards are flat slices.
"""

import logging
import secrets
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlhf.config.schema import Train
from rlhf.models.io.checkpoint import STATE
from rlhf.training.checkpoints.store import Checkpoints, Listing, StoredPiece, checked, in_files, write_file
from rlhf.training.engines.base import Engine, Piece
from rlhf.training.host_memory import free_host_memory
from rlhf.types import Json
from rlhf.worker import Worker
from rlhf.world import World

log = logging.getLogger(__name__)

WORTH_A_THREAD = 1 << 26  # total bytes; a smaller checkpoint is written synchronously


class Writer:
    def __init__(self, checkpoints: Checkpoints, settings: Train, world: World) -> None:
        self.checkpoints, self.settings, self.world = checkpoints, settings, world
        self._background_world = world.twin(settings.timeout)
        self._pending: futures.Future[None] | None = None
        self._buffer: futures.Future[Tensor] | None = None

    def reserve(self, engine: Engine) -> None:
        """Allocates the snapshot buffer in the background, since first touching it takes far longer than a copy."""
        size, world = 4 * engine.saved_values, self.world
        if self._buffer or size < WORTH_A_THREAD:
            return
        if all(world.gather(2 * size * world.local_size / world.size < free_host_memory())):
            worker, count = Worker("snapshot"), engine.saved_values // world.size
            self._buffer = worker.submit(lambda: torch.from_numpy(np.full(count, 0, np.float32)))
            worker.close()

    def write(self, state: dict[str, Json], engine: Engine, wait: bool) -> None:
        world, pieces = self.world, engine.pieces()
        if not wait:
            self.reserve(engine)
        if wait or not (buffer := self._buffer):
            if not wait and 4 * engine.saved_values >= WORTH_A_THREAD:
                log.info("The host has no room for a snapshot, so training waits for the checkpoint.")
            self._write(state, pieces, world)
            return
        snapshot = deque(world.locally(lambda: _snapshot(pieces, buffer)))
        state = self.checkpoints.storable(state)  # this also copies it
        worker = Worker("checkpoint")
        self._pending = worker.submit(lambda: self._write(state, _draining(snapshot), self._background_world))
        worker.close()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def has_finished(self) -> bool:
        """Whether a save in the background has ended on every rank, so that `wait` would return or raise at once."""
        return bool(self._pending and all(self.world.gather(self._pending.done())))

    def finish_within(self, seconds: float) -> None:
        futures.wait([self._pending] if self._pending else [], seconds)

    def _write(self, state: dict[str, Json], pieces: Iterator[Piece], world: World) -> None:
        checkpoints = self.checkpoints
        with ExitStack() as stack:
            folder, mark = world.on_main(lambda: self._begin(state, stack))
            same_disk = world.gather(_holds(folder / STATE, mark))

            def write_shard() -> Listing:
                with checkpoints.explaining(state):
                    return self._write_shard(folder, pieces, world, same_disk)

            listings = world.each(write_shard)
            world.on_main(lambda: checkpoints.complete(state, folder, listings))
        world.on_main(lambda: checkpoints.prune(self.settings.keep_checkpoints, self.settings.keep_best))

    def _begin(self, state: dict[str, Json], stack: ExitStack) -> tuple[Path, str]:
        """Creates the partial folder with a random marker. A rank that can read the marker shares rank 0's disk."""
        with self.checkpoints.explaining(state):
            folder = stack.enter_context(self.checkpoints.ledger.scratch(self.checkpoints.folder / "partial"))
            (folder / STATE).write_text(mark := secrets.token_hex(8), encoding="utf-8")
        return folder, mark

    def _write_shard(self, folder: Path, pieces: Iterator[Piece], world: World, same_disk: list[bool]) -> Listing:
        """Making pieces may be collective, so each rank consumes all of its own, even after a failure, then sends."""
        listing, place = Listing(), folder
        with ExitStack() as stack:
            try:
                if not same_disk[world.rank]:
                    place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlhf-share-")))
                for number, file in enumerate(in_files(checked(pieces))):
                    name = f"tensors-{number * world.size + world.rank:04d}.safetensors"
                    listing.files[name] = write_file(place / name, file)
                    listing.pieces += [StoredPiece(p.name, [*p.shape], p.start, p.values.numel(), name) for p in file]
            finally:
                deque(pieces, maxlen=0)
                self._send_to_main(
                    folder, [place / name for name in listing.files if place != folder], world, same_disk
                )
        return listing

    def _send_to_main(self, folder: Path, files: list[Path], world: World, same_disk: list[bool]) -> None:
        """Sends the files of ranks that do not share rank 0's disk to rank 0, which writes them."""
        if all(same_disk):
            return
        names, failure = world.gather([path.name for path in files]), None
        for path in files:
            world.send_to_main(path.read_bytes())
        for rank, name in ((rank, name) for rank, own in enumerate(names) for name in own if world.is_main):
            data = world.receive_from(rank)
            try:
                (folder / name).write_bytes(data)
            except OSError as error:  # the senders are still waiting
                failure = error
        if failure:
            raise failure


def _snapshot(pieces: Iterator[Piece], buffer: futures.Future[Tensor]) -> list[Piece]:
    """Copies the pieces into the reserved buffer. A rank with a larger shard than average allocates the rest."""
    copies = []
    try:
        free = buffer.result()
        for piece in checked(pieces):
            fits, count = len(free) >= piece.values.numel(), piece.values.numel()
            place, free = (free[:count], free[count:]) if fits else (torch.empty(count), free)
            copies.append(piece._replace(values=place.view(piece.values.shape).copy_(piece.values)))
        return copies
    finally:
        deque(pieces, maxlen=0)


def _draining(snapshot: deque[Piece]) -> Iterator[Piece]:
    while snapshot:
        yield snapshot.popleft()


def _holds(path: Path, text: str) -> bool:
    with suppress(OSError):
        return path.read_text(encoding="utf-8") == text
    return False
