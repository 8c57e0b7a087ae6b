"""A sampler that sends its requests to a pool of vLLM servers."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from concurrent import futures

import numpy as np

from reward_models.event_loop import gathered, user_loop
from rlhf.config.schema import Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.language_model import LanguageModel
from rlhf.rollout.calls import run_best_effort, run_to_end
from rlhf.rollout.sampling import Dialogue, Response, Sampler, Waiting, refuse_images
from rlhf.rollout.served.client import Client, Completion, Fault
from rlhf.rollout.served.pool import Pool, Weights
from rlhf.rollout.stops import Ending, StopRules
from rlhf.world import World


class ServedSampler(Sampler):
    is_remote = True
    weights: Weights

    def __init__(self, pool: Pool, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: int) -> None:
        super().__init__(chat, end_ids, settings, rows)
        self.pool = pool

    def load_weights(self, model: LanguageModel, version: int) -> None:
        self.weights, self.version = self.pool.publish(model, version), version

    def pinned(self) -> Callable[[World, Callable[[], None]], Sampler]:
        snapshot = copy.copy(self)

        def activated(world: World, poll: Callable[[], None]) -> Sampler:
            world.on_main(lambda: run_to_end(self.pool.activate(snapshot.weights), poll))
            return snapshot

        return activated

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        responses = [Response(prompt, generator) for prompt, generator in zip(prompts, generators, strict=True)]
        run_to_end(gathered([self._fill(response) for response in responses]), poll)
        return responses

    def converse(self, dialogues: Sequence[Dialogue], waiting: Waiting, poll: Callable[[], None]) -> None:
        """Sends each turn in full. The server's prefix cache avoids recomputing the earlier turns."""
        asked: dict[futures.Future[None], Dialogue] = {}
        try:
            while dialogues or asked or waiting:
                poll()
                refuse_images([dialogue.turn for dialogue in dialogues])
                asked |= {asyncio.run_coroutine_threadsafe(self._fill(d.turn), user_loop()): d for d in dialogues}
                for future in futures.wait(asked, 0.01, futures.FIRST_COMPLETED).done:
                    future.result()
                    waiting.add(asked.pop(future))
                dialogues = [dialogue for dialogue, goes_on in waiting.answered(is_idle=not asked) if goes_on]
        finally:
            for future in asked:
                future.cancel()

    def close(self) -> None:
        run_best_effort(self.pool.close(), seconds=30)
        self.pool.transfer.close()

    async def _fill(self, response: Response) -> None:
        settings, limit = self.settings, min(response.limit, self.settings.max_new_tokens)
        stops = self.stops.including(response.stop)
        options = {
            "max_tokens": limit,
            "min_tokens": min(settings.min_new_tokens, limit),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "stop_token_ids": list(self.distribution.end_ids),
            "stop": list(stops.strings),
            "skip_special_tokens": False,  # a stop string may be one
            "seed": int(response.generator.integers(2**62)),  # so a retry gives the same response
        }

        async def request(client: Client, model: str) -> tuple[Completion, Ending]:
            for _ in range(8):
                completion = await client.complete(model, response.prompt, **options)
                if (highest := max(completion.ids)) < self.distribution.vocabulary:
                    return completion, _cut_at_ending(stops, response.prompt, completion, limit)
                if highest >= self.weights.rows:
                    raise Fault(f"it sampled the id {highest}, and the model has {self.weights.rows} embeddings")
                options["seed"] = int(response.generator.integers(2**62))
            raise Fault("it keeps sampling rows of the embedding that have no token")

        completion, response.ending = await self.pool.ask(self.weights, request)
        response.ids, response.logprobs, response.version = completion.ids, completion.logprobs, self.version
        response.text = stops.text(response.prompt, response.ids, response.ending)


def _cut_at_ending(stops: StopRules, prompt: Sequence[int], completion: Completion, limit: int) -> Ending:
    """Truncates the completion where the local sampler would stop, and returns the finish reason."""
    ids, ending = stops.cut(prompt, completion.ids[:limit])
    completion.ids, completion.logprobs = ids, completion.logprobs[: len(ids)]
    if ending:
        return ending
    if completion.is_truncated or len(ids) == limit:
        return "length"
    # The server's own decoding may show a stop string where ours does not.
    if stops.strings:
        return "stop"
    raise Fault(f"it says that a response stopped, at the id {ids[-1]}, which ends none")
