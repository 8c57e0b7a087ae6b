"""Reuses the instances of an environment in TRL's form, which has no way to close one, as TRL does."""

import asyncio
import weakref
from dataclasses import dataclass

from rlhf.config.schema import Sampling
from rlhf.errors import BadSettings
from rlhf.rollout.calls import Caller
from rlhf.types import Json


@dataclass
class Seat:
    """An episode's thread, and the instance that was made on it."""

    caller: Caller
    instance: Json = None


class EnvironmentPool:
    keeps_until_scored = False  # a reward reads the instances, so they must not be reset before it has

    def __init__(self, settings: Sampling, reuses: bool) -> None:
        self.settings, self.reuses, self._slots = settings, reuses, asyncio.Semaphore(settings.tool_concurrency)
        self._idle: list[Seat] = []
        self._unscored: dict[int, Seat] = {}  # by the id of the instance
        weakref.finalize(self, _close, self._idle)

    def take(self, count: int) -> list[Seat]:
        if count + len(self._unscored) > self.settings.max_environments:
            raise BadSettings(too_many_environments(count + len(self._unscored), self.settings))
        return [
            self._idle.pop() if self._idle else Seat(Caller(self.settings.tool_timeout, self._slots))
            for _ in range(count)
        ]

    def put_back(self, seats: list[Seat], is_scored: bool = False) -> None:
        """For episodes that ended well. An instance that timed out may still be at work, so it is not reused."""
        for seat in seats:
            if not self.reuses or seat.caller.has_timed_out:
                seat.caller.close()
            elif self.keeps_until_scored and not is_scored:
                self._unscored[id(seat.instance)] = seat
            else:
                self._idle.append(seat)

    def release(self, instances: list[object] | None = None) -> None:
        """Once the rewards have read these instances, or with None all of them."""
        for key in list(self._unscored) if instances is None else map(id, instances):
            if seat := self._unscored.pop(key, None):
                self._idle.append(seat)


def too_many_environments(count: int, settings: Sampling) -> str:
    return (
        f"{count:,} environments would be open at once, since a reward reads `environments`, and the limit is "
        f"{settings.max_environments:,}. Raise `sampling.max_environments`, or sample fewer episodes at a time."
    )


def _close(seats: list[Seat]) -> None:
    for seat in seats:
        seat.caller.close()
