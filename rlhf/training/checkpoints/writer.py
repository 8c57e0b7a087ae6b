"""Writes a checkpoint: each rank its own share, from a snapshot, while training goes on.

`torch.distributed.checkpoint` would put a pickle in it.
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
from rlhf.training.checkpoints.store import Checkpoints, Listing, checked, in_files, write_file
from rlhf.training.engines.base import Engine, Piece
from rlhf.training.host_memory import free_host_memory
from rlhf.types import Json
from rlhf.worker import Worker
from rlhf.world import World

log = logging.getLogger(__name__)

WORTH_A_THREAD = 1 << 26  # bytes in all


class Writer:
    def __init__(self, checkpoints: Checkpoints, settings: Train, world: World) -> None:
        self.checkpoints, self.settings, self.world = checkpoints, settings, world
        self._beside = world.twin(settings.timeout)
        self._under_way: futures.Future[None] | None = None
        self._room: futures.Future[Tensor] | None = None

    def reserve(self, engine: Engine) -> None:
        """Gets the memory of the snapshots ready beside training: its first use takes far longer than a copy."""
        if not self._room and self._has_room(engine):
            worker, count = Worker("snapshot"), engine.saved_values // self.world.size
            self._room = worker.submit(lambda: torch.from_numpy(np.full(count, 0, np.float32)))
            worker.close()

    def write(self, state: dict[str, Json], engine: Engine, wait: bool) -> None:
        world, pieces = self.world, engine.pieces()
        if not wait:
            self.reserve(engine)
        if wait or not (room := self._room):
            if not wait and 4 * engine.saved_values >= WORTH_A_THREAD:
                log.info("The host has no room for a snapshot, so training waits for the checkpoint.")
            self._write(state, pieces, world)
            return
        snapshot = deque(world.locally(lambda: _snapshot(pieces, room)))
        state = self.checkpoints.storable(state)  # which is a copy too
        worker = Worker("checkpoint")
        self._under_way = worker.submit(lambda: self._write(state, _emptying(snapshot), self._beside))
        worker.close()

    def wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()

    def has_finished(self) -> bool:
        """Whether a save in the background has ended on every rank, so that `wait` would return or raise at once."""
        return bool(self._under_way and all(self.world.gather(self._under_way.done())))

    def outlast(self, seconds: float) -> None:
        futures.wait([self._under_way] if self._under_way else [], seconds)

    def _has_room(self, engine: Engine) -> bool:
        size, world = 4 * engine.saved_values, self.world
        return size >= WORTH_A_THREAD and all(
            world.gather(2 * size * world.local_size / world.size < free_host_memory())
        )

    def _write(self, state: dict[str, Json], pieces: Iterator[Piece], world: World) -> None:
        checkpoints = self.checkpoints
        with ExitStack() as stack:
            folder, mark = world.on_main(lambda: self._begin(state, stack))
            sees_it = world.gather(_holds(folder / STATE, mark))

            def write_share() -> Listing:
                with checkpoints.explaining(state):
                    return self._write_share(folder, pieces, world, sees_it)

            listings = world.each(write_share)
            world.on_main(lambda: checkpoints.complete(state, folder, listings))
        world.on_main(lambda: checkpoints.prune(self.settings.keep_checkpoints, self.settings.keep_best))

    def _begin(self, state: dict[str, Json], stack: ExitStack) -> tuple[Path, str]:
        """A rank that finds the mark there shares rank 0's disk."""
        with self.checkpoints.explaining(state):
            folder = stack.enter_context(self.checkpoints.ledger.scratch(self.checkpoints.folder / "partial"))
            (folder / STATE).write_text(mark := secrets.token_hex(8), encoding="utf-8")
        return folder, mark

    def _write_share(self, folder: Path, pieces: Iterator[Piece], world: World, sees_it: list[bool]) -> Listing:
        """Making the pieces may take every rank, so each runs through all its own, whatever fails, and sends last."""
        listing, place = Listing(), folder
        with ExitStack() as stack:
            try:
                if not sees_it[world.rank]:
                    place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlhf-share-")))
                for number, file in enumerate(in_files(checked(pieces))):
                    name = f"tensors-{number * world.size + world.rank:04d}.safetensors"
                    listing.add(name, file, write_file(place / name, file))
            finally:
                deque(pieces, maxlen=0)
                self._forward(folder, [place / name for name in listing.files if place != folder], world, sees_it)
        return listing

    def _forward(self, folder: Path, files: list[Path], world: World, sees_it: list[bool]) -> None:
        """The files of hosts with a disk of their own go through rank 0."""
        if all(sees_it):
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


def _snapshot(pieces: Iterator[Piece], room: futures.Future[Tensor]) -> list[Piece]:
    """A rank whose share is above the average gets new memory for the rest."""
    copies = []
    try:
        free = room.result()
        for piece in checked(pieces):
            fits, count = len(free) >= piece.values.numel(), piece.values.numel()
            place, free = (free[:count], free[count:]) if fits else (torch.empty(count), free)
            copies.append(piece._replace(values=place.view(piece.values.shape).copy_(piece.values)))
        return copies
    finally:
        deque(pieces, maxlen=0)


def _emptying(snapshot: deque[Piece]) -> Iterator[Piece]:
    while snapshot:
        yield snapshot.popleft()


def _holds(path: Path, text: str) -> bool:
    with suppress(OSError):
        return path.read_text(encoding="utf-8") == text
    return False
