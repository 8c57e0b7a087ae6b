"""The sampler whose work a pool of servers does."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from concurrent import futures

import numpy as np

from reward_models.event_loop import gathered, user_loop
from rlhf.config.schema import DecodeRows, Sampling
from rlhf.data.chat import ChatFormat
from rlhf.models.language_model import LanguageModel
from rlhf.rollout.calls import attempt, run_to_end
from rlhf.rollout.sampling import Dialogue, Response, Sampler, Waiting
from rlhf.rollout.served.client import Client, Fault
from rlhf.rollout.served.pool import Pool, Weights
from rlhf.world import World, whole


class ServedSampler(Sampler):
    is_remote = True
    weights: Weights

    def __init__(
        self, pool: Pool, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: DecodeRows
    ) -> None:
        super().__init__(chat, end_ids, settings, rows)
        self.pool = pool

    def load_weights(self, model: LanguageModel, version: int) -> None:
        self.weights, self.version = self.pool.publish(model, version, whole), version

    def pinned(self) -> Callable[[World, Callable[[], None]], Sampler]:
        twin = copy.copy(self)

        def activated(world: World, poll: Callable[[], None]) -> Sampler:
            world.on_main(lambda: run_to_end(self.pool.activate(twin.weights), poll))
            return twin

        return activated

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        responses = [Response(prompt, generator) for prompt, generator in zip(prompts, generators, strict=True)]
        run_to_end(gathered([self._fill(response) for response in responses]), poll)
        return responses

    def converse(self, dialogues: Sequence[Dialogue], waiting: Waiting, poll: Callable[[], None]) -> None:
        """The server's prefix cache spares it the earlier turns."""
        asked: dict[futures.Future[None], Dialogue] = {}
        try:
            while dialogues or asked or waiting:
                poll()
                asked |= {asyncio.run_coroutine_threadsafe(self._fill(d.turn), user_loop()): d for d in dialogues}
                for future in futures.wait(asked, 0.01, futures.FIRST_COMPLETED).done:
                    future.result()
                    waiting.add(asked.pop(future))
                dialogues = [dialogue for dialogue, goes_on in waiting.answered(is_idle=not asked) if goes_on]
        finally:
            for future in asked:
                future.cancel()

    def close(self) -> None:
        attempt(self.pool.close(), seconds=30)
        self.pool.transfer.close()

    async def _fill(self, response: Response) -> None:
        settings, limit = self.settings, min(response.limit, self.settings.max_new_tokens)
        options = {
            "max_tokens": limit,
            "min_tokens": min(settings.min_new_tokens, limit),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "stop_token_ids": list(self.distribution.end_ids),
            "stop": settings.stop,
            "skip_special_tokens": False,  # a stop string may be one
            "seed": int(response.generator.integers(2**62)),  # so a retry gives the same response
        }

        async def request(client: Client, model: str) -> tuple[list[int], list[float]]:
            for _ in range(8):
                ids, logprobs = await client.complete(model, response.prompt, **options)
                if max(ids) < self.distribution.vocabulary:
                    return ids, logprobs
                options["seed"] = int(response.generator.integers(2**62))
            raise Fault("it keeps sampling rows of the embedding that have no token")

        ids, logprobs = await self.pool.ask(self.weights, request)
        for token, logprob in zip(ids[:limit], logprobs, strict=False):
            response.ids.append(token)
            response.logprobs.append(logprob)
            if ending := self.stops.ending(response.prompt, response.ids):
                break
        response.ending = ending or ("length" if len(response.ids) == limit else "stop")
        response.text, response.version = self.stops.text(response.prompt, response.ids, response.ending), self.version
