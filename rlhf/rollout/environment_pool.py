"""Reuses instances of a TRL-style environment, as TRL does, since that interface has no way to close one."""

import asyncio
import weakref
from dataclasses import dataclass

from rlhf.config.schema import Sampling
from rlhf.errors import BadSettings
from rlhf.rollout.calls import Caller
from rlhf.types import Json


@dataclass
class PoolEntry:
    """An episode's thread, and the instance that was made on it."""

    caller: Caller
    instance: Json = None


class EnvironmentPool:
    def __init__(self, settings: Sampling, reuses: bool) -> None:
        self.settings, self.reuses, self._slots = settings, reuses, asyncio.Semaphore(settings.tool_concurrency)
        self._idle: list[PoolEntry] = []
        self._unscored: dict[int, PoolEntry] = {}  # by the id of the instance
        weakref.finalize(self, _close, self._idle)

    def take(self, count: int) -> list[PoolEntry]:
        if count + len(self._unscored) > self.settings.max_environments:
            raise BadSettings(too_many_environments(count + len(self._unscored), self.settings))
        return [
            self._idle.pop() if self._idle else PoolEntry(Caller(self.settings.tool_timeout, self._slots))
            for _ in range(count)
        ]

    def recycle(self, entries: list[PoolEntry], keeps: bool) -> None:
        """Takes back finished episodes' entries. An instance that timed out may still be running, so it is dropped."""
        for entry in entries:
            if not self.reuses or entry.caller.has_timed_out:
                entry.caller.close()
            elif keeps:  # until `release`
                self._unscored[id(entry.instance)] = entry
            else:
                self._idle.append(entry)

    def release(self, instances: list[object] | None = None) -> None:
        for key in list(self._unscored) if instances is None else map(id, instances):
            if entry := self._unscored.pop(key, None):
                self._idle.append(entry)


def too_many_environments(count: int, settings: Sampling) -> str:
    return (
        f"{count:,} environments would be open at once, since a reward reads `environments`, and the limit is "
        f"{settings.max_environments:,}. Raise `sampling.max_environments`, or sample fewer episodes at a time."
    )


def _close(entries: list[PoolEntry]) -> None:
    for entry in entries:
        entry.caller.close()
