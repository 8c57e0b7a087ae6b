"""Runs multi-turn episodes with a run's tools and environment."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from reward_models.contract import Reward, Turns
from reward_models.event_loop import gathered
from rlhf.config.schema import Config
from rlhf.data.encoding import Encoder
from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.between_turns import BetweenTurns
from rlhf.data.templates.tool_calls import call_parser, check_takes_tools
from rlhf.errors import BadSettings, InputError, RunError, excerpt
from rlhf.rollout.calls import run_best_effort, run_to_end, with_loop_watchdog
from rlhf.rollout.environment_pool import EnvironmentPool
from rlhf.rollout.environments import EnvironmentScorer, import_own_code
from rlhf.rollout.episode_runner import EpisodeRunner
from rlhf.rollout.running_episode import EpisodeRules, RunningEpisode, tool_result
from rlhf.rollout.sampling import Sampler, Waiting
from rlhf.rollout.tools import schema_of
from rlhf.rollout.transcript import Transcript
from rlhf.types import Json, Message, Prompt, Record

log = logging.getLogger(__name__)


_CLOSING_SECONDS = 5


class Interaction(EpisodeRunner):
    """Holds the tools and the environment, and checks on construction that the chat format supports them."""

    def __init__(
        self,
        config: Config,
        encoder: Encoder[Prompt],
        context: int | None,
        columns: Collection[str],
        given: Mapping[str, Json] = {},
    ) -> None:
        super().__init__(config, encoder, context)
        self.tools, self.environment = import_own_code(config, columns, given)
        self.encoder = replace(encoder, tools=tool_schemas(config, columns, given))
        self.between = BetweenTurns(self.chat)
        self.pool = EnvironmentPool(self.settings, reuses=bool(self.environment and not self.environment.steps))
        self._check_format()
        parse_calls = self.parse if self.encoder.tools else None
        self.rules = EpisodeRules(
            self.settings, self.max_tokens, self.between, self.tools, self.environment, parse_calls
        )
        self._has_cut_prompts = False
        if self.environment:
            self.code = [self.environment.kind]
            self.rewards = [Reward("environment", EnvironmentScorer())] if self.environment.gives_rewards else []

    def try_out(self, prompts: Sequence[Prompt]) -> list[Turns]:
        """Resets an environment for each prompt, so that errors show up before any weights load."""
        poll = with_loop_watchdog(lambda: None, self.settings.tool_timeout)
        turns = []
        try:
            for chunk in self._chunks(len(prompts)):
                generators = [np.random.default_rng(0) for _ in prompts[chunk]]
                with self._started(prompts[chunk], generators, poll, is_scored=True) as episodes:
                    turns += [episode.record for episode in episodes]
        except RunError as error:
            raise InputError(f"{error} This was a trial call, before training.") from None
        return turns

    def run(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
    ) -> tuple[list[Transcript], float]:
        waiting, poll = Waiting(self.lockstep), with_loop_watchdog(poll, self.settings.tool_timeout)
        transcripts = []
        for chunk in self._chunks(len(prompts)):
            with self._started(prompts[chunk], generators[chunk], poll) as episodes:
                sampler.converse(episodes, waiting, poll)
            transcripts += [episode.transcript() for episode in episodes]
        return transcripts, waiting.idle_seconds

    def release(self, environments: list[object] | None = None) -> None:
        self.pool.release(environments)

    def _chunks(self, count: int) -> list[slice]:
        size = self.settings.max_environments
        return [slice(start, start + size) for start in range(0, count, size)]

    @contextmanager
    def _started(
        self,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None],
        is_scored: bool = False,
    ) -> Iterator[list[RunningEpisode]]:
        entries = self.pool.take(len(prompts))
        episodes = [RunningEpisode(self.rules, *each) for each in zip(prompts, generators, entries, strict=True)]
        try:
            self._start(episodes, poll)
            yield episodes
            run_to_end(gathered([episode.close() for episode in episodes]), poll)
        except BaseException:
            run_best_effort(_abort(episodes), _CLOSING_SECONDS)
            raise
        self.pool.recycle(entries, keeps=self.keeps_environments and not is_scored)

    def _start(self, episodes: Sequence[RunningEpisode], poll: Callable[[], None]) -> None:
        records, cut = run_to_end(gathered([episode.reset() for episode in episodes]), poll), Counter[str]()
        for episode, record in zip(episodes, records, strict=True):
            try:
                episode.begin(episode.prompt if record is episode.prompt.record else self.encoder(record, cut)[0])
            except LeftOut as cause:
                raise BadSettings(
                    f"With the environment's text, the prompt {excerpt(record.opening, 80)!r} is of no use: {cause}. "
                    "Raise `sampling.max_prompt_tokens`."
                ) from None
        if cut and not self._has_cut_prompts:
            self._has_cut_prompts = True
            log.warning("With the environment's text, prompts are cut to fit. Raise `sampling.max_prompt_tokens`.")

    def _check_format(self) -> None:
        schemas, name = list(self.encoder.tools), self.chat.tokenizer.name_or_path
        try:
            if self.environment and self.environment.steps:
                self.between.check(Record([]), [Message(role="user", content="Observation")])
        except LeftOut as cause:
            raise InputError(f"{name} cannot take several turns: {cause}. Set `model.chat_format: plain`.") from None
        try:
            if schemas:
                check_takes_tools(self.chat)
                result = tool_result(schemas[0]["function"]["name"], 0, "Result")
                self.between.check(Record([], tools=schemas), [result])
                self.parse = call_parser(self.chat, schemas)
        except LeftOut as cause:
            raise InputError(
                f"{name} cannot use tools: {cause}. Set `model.chat_template` to one with tools, and if need be give "
                "the tokenizer a `response_template`; docs/episodes.md shows how."
            ) from None


def tool_schemas(config: Config, columns: Collection[str], given: Mapping[str, Json] = {}) -> list[Json]:
    tools, environment = import_own_code(config, columns, given)
    return [schema_of(tool) for tool in (tools | (environment.described_tools if environment else {})).values()]


async def _abort(episodes: Sequence[RunningEpisode]) -> None:
    await asyncio.gather(*(episode.abort() for episode in episodes), return_exceptions=True)
