"""Decides which responses are being decoded: it admits, pauses and retires rows between bursts of steps."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlhf.models.forward.packed_model import CachedDecoder, Past, Routes
from rlhf.models.image_check import check_plain_path
from rlhf.models.language_model import LanguageModel
from rlhf.rollout.bursts import NO_BURST, Burst
from rlhf.rollout.draws import Choice, noise_size
from rlhf.rollout.sampling import Dialogue, Response, Sampler, Waiting
from rlhf.types import Ints

# Shares of the KV cache. The gap between them keeps a paused row from coming straight back.
_ADMIT_BELOW, _PAUSE_UNTIL = 0.75, 0.9
_HEADROOM = 32  # tokens for each row, which cover the steps in flight and a new page


@dataclass
class Row:
    turn: Response
    dialogue: Dialogue | None = None
    past: Past | None = None  # the KV cache of its earlier turns
    states: list[Tensor] = field(default_factory=list)
    prompt_routes: Routes | None = None
    step_routes: list[Ints] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first_draw = self.turn.generator.bit_generator.state

    def __len__(self) -> int:
        return len(self.turn.prompt) + len(self.turn.ids)

    @property
    def context(self) -> tuple[Sequence[int], list[str]]:
        """Rows with the same one share their prefill."""
        return self.turn.prompt, [each.image.digest for each in self.turn.images]

    def start_over(self) -> None:
        turn, self.past, self.states, self.prompt_routes, self.step_routes = self.turn, None, [], None, []
        turn.ids, turn.logprobs, turn.cutoffs, turn.generator.bit_generator.state = [], [], [], self._first_draw

    def finish(self) -> None:
        """Gives the turn what was recorded for it. The last burst may have run past its end."""
        turn, count = self.turn, len(self.turn.ids)
        turn.hidden, self.states = torch.cat(self.states)[:count] if self.states else None, []
        if self.step_routes:
            prefilled = [self.prompt_routes()] if self.prompt_routes else []
            turn.routes = np.concatenate([*prefilled, np.concatenate(self.step_routes)[:count]])
        self.prompt_routes, self.step_routes = None, []


class Scheduler:
    """On a GPU the host reads each burst while the next one runs, so the device never waits for it."""

    def __init__(
        self, sampler: Sampler, model: LanguageModel, rows: Sequence[Row], waiting: Waiting, burst_steps: int
    ) -> None:
        self.sampler, self.model, self.waiting, self.burst_steps = sampler, model, waiting, burst_steps
        settings = sampler.settings
        self.choose = Choice(sampler.distribution, (settings.top_k, settings.top_p) if settings.truncates else None)
        self.queue = deque(sorted(rows, key=lambda row: (-len(row.turn.prompt), row.context)))
        self.live: list[Row] = []  # in slot order
        self.pasts: dict[int, Past] = {}  # the KV caches of the dialogues that wait for a tool

    def run(self, slots: int, max_tokens: int, token_limit: int | None, poll: Callable[[], None]) -> None:
        """`token_limit` is how many tokens the KV cache has memory for."""
        self.decoder, self.slots, self.unread = self.model.decoder(slots, max_tokens), slots, NO_BURST
        self.cache = self.decoder.cache if isinstance(self.decoder, CachedDecoder) else None
        self.is_paged = bool(self.cache and self.cache.overruns)
        self.token_limit = token_limit if self.is_paged else None
        if self.cache and self.token_limit:
            self.cache.token_limit = self.token_limit
        while self.queue or self.live or self.waiting:
            poll()
            self._schedule()
            if self.live:
                self._step()
        if isinstance(self.decoder, CachedDecoder):
            self.decoder.finish()

    def recover(self) -> None:
        """Frees the cache after `run` has failed. The unfinished rows start again, and draw the same tokens."""
        vars(self).pop("decoder", None)
        self.cache, self.unread, self.pasts = None, NO_BURST, {}
        self._hand_over()
        self.queue.extendleft(row for row in reversed(self.live) if not row.turn.ending)
        self.live = []
        for row in self.queue:
            row.start_over()

    def _schedule(self) -> None:
        queue, pasts, slots = self.queue, self.pasts, self.slots
        # Each waiting dialogue holds a KV cache, so their number is capped. An agent's may never go on, and so it
        # loses its cache instead of holding up the others.
        is_open_ended, arrived = self.waiting.is_open_ended, list[Row]()
        can_start = bool(queue) and (is_open_ended or queue[0].past is not None or len(pasts) < slots)
        for dialogue, goes_on in self.waiting.answered(is_idle=not self.live and not can_start):
            past = pasts.pop(id(dialogue), None)
            arrived += [Row(dialogue.turn, dialogue, past)] if goes_on else []
        queue.extendleft(row for row in reversed(arrived) if row.past or not is_open_ended)
        if is_open_ended:
            queue.extend(row for row in arrived if not row.past)
            for oldest in list(pasts)[:-slots]:
                del pasts[oldest]
        ready = [row for row in itertools.islice(queue, slots) if is_open_ended or row.past or len(pasts) < slots]
        # A prefill pass reads all the weights, so wait until several rows can share it.
        if ready and self.decoder.room >= min(len(ready), max(1, slots // 8)):
            self._admit([queue.popleft() for _ in range(self._fitting(ready[: self.decoder.room]))])

    def _fitting(self, rows: list[Row]) -> int:
        """Returns how many of the rows the cache has room for. An empty cache takes at least one."""
        if not (self.cache and self.token_limit):
            return len(rows)
        room = _ADMIT_BELOW * self.token_limit - self.cache.held_tokens()
        for count, row in enumerate(rows):
            is_fork = count and not (row.turn.ids or row.past) and row.context == rows[count - 1].context
            if (room := room - _HEADROOM - (0 if is_fork else len(row))) < 0:
                return count if self.live else max(count, 1)
        return len(rows)

    def _admit(self, rows: list[Row]) -> None:
        """Prefills the rows into free slots."""
        resumed, new = [row for row in rows if row.past], [row for row in rows if not row.past]
        self.live += resumed + new
        for turn in (row.turn for row in rows):
            turn.version, turn.limit = self.sampler.version, min(turn.limit, self.sampler.settings.max_new_tokens)
        if rows and isinstance(self.decoder, CachedDecoder):
            self.decoder.cache.make_room(max(len(row.turn.prompt) + row.turn.limit for row in rows))
            pasts, images = [row.past for row in resumed if row.past], [row.turn.images for row in resumed]
            self.decoder.resume([row.turn.prompt for row in resumed], pasts, images)
        if any(row.turn.images for row in new):  # the first image may come from a tool
            check_plain_path(self.model, self.sampler.stops.chat)
        if new:
            self.decoder.add([[*row.turn.prompt, *row.turn.ids] for row in new], [row.turn.images for row in new])
        for row in resumed:
            row.past = None
        for slot, routes in self.decoder.take_routes().items() if isinstance(self.decoder, CachedDecoder) else ():
            if not self.live[slot].turn.ids:  # a paused row keeps the routes that it was sampled with
                self.live[slot].prompt_routes = routes

    def _step(self) -> None:
        turns, earlier = [row.turn for row in self.live], self.unread
        left = [turn.limit - len(turn.ids) - earlier.steps_of(turn) for turn in turns]
        self.unread = NO_BURST
        if (count := min(self.burst_steps, max(left) if self.is_paged else min(left))) > 0:
            self.unread = Burst(turns, count)
            self.unread.launch(self.decoder, self.choose, noise_size(self.model.head.width), self.model.device, earlier)
        self._read(earlier)
        if (excess := self._excess_tokens()) or not self.is_paged:
            self._read(self.unread)
            self.unread = NO_BURST
        for slot, dialogue in self._hand_over():
            self._keep_past(slot, dialogue)
        paused = self._pause(excess)
        if not all(stays := [not row.turn.ending and slot not in paused for slot, row in enumerate(self.live)]):
            kept = _compacted(stays)
            self.live = [self.live[slot] for slot in kept]
            self.decoder.keep(kept)

    def _read(self, burst: Burst) -> None:
        rows = {id(row.turn): row for row in self.live}
        for turn, states, routes, (ids, logprobs, cutoffs) in burst.read(self.sampler.keeps_states):
            if turn.ending:
                continue
            row, stops = rows[id(turn)], self.sampler.stops.including(turn.stop)
            row.states += [] if states is None else [states]
            row.step_routes += [] if routes is None else [routes]
            for token, logprob, cutoff in zip(ids, logprobs, cutoffs, strict=True):
                turn.ids.append(int(token))
                turn.logprobs.append(logprob)
                turn.cutoffs.append(cutoff)
                if ending := stops.ending(turn.prompt, turn.ids) or ("length" if len(turn.ids) == turn.limit else None):
                    row.finish()
                    turn.ending, turn.text = ending, stops.text(turn.prompt, turn.ids, ending)
                    break

    def _hand_over(self) -> list[tuple[int, Dialogue]]:
        """Starts the answer to each finished turn. Returns the slots and dialogues that now wait for one."""
        found = []
        for slot, row in enumerate(self.live):
            if row.turn.ending and (dialogue := row.dialogue):
                row.dialogue = None
                found += [(slot, dialogue)] if self.waiting.add(dialogue) else []
        return found

    def _keep_past(self, slot: int, dialogue: Dialogue) -> None:
        """The copies get as much memory as the cache. A dialogue that finds none left is prefilled again."""
        length = len(self.live[slot]) - 1
        if self.token_limit:
            pasts = (*self.pasts.values(), *(row.past for row in self.queue if row.past))
            if length + sum(past[0].shape[1] for past in pasts) > self.token_limit:
                return
        if self.cache and not self.cache.states:  # a recurrent state has run on past the turn's end
            self.pasts[id(dialogue)] = self.cache.read(slot, length)

    def _excess_tokens(self) -> int:
        """Returns how many tokens must leave the cache, or 0 if it has room for the next steps."""
        if not (self.cache and self.token_limit) or len(self.live) == 1:
            return 0
        needed = self.cache.held_tokens() + _HEADROOM * len(self.live)
        return needed - int(_PAUSE_UNTIL * self.token_limit) if needed > self.token_limit else 0

    def _pause(self, excess: int) -> set[int]:
        """Queues the shortest rows again, since they cost least to prefill later. Returns their slots."""
        paused: set[int] = set()
        if excess:
            excess -= sum(len(row) for row in self.live if row.turn.ending)
            going = sorted((len(row), slot) for slot, row in enumerate(self.live) if not row.turn.ending)
            for length, slot in going[:-1]:
                if excess > 0:
                    excess -= length + _HEADROOM
                    paused.add(slot)
                    self.queue.appendleft(self.live[slot])
        return paused


def _compacted(alive: list[bool]) -> list[int]:
    """Returns the live rows' indices, with the last ones moved into the gaps and the rest left in place."""
    count = sum(alive)
    movers = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(movers) for row in range(count)]
