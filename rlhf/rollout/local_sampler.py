"""The decode loop: prompt ids in; sampled ids, their log-probs and the reason each response ended out."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf.backends import backend_for, to_device
from rlhf.config.schema import Sampling
from rlhf.data.chat import ChatFormat
from rlhf.models.language_model import Decoder, LanguageModel
from rlhf.models.linear import prepacking
from rlhf.rollout.draws import draw, noise_size, truncate_
from rlhf.rollout.sampling import Response, Sampler


class LocalSampler(Sampler):
    def __init__(self, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: int) -> None:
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
        slots = min(self.rows, len(responses))
        decoder = model.decoder(slots, len(waiting[0].prompt) + limit)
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
        return responses

    def _extend(self, decoder: Decoder, live: list[Response], device: torch.device, width: int) -> None:
        limit, done = self.settings.max_new_tokens, [len(response.ids) for response in live]
        count = min(self.steps_per_look, limit - max(done))
        tokens = to_device([(response.ids or response.prompt)[-1] for response in live], device)
        steps = to_device(done, device)
        noise = to_device([r.generator.standard_exponential((count, width)) for r in live], device, torch.float32)
        drawn = []
        for offset in range(count):
            hidden, logits = decoder.step(tokens)
            probabilities = self.distribution.probabilities_(logits, steps + offset)
            cutoffs = torch.zeros(len(live), device=device)
            if self.settings.truncates:
                cutoffs = truncate_(probabilities, self.settings.top_k, self.settings.top_p)
            tokens = draw(probabilities, noise[:, offset]).clamp_(max=self.distribution.vocabulary - 1)
            drawn.append((tokens, probabilities.gather(1, tokens[:, None])[:, 0].log(), cutoffs, hidden))
        ids, chosen, floors, states = (torch.stack(column, 1) for column in zip(*drawn, strict=True))
        for response, state, *row in zip(live, states, ids.tolist(), chosen.tolist(), floors.tolist(), strict=True):
            self._record(response, state, *row)

    def _record(
        self, response: Response, hidden: Tensor, ids: list[int], logprobs: list[float], cutoffs: list[float]
    ) -> None:
        if response.hidden is None:
            response.hidden = hidden.new_empty(self.settings.max_new_tokens, hidden.shape[1])
        response.hidden[len(response.ids) : len(response.ids) + len(ids)] = hidden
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
