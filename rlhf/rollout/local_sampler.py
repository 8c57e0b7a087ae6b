"""The built-in sampler. It takes prompt ids, and returns sampled ids, their log-probs and each finish reason."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from rlhf.backends import backend_for
from rlhf.backends.out_of_memory import attempt, report_retry
from rlhf.config.schema import Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.linear import prepacking
from rlhf.models.layers.projections import merging
from rlhf.rollout.sampling import Dialogue, Response, Sampler, Waiting
from rlhf.rollout.scheduler import Row, Scheduler
from rlhf.types import Images, Prompt

CACHE_SHARE = 0.8  # of the free memory. The rest is for prefilling, the logits and the cache's growth.


class LocalSampler(Sampler):
    sees_images = True

    def __init_subclass__(cls) -> None:
        if "generate" in vars(cls) and "sees_images" not in vars(cls):  # images would bypass its own code
            cls.sees_images = False

    def __init__(self, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: int) -> None:
        super().__init__(chat, end_ids, settings, rows)
        self.sync_interval, self._cache_share = backend_for().sync_interval, CACHE_SHARE

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        return self.sample(self.model, prompts, generators, poll)

    def respond(
        self, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        if not (self.sees_images and any(images := [prompt.images for prompt in prompts])):
            return super().respond(prompts, generators, poll)
        return self.sample(self.model, [prompt.ids for prompt in prompts], generators, poll, images)

    def converse(self, dialogues: Sequence[Dialogue], waiting: Waiting, poll: Callable[[], None]) -> None:
        longest = max(
            [waiting.max_tokens, *(len(dialogue.turn.prompt) + dialogue.turn.limit for dialogue in dialogues)]
        )
        self._decode(self.model, [Row(dialogue.turn, dialogue) for dialogue in dialogues], longest, waiting, poll)

    def sample(
        self,
        model: LanguageModel,
        prompts: Sequence[Sequence[int]],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
        images: Sequence[Images] = (),
    ) -> list[Response]:
        """Each response depends only on its prompt and its generator. `poll` may raise to stop early."""
        given = zip(prompts, generators, images or [()] * len(prompts), strict=True)
        responses = [Response(ids, random, images=own) for ids, random, own in given]
        longest = max(map(len, prompts)) + self.settings.max_new_tokens
        self._decode(model, [Row(response) for response in responses], longest, Waiting(), poll)
        return responses

    @torch.no_grad()
    def _decode(
        self, model: LanguageModel, rows: list[Row], max_tokens: int, waiting: Waiting, poll: Callable[[], None]
    ) -> None:
        """After running out of memory, it decodes half as many rows at once from then on."""
        scheduler, count = Scheduler(self, model, rows, waiting, self.sync_interval), len(rows) or len(waiting)
        has_turns = not rows or bool(rows[0].dialogue)

        if not count:  # every agent has ended already
            return

        def run() -> None:
            with prepacking(model), merging(model):
                slots = min(self.rows, count)
                scheduler.run(slots, max_tokens, self._token_limit(model, slots, has_turns), poll)

        while failure := attempt(run):
            scheduler.recover()
            if (slots := min(self.rows, count)) == 1:
                raise failure
            self.rows, self._cache_share = slots // 2, self._cache_share * CACHE_SHARE
            report_retry("decoding", f"{self.rows} rows at once")

    def _token_limit(self, model: LanguageModel, slots: int, has_turns: bool) -> int | None:
        """With turns, half of the memory is for the caches of the dialogues that wait."""
        free, size = backend_for(model.device).free_memory(), model.bytes_per_token(self.keeps_states)
        if free is None or not size:
            return None
        return max(1, int(self._cache_share * (free - slots * model.bytes_per_row)) // size // (1 + has_turns))
