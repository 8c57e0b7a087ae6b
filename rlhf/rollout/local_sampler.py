"""The decode loop: prompt ids in; sampled ids, their log-probs and the reason each response ended out."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.backends import backend_for, to_device
from rlhf.config.schema import DecodeRows, Sampling
from rlhf.data.chat import ChatFormat
from rlhf.models.language_model import Decoder, LanguageModel
from rlhf.models.linear import prepacking
from rlhf.models.packed_model import CachedDecoder
from rlhf.rollout.draws import Choice, noise_size
from rlhf.rollout.sampling import Response, Sampler


class LocalSampler(Sampler):
    def __init__(self, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: DecodeRows) -> None:
        super().__init__(chat, end_ids, settings, rows)
        self.steps_per_look = backend_for().steps_per_look

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        return self.sample(self.model, prompts, generators, poll)

    @torch.no_grad()
    def sample(
        self,
        model: LanguageModel,
        prompts: Sequence[Sequence[int]],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
    ) -> list[Response]:
        """Each response depends only on its prompt and its generator. `poll` may raise to stop early."""
        limit = self.settings.max_new_tokens
        responses = [
            Response(ids, random, version=self.version) for ids, random in zip(prompts, generators, strict=True)
        ]
        waiting = deque(sorted(responses, key=lambda response: (-len(response.prompt), response.prompt)))
        max_tokens = len(waiting[0].prompt) + limit
        slots = min(self._rows(model, max_tokens), len(responses))
        decoder = model.decoder(slots, max_tokens)
        live: list[Response] = []
        with prepacking(model):
            while waiting or live:
                poll()
                # A prefill pass reads all the weights, so it waits until it is worth a few rows.
                if waiting and decoder.room >= min(len(waiting), max(1, slots // 8)):
                    joining = [waiting.popleft() for _ in range(min(len(waiting), decoder.room))]
                    decoder.add([response.prompt for response in joining])
                    live += joining
                self._extend(decoder, live, model.device, noise_size(model.head.width))
                if any(response.ending for response in live):
                    rows = _compacted([response.ending is None for response in live])
                    decoder.keep(rows)
                    live = [live[row] for row in rows]
        if isinstance(decoder, CachedDecoder):
            decoder.finish()
        return responses

    def _rows(self, model: LanguageModel, max_tokens: int) -> int:
        if self.rows != "auto":
            return self.rows
        return backend_for(model.device).decode_rows(model.bytes_per_row(max_tokens))

    def _extend(self, decoder: Decoder, live: list[Response], device: torch.device, width: int) -> None:
        """Takes some steps, and then waits for the device once."""
        settings, done = self.settings, [len(response.ids) for response in live]
        overruns = isinstance(decoder, CachedDecoder) and decoder.cache.overruns
        count = min(self.steps_per_look, settings.max_new_tokens - (min(done) if overruns else max(done)))
        choose = Choice(self.distribution, (settings.top_k, settings.top_p) if settings.truncates else None)
        tokens = to_device([(response.ids or response.prompt)[-1] for response in live], device)
        steps = to_device(done, device)
        drawn = []
        for offset in range(count):
            # Step by step, so that the host draws these while a GPU is busy with the step before.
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
            response.hidden = hidden.new_empty(self.settings.max_new_tokens, hidden.shape[1])
        room = response.hidden[len(response.ids) : len(response.ids) + len(ids)]
        room.copy_(hidden[: len(room)])
        for token, logprob, cutoff in zip(ids, logprobs, cutoffs, strict=True):
            response.ids.append(token)
            response.logprobs.append(logprob)
            response.cutoffs.append(cutoff)
            if ending := self.stops.ending(response.prompt, response.ids):
                response.ending, response.text = ending, self.stops.text(response.prompt, response.ids, ending)
                response.hidden = response.hidden[: len(response.ids)].clone()
                return


def _compacted(alive: list[bool]) -> list[int]:
    """The live rows, with the last ones moved into the gaps and the rest left in place."""
    count = sum(alive)
    movers = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(movers) for row in range(count)]
