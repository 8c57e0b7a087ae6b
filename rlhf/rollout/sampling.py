"""The interface between the trainer and a sampler."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from reward_models.contract import Sample
from rlhf.config.schema import Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import BadSettings
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.rollout.stops import Ending, StopRules
from rlhf.types import Images, Ints, Prompt, Tokens
from rlhf.world import World

NO_IMAGES = "Only the built-in sampler takes images, so remove `sampling.server` and `sampling.sampler`."


@dataclass
class Response:
    prompt: Sequence[int]
    generator: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the temperature, before top-k and top-p
    cutoffs: list[float] = field(default_factory=list)  # optional: the lowest probability that top-k and top-p kept
    ending: Ending | None = None
    text: str = ""
    hidden: Tensor | None = None  # optional: [tokens, size], which saves the trainer a forward pass
    routes: Ints | None = (
        None  # optional: the experts of the input tokens, or of the last ones if a cache held the rest
    )
    version: int = 0  # the version of the weights that sampled it
    limit: int = 2**31  # the tokens that its episode has left
    stop: tuple[str, ...] = ()  # stop strings of its own, beside the run's
    images: Images = ()  # those in the prompt

    @property
    def tokens(self) -> Tokens:
        return Tokens.of(self.prompt, self.ids, self.images)

    def limit_reached(self, max_episode_tokens: int) -> str | None:
        """Returns the key of the limit at which it was truncated, if it was."""
        if self.ending != "length":
            return None
        return "max_episode_tokens" if len(self.prompt) + len(self.ids) >= max_episode_tokens else "max_new_tokens"

    def as_sample(self, prompt: Prompt) -> Sample:
        return Sample(prompt, self.text, self.ids, self.ending != "length")


class Dialogue(Protocol):
    """An episode in progress, as a sampler sees it."""

    @property
    def turn(self) -> Response:
        """The latest turn, which the sampler fills in. Its prompt starts with the previous turn's prompt and ids."""

    def react(self) -> futures.Future[None] | None:
        """Starts the tool calls or environment step that answer the turn. Returns None if the episode is over."""

    def advance(self) -> bool:
        """Called when `react`'s future is done. Returns whether there is a new turn."""


class Waiting:
    """The dialogues that are waiting for a tool or an environment."""

    is_open_ended = False  # new dialogues arrive through `answered`, and one that waits may never go on
    max_tokens = 0  # the longest that such a dialogue can get

    def __init__(self, lockstep: bool = False) -> None:
        """With `lockstep`, all dialogues resume together, so that batches do not depend on timing."""
        self.lockstep, self.idle_seconds = lockstep, 0.0
        self._work: dict[futures.Future[None], Dialogue] = {}

    def __len__(self) -> int:
        return len(self._work)

    def add(self, dialogue: Dialogue) -> bool:
        if work := dialogue.react():
            self._work[work] = dialogue
        return bool(work)

    def answered(self, is_idle: bool) -> list[tuple[Dialogue, bool]]:
        """Returns each answered dialogue and whether it continues. If `is_idle`, waits briefly for one first."""
        if is_idle:
            start, until = time.perf_counter(), futures.ALL_COMPLETED if self.lockstep else futures.FIRST_COMPLETED
            futures.wait(self._work, 0.1, until)
            self.idle_seconds += time.perf_counter() - start
        done = [work for work in self._work if work.done()]
        if self.lockstep and not (is_idle and len(done) == len(self._work)):
            return []
        for work in done:
            work.result()
        return [(dialogue, dialogue.advance()) for dialogue in map(self._work.pop, done)]


class Sampler(Protocol):
    """Takes prompt ids, and returns sampled ids, log-probs and finish reasons. A subclass implements `generate`."""

    settings: Sampling
    distribution: Distribution  # the distribution that the returned log-probs must follow
    stops: StopRules
    rows: int  # how many responses to decode at once
    model: LanguageModel
    version: int = 0
    keeps_states: bool = True  # whether the trainer has any use for `Response.hidden`
    sees_images: bool = False  # whether `respond` and `converse` take them
    is_remote: bool = False  # it has weights of its own, so it can sample while the trainer's change

    def __init__(self, chat: ChatFormat, end_ids: tuple[int, ...], settings: Sampling, rows: int) -> None:
        self.settings, self.rows = settings, rows
        self.distribution = Distribution(len(chat.tokenizer), settings.temperature, end_ids, settings.min_new_tokens)
        self.stops = StopRules(chat, end_ids, settings.stop, settings.min_new_tokens, settings.max_new_tokens)

    def load_weights(self, model: LanguageModel, version: int) -> None:
        """Called on every rank before each `generate`. `model` stays unsharded until `generate` returns."""
        self.model, self.version = model, version

    def pinned(self) -> "Callable[[World, Callable[[], None]], Sampler]":
        """Returns a function that activates a sampler for the weights loaded last. Every rank must call it."""
        return lambda world, poll: self

    def close(self) -> None:
        """Called after a run, and before a rollback, after which version numbers refer to different weights."""
        return

    def generate(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        """Returns one response per prompt. `poll` may raise to stop early."""

    def respond(
        self, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator], poll: Callable[[], None]
    ) -> list[Response]:
        """Like `generate`, for prompts that may have images. Only the built-in sampler takes those."""
        refuse_images(prompts)
        return self.generate([prompt.ids for prompt in prompts], generators, poll)

    def converse(self, dialogues: Sequence[Dialogue], waiting: Waiting, poll: Callable[[], None]) -> None:
        """Samples every turn of each dialogue. This default passes each turn to `generate` as a separate prompt."""
        ready = list(dialogues)
        while ready or waiting:
            poll()
            turns = [dialogue.turn for dialogue in ready]
            refuse_images(turns)
            found = self.generate([turn.prompt for turn in turns], [t.generator for t in turns], poll) if turns else []
            for dialogue, turn, response in zip(ready, turns, found, strict=True):
                stops, ids = self.stops.including(turn.stop), response.ids[: turn.limit]
                turn.ids, ending = stops.cut(turn.prompt, ids) if turn.stop else (ids, None)
                turn.logprobs = response.logprobs[: len(turn.ids)]
                turn.ending = ending or (response.ending if turn.ids == response.ids else "length")
                turn.text = stops.text(turn.prompt, turn.ids, turn.ending or "length")
                turn.version = response.version
                waiting.add(dialogue)
            ready = [dialogue for dialogue, goes_on in waiting.answered(is_idle=True) if goes_on]


def refuse_images(contexts: Sequence[Prompt | Response]) -> None:
    if any(each.images for each in contexts):
        raise BadSettings(f"An episode has an image. {NO_IMAGES}")


def kept_states(responses: Sequence[Response]) -> Tensor | None:
    """Returns the hidden states of all the responses' tokens, if the local sampler produced them."""
    states = [response.hidden for response in responses if response.hidden is not None]
    return torch.cat(states) if len(states) == len(responses) else None
