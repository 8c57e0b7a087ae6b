"""One episode in progress. It only ever appends tokens, so the ids that were sampled are the ids that train."""

import asyncio
import json
from concurrent import futures
from dataclasses import dataclass

import numpy as np

from reward_models.contract import Sample, Turns
from reward_models.event_loop import user_loop
from rlhf.config.schema import Sampling
from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.between_turns import BetweenTurns
from rlhf.data.templates.call_forms import Malformed
from rlhf.data.templates.images import BadImage
from rlhf.data.templates.tool_calls import Parse
from rlhf.errors import RunError, excerpt
from rlhf.rollout.environment_pool import PoolEntry
from rlhf.rollout.environments import Environment, EnvironmentClass
from rlhf.rollout.sampling import Response
from rlhf.rollout.tools import Tools, answer
from rlhf.rollout.transcript import Transcript
from rlhf.types import Function, Message, Prompt, Record, as_reply, call_id, numbered_calls

ENDINGS = ("answered", "done", "max_turns", "max_new_tokens", "max_episode_tokens")


@dataclass
class EpisodeRules:
    """What all the episodes of a run share."""

    settings: Sampling
    max_tokens: int  # per episode, including its prompt
    between: BetweenTurns
    tools: Tools
    environment: EnvironmentClass | None
    parse_calls: Parse | None  # None if the policy has no tools


class RunningEpisode:
    """Its coroutines run on the users' event loop, and all tokenizing on the sampler's thread."""

    def __init__(self, rules: EpisodeRules, prompt: Prompt, generator: np.random.Generator, entry: PoolEntry) -> None:
        self.rules, self.settings, self.prompt = rules, rules.settings, prompt
        self.caller, self.generator = entry.caller, generator
        self.environment = rules.environment and Environment(rules.environment, entry, prompt.record)
        self.turns: list[Response] = []
        self.record = Turns()
        self._observations: list[Message] = []
        self._is_unanswered = False  # its last call was never run
        self._work: futures.Future[None] | None = None

    @property
    def turn(self) -> Response:
        return self.turns[-1]

    async def reset(self) -> Record:
        if not self.environment:
            return self.prompt.record
        record = await self.environment.reset()
        self.record.environment = self.environment.instance
        return record

    def begin(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.turns.append(
            Response(prompt.ids, self.generator, limit=self.rules.max_tokens - len(prompt), images=prompt.images)
        )

    def react(self) -> futures.Future[None] | None:
        turn, record = self.turn, self.record
        record.messages.append(reply := as_reply(turn.text))
        record.texts.append(turn.text)
        record.lengths.append(len(turn.ids))
        calls, error = self._extract_calls(turn, reply)
        if (calls or error) and (self.environment or len(self.turns) < self.settings.max_turns):
            work = self._call_tools(calls, error)
        elif self.environment and self.environment.kind.steps:
            prefill = self.prompt.record.prefill if len(self.turns) == 1 else ""
            work = self._step(self.environment, prefill + turn.text)
        else:
            self._is_unanswered = bool(calls or error)
            record.ending = (
                "max_turns" if self._is_unanswered else turn.limit_reached(self.rules.max_tokens) or "answered"
            )
            return None
        self._work = asyncio.run_coroutine_threadsafe(work, user_loop())
        return self._work

    def advance(self) -> bool:
        turn, record, between = self.turn, self.record, self.rules.between
        if record.ending or len(self.turns) == self.settings.max_turns:
            record.ending = record.ending or "max_turns"
            return False
        for message in self._observations:
            if message["role"] == "tool" and "images" in message:
                self._check_images(message)
            shortened = between.shortened_content(message, self.settings.max_observation_tokens)
            record.events["cut"] += shortened.count("were cut]") > message["content"].count("were cut]")
            message["content"] = shortened
        try:
            so_far = [*turn.prompt, *turn.ids]
            context, images = between.extend(self.prompt.record, so_far, turn.images, self._observations)
        except BadImage as cause:
            raise RunError(str(cause)) from None
        except LeftOut as cause:
            raise RunError(f"The observation {excerpt(repr(self._observations))} cannot be used: {cause}.") from None
        if (room := self.rules.max_tokens - len(context)) < 1:
            record.ending = "max_episode_tokens"
            return False
        record.messages += self._observations
        # Each turn gets a new generator, since how many numbers the last one drew depends on the batch.
        self.turns.append(Response(context, self.generator.spawn(1)[0], limit=room, images=images))
        return True

    async def close(self) -> None:
        if self.environment:
            if self.turns[0].ids and (reward := await self.environment.final_reward()) is not None:
                self._add_reward(reward)
            await self.environment.close()

    async def abort(self) -> None:
        """Cleans up an interrupted episode, whose environment may hold a session or a container."""
        if self._work:
            self._work.cancel()
        self.caller.close()  # its thread may be stuck in a call
        try:
            if self.environment:
                await self.environment.close()
        finally:
            self.caller.close()

    def transcript(self) -> Transcript:
        ids = [token for turn in self.turns for token in turn.ids]
        finished = (
            self.turn.ending != "length" and self.record.ending != "max_episode_tokens" and not self._is_unanswered
        )
        return Transcript(self.turns, Sample(self.prompt, self.turn.text, ids, finished, turns=self.record))

    def _check_images(self, result: Message) -> None:
        """A tool's unusable image is a failed call, since the policy may have asked for it, as for an empty crop."""
        try:
            self.rules.between.chat.expansions(Record([result], where="Error"))
        except BadImage as cause:
            result["content"], _ = str(cause), result.pop("images")
            self.record.events["errors"] += 1
        except LeftOut:  # the model reads only text, which `advance` reports
            return

    def _extract_calls(self, turn: Response, reply: Message) -> tuple[list[Function], str | None]:
        """Returns the turn's tool calls, or a parse error. Moves them from the text of `reply` to its `tool_calls`."""
        if not self.rules.parse_calls or turn.ending == "length":
            return [], None
        try:
            parsed = self.rules.parse_calls(turn.prompt, turn.ids)
            json.dumps(parsed.calls, ensure_ascii=False).encode()  # tokenizers reject unpaired surrogates
        except (Malformed, UnicodeEncodeError) as cause:
            self.record.events.update(["calls", "malformed"])
            return [], f"Error: the call could not be read: {cause}"
        if parsed.calls:
            reply["content"] = parsed.content
            reply["tool_calls"] = numbered_calls(parsed.calls, self.record.events["calls"])
            self.record.events["calls"] += len(parsed.calls)
        return parsed.calls, None

    async def _call_tools(self, calls: list[Function], error: str | None) -> None:
        """Runs the calls in order, since a later call may depend on an earlier one."""
        tools = self.rules.tools | (self.environment.tools if self.environment else {})
        events = self.record.events
        self._observations = [tool_result("error", events["calls"] - 1, error)] if error else []
        for index, call in enumerate(calls, start=events["calls"] - len(calls)):
            result, kind = await answer(call, tools, self.caller)
            events.update([kind] if kind else [])
            if kind in (None, "errors", "timeouts"):
                self.record.results.append((call["name"], result["content"] if kind else None))
            self._observations.append(tool_result(call["name"], index, result["content"]) | result)

    async def _step(self, environment: Environment, reply: str) -> None:
        observation, reward, done = await environment.step(reply)
        self._observations, self.record.ending = [Message(role="user") | observation], "done" if done else ""
        self._add_reward(reward or 0.0)

    def _add_reward(self, reward: float) -> None:
        turn = len(self.turns) - 1
        self.record.rewards[turn] = self.record.rewards.get(turn, 0.0) + reward


def tool_result(name: str, index: int, text: str) -> Message:
    return Message(role="tool", name=name, tool_call_id=call_id(index), content=text)
