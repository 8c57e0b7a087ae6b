"""Carries agents' requests from the endpoint's event loop to the sampler's thread, and the replies back."""

import asyncio
import logging
import threading
import time
from collections.abc import Collection
from concurrent import futures
from dataclasses import dataclass, field

from rlhf.rollout.sampling import Dialogue, Response, Waiting

log = logging.getLogger(__name__)

# Requests are gathered into one batch until there is a pause between them, but never for long.
_QUIET_SECONDS, _GATHERING_SECONDS = 0.05, 1.0
_STALLED_SECONDS = 30.0


@dataclass(eq=False)
class Slot:
    """A segment as the sampler sees it. The sampler keeps its KV cache from one turn to the next."""

    rollout: int
    turn: Response
    sampled: futures.Future[None] = field(default_factory=futures.Future)
    is_released: bool = False


class Inbox(Waiting):
    """It counts as not empty until every rollout of the batch has ended, since any of them may ask again."""

    is_open_ended = True

    def __init__(self, rollouts: int, at_once: int, max_tokens: int, lockstep: bool) -> None:
        super().__init__(lockstep)
        self.max_tokens, self._left, self._at_once = max_tokens, rollouts, at_once
        self._changed = threading.Condition()
        self._asked: list[Slot] = []
        self._released: list[Slot] = []
        self._first_at = self._last_at = 0.0

    def __len__(self) -> int:
        return min(self._left, self._at_once)

    def put(self, slot: Slot, turn: Response) -> asyncio.Future[None]:
        with self._changed:
            slot.turn, slot.sampled, self._last_at = turn, futures.Future(), time.monotonic()
            self._first_at = self._first_at if self._asked else self._last_at
            self._asked.append(slot)
            self._changed.notify()
            return asyncio.wrap_future(slot.sampled)

    def release(self, slots: Collection[Slot]) -> None:
        with self._changed:
            for slot in slots:
                slot.is_released = True
            self._asked = [slot for slot in self._asked if not slot.is_released]
            self._released += slots

    def end_rollout(self) -> None:
        with self._changed:
            self._left -= 1
            self._changed.notify()

    def add(self, slot: Slot) -> bool:  # type: ignore[override]
        slot.sampled.set_result(None)
        return not slot.is_released

    def answered(self, is_idle: bool) -> list[tuple[Dialogue, bool]]:
        with self._changed:
            if is_idle:
                start = time.perf_counter()
                self._changed.wait_for(self._is_ready, _QUIET_SECONDS / 2)
                self.idle_seconds += time.perf_counter() - start
            events: list[tuple[Slot, bool]] = [(slot, False) for slot in self._released]
            self._released = []
            if (is_idle or not self.lockstep) and self._is_ready():
                # The rollouts of a group end up side by side, and so share the pass over their prompt.
                events += [(slot, True) for slot in sorted(self._asked, key=lambda slot: slot.rollout)]
                self._asked = []
        return events  # type: ignore[return-value]

    def _is_ready(self) -> bool:
        if len({slot.rollout for slot in self._asked}) >= len(self):
            return True
        now = time.monotonic()
        if self.lockstep and self._asked and now > self._last_at + _STALLED_SECONDS:
            self._last_at = now + 10 * _STALLED_SECONDS  # so that it is not said at every step
            log.warning(
                "With `train.deterministic`, nothing is sampled until every rollout has a request open, and some have "
                "none. If the agent limits how many run at once, set `sampling.max_environments` to that limit."
            )
        is_due = now > min(self._last_at + _QUIET_SECONDS, self._first_at + _GATHERING_SECONDS)
        return bool(self._asked) and is_due and not self.lockstep
