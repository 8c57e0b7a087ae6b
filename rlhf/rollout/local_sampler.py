"""The decode loop. It takes prompt ids, and returns sampled ids, their log-probs and each finish reason."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.backends import backend_for, to_device
from rlhf.config.schema import DecodeRows, Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.forward.packed_model import CachedDecoder, Past
from rlhf.models.language_model import Decoder, LanguageModel
from rlhf.models.layers.linear import prepacking
from rlhf.rollout.draws import Choice, noise_size
from rlhf.rollout.sampling import Dialogue, Response, Sampler, Waiting


class _Row(NamedTuple):
    turn: Response
    dialogue: Dialogue | None = None
    past: Past | None = None  # the KV cache of its earlier turns


class LocalSampler(Sampler):
    def __init__(self, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: DecodeRows) -> None:
        super().__init__(chat, end_ids, settings, rows)
        self.sync_interval = backend_for().sync_interval

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        return self.sample(self.model, prompts, generators, poll)

    def converse(self, dialogues: Sequence[Dialogue], waiting: Waiting, poll: Callable[[], None]) -> None:
        longest = max(len(dialogue.turn.prompt) + dialogue.turn.limit for dialogue in dialogues)
        self._decode(self.model, [_Row(dialogue.turn, dialogue) for dialogue in dialogues], longest, waiting, poll)

    def sample(
        self,
        model: LanguageModel,
        prompts: Sequence[Sequence[int]],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
    ) -> list[Response]:
        """Each response depends only on its prompt and its generator. `poll` may raise to stop early."""
        responses = [Response(ids, random) for ids, random in zip(prompts, generators, strict=True)]
        longest = max(map(len, prompts)) + self.settings.max_new_tokens
        self._decode(model, [_Row(response) for response in responses], longest, Waiting(), poll)
        return responses

    @torch.no_grad()
    def _decode(
        self, model: LanguageModel, rows: list[_Row], max_tokens: int, waiting: Waiting, poll: Callable[[], None]
    ) -> None:
        queue = deque(sorted(rows, key=lambda row: (-len(row.turn.prompt), row.turn.prompt)))
        slots = min(self._rows(model, max_tokens), len(rows))
        decoder = model.decoder(slots, max_tokens)
        live: list[_Row] = []
        pasts: dict[int, Past] = {}  # the KV caches of the dialogues that wait for a tool
        with prepacking(model):
            while queue or live or waiting:
                poll()
                # Each waiting dialogue holds a KV cache, so their number is capped.
                can_start = bool(queue) and (queue[0].past is not None or len(pasts) < slots)
                for dialogue, goes_on in reversed(waiting.answered(is_idle=not live and not can_start)):
                    past = pasts.pop(id(dialogue), None)
                    if goes_on:
                        queue.appendleft(_Row(dialogue.turn, dialogue, past))
                ready = [row for row in itertools.islice(queue, slots) if row.past or len(pasts) < slots]
                # A prefill pass reads all the weights, so wait until several rows can share it.
                if ready and decoder.room >= min(len(ready), max(1, slots // 8)):
                    live += self._admit(decoder, [queue.popleft() for _ in ready[: decoder.room]])
                if not live:
                    continue
                self._extend(decoder, [row.turn for row in live], model.device, noise_size(model.head.width))
                for slot, (turn, owner, _) in enumerate(live):
                    if turn.ending and owner and waiting.add(owner) and isinstance(decoder, CachedDecoder):
                        pasts[id(owner)] = decoder.cache.read(slot, len(turn.prompt) + len(turn.ids) - 1)
                if any(row.turn.ending for row in live):
                    kept = _compacted([row.turn.ending is None for row in live])
                    decoder.keep(kept)
                    live = [live[slot] for slot in kept]
        if isinstance(decoder, CachedDecoder):
            decoder.finish()

    def _admit(self, decoder: Decoder, rows: list[_Row]) -> list[_Row]:
        """Prefills the rows into free slots, and returns them in slot order."""
        for row in rows:
            row.turn.version, row.turn.limit = self.version, min(row.turn.limit, self.settings.max_new_tokens)
        resumed, new = [row for row in rows if row.past], [row for row in rows if not row.past]
        if isinstance(decoder, CachedDecoder):
            decoder.cache.make_room(max(len(row.turn.prompt) + row.turn.limit for row in rows))
            decoder.resume([row.turn.prompt for row in resumed], [row.past for row in resumed if row.past])
        if new:
            decoder.add([row.turn.prompt for row in new])
        return [row._replace(past=None) for row in (*resumed, *new)]

    def _rows(self, model: LanguageModel, max_tokens: int) -> int:
        if self.rows != "auto":
            return self.rows
        return backend_for(model.device).decode_rows(model.bytes_per_row(max_tokens))

    def _extend(self, decoder: Decoder, live: list[Response], device: torch.device, width: int) -> None:
        """Runs several decode steps, and then syncs with the device once."""
        settings, done = self.settings, [len(response.ids) for response in live]
        overruns = isinstance(decoder, CachedDecoder) and decoder.cache.overruns
        left = [response.limit - len(response.ids) for response in live]
        count = min(self.sync_interval, max(left) if overruns else min(left))
        choose = Choice(self.distribution, (settings.top_k, settings.top_p) if settings.truncates else None)
        tokens = to_device([(response.ids or response.prompt)[-1] for response in live], device)
        steps = to_device(done, device)
        drawn = []
        for offset in range(count):
            # The noise is drawn per step, so that the CPU draws it while the GPU runs the previous step.
            noise = to_device([r.generator.standard_exponential(width) for r in live], device, torch.float32)
            if isinstance(decoder, CachedDecoder):
                hidden, tokens, *rest = decoder.step_and_choose(choose, tokens, steps + offset, noise)
            else:
                hidden, logits = decoder.step(tokens)
                tokens, *rest = choose(logits, steps + offset, noise)
            drawn.append((hidden, tokens, *rest))
        states, *columns = (torch.stack(column, 1) for column in zip(*drawn, strict=True))
        table = torch.stack(columns, 1).tolist()  # fp32 holds an id exactly
        for response, state, (ids, logprobs, cutoffs) in zip(live, states, table, strict=True):
            self._record(response, state, list(map(int, ids)), logprobs, cutoffs)

    def _record(
        self, response: Response, hidden: Tensor, ids: list[int], logprobs: list[float], cutoffs: list[float]
    ) -> None:
        if response.hidden is None:
            response.hidden = hidden.new_empty(response.limit, hidden.shape[1])
        room = response.hidden[len(response.ids) : len(response.ids) + len(ids)]
        room.copy_(hidden[: len(room)])
        for token, logprob, cutoff in zip(ids, logprobs, cutoffs, strict=True):
            response.ids.append(token)
            response.logprobs.append(logprob)
            response.cutoffs.append(cutoff)
            ending = self.stops.ending(response.prompt, response.ids)
            if ending := ending or ("length" if len(response.ids) == response.limit else None):
                response.ending, response.text = ending, self.stops.text(response.prompt, response.ids, ending)
                response.hidden = response.hidden[: len(response.ids)].clone()
                return


def _compacted(alive: list[bool]) -> list[int]:
    """Returns the live rows' indices, with the last ones moved into the gaps and the rest left in place."""
    count = sum(alive)
    movers = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(movers) for row in range(count)]
