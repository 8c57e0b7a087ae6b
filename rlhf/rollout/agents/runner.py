"""Runs the user's agent once for each rollout, while the sampler answers the requests that reach the endpoint."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import cache, partial
from typing import TypeVar

import numpy as np

from reward_models.contract import Reward, Sample, is_finite, plain
from reward_models.event_loop import new_loop
from rlhf.config.schema import Config
from rlhf.data.encoding import Encoder
from rlhf.errors import BadSettings, excerpt
from rlhf.rollout.agents.base import AgentFailed, Task
from rlhf.rollout.agents.endpoint import Endpoint
from rlhf.rollout.agents.inbox import Inbox
from rlhf.rollout.agents.kinds import import_agent
from rlhf.rollout.agents.prompter import Prompter
from rlhf.rollout.agents.session import Session
from rlhf.rollout.episode_runner import EpisodeRunner
from rlhf.rollout.sampling import Sampler
from rlhf.rollout.transcript import Transcript
from rlhf.types import Json, Prompt
from rlhf.worker import result_of

T = TypeVar("T")

_CLOSING_SECONDS = 10


class AgentRunner(EpisodeRunner):
    _is_serving = False

    def __init__(
        self,
        config: Config,
        encoder: Encoder[Prompt],
        context: int | None,
        columns: Collection[str],
        given: Mapping[str, Json] = {},
    ) -> None:
        super().__init__(config, encoder, context)
        self.agent, self.prompter = import_agent(config, columns, given), Prompter(self.chat, self.max_tokens)
        self.code = [self.agent.code] if self.agent.code else []
        self.rewards, self.endpoint = [Reward("agent", _returned_rewards)], Endpoint()

    def run(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None] = lambda: None,
    ) -> tuple[list[Transcript], float]:
        if prefilled := next((prompt.record for prompt in prompts if prompt.record.prefill), None):
            raise BadSettings(f"{prefilled.where}: an agent cannot be given the start of a reply. Remove that message.")
        if not self._is_serving:
            _submit(self.endpoint.start()).result()
            self._is_serving = True
        inbox = Inbox(len(prompts), self.settings.max_environments, self.max_tokens, self.lockstep)
        stopping = asyncio.Event()
        batch = _submit(self._run_all(prompts, generators, inbox, stopping))

        def poll_all() -> None:
            poll()
            if batch.done():
                batch.result()

        try:
            sampler.converse([], inbox, poll_all)
            return result_of(batch, poll), inbox.idle_seconds
        finally:
            _endpoint_loop().call_soon_threadsafe(stopping.set)
            futures.wait([batch], _CLOSING_SECONDS)

    def close(self) -> None:
        if self._is_serving:
            futures.wait([_submit(self.endpoint.stop())], _CLOSING_SECONDS)
        self._is_serving = False

    async def _run_all(
        self,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        inbox: Inbox,
        stopping: asyncio.Event,
    ) -> list[Transcript]:
        places = asyncio.Semaphore(self.settings.max_environments)

        async def roll_out(number: int) -> Transcript:
            prompt, generator = prompts[number], generators[number]
            session = partial(Session, self.prompter, self.settings, prompt, inbox=inbox, number=number)
            async with places:
                transcript = await self._try(session(generator), is_isolated=False)
                transcript = transcript or await self._try(session(generator.spawn(1)[0]), is_isolated=True)
            assert transcript
            inbox.end_rollout()
            return transcript

        async with self.agent.batch(self.endpoint.url):
            rollouts = [asyncio.create_task(roll_out(number)) for number in range(len(prompts))]
            everything, stop = asyncio.gather(*rollouts), asyncio.create_task(stopping.wait())
            stop.add_done_callback(lambda _: everything.cancel())
            try:
                return await everything
            finally:
                for task in (stop, *(each for each in rollouts if not each.cancelling())):
                    task.cancel()
                await asyncio.wait(rollouts)  # a command's processes must be gone before the run goes on

    async def _try(self, session: Session, is_isolated: bool) -> Transcript | None:
        """Returns None if the rollout ran out of time through another's fault."""
        seconds, reward, failure = self.settings.agent_timeout, None, None
        try:
            with self.endpoint.key_for(session) as key:
                task = Task(session.prompt.record, self.endpoint.url, key, is_isolated)
                async with asyncio.timeout(seconds) as limit:
                    with _paused_for_replies(limit, session):
                        reward = _checked(await self.agent.run(task))
        except AgentFailed as cause:
            refusal = f". The endpoint had refused it: {session.refusal}".rstrip(".") if session.refusal else ""
            failure = "error", f"{cause}{refusal}"
        except TimeoutError:
            failure = "timeout", f"it passed `sampling.agent_timeout` ({seconds:g} s)"
        finally:
            session.close()
        if limit.expired() and task.was_held_up and await task.was_held_up():
            return None
        return session.transcript(reward, failure)


@cache
def _endpoint_loop() -> asyncio.AbstractEventLoop:
    """No agent's code runs on it, so none can block it."""
    return new_loop("endpoint")


def _submit(work: Coroutine[None, None, T]) -> futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _endpoint_loop())


@contextmanager
def _paused_for_replies(limit: asyncio.Timeout, session: Session) -> Iterator[None]:
    """Time spent waiting for the sampler depends on the batch, so it does not count against the agent."""
    left, now = 0.0, asyncio.get_running_loop().time

    def switch(is_waiting: bool) -> None:
        nonlocal left
        if not limit.expired():
            left = (limit.when() or 0.0) - now() if is_waiting else left
            limit.reschedule(None if is_waiting else now() + left)

    session.on_waiting = switch
    try:
        yield
    finally:
        session.on_waiting = lambda is_waiting: None


def _checked(result: Json) -> Json:
    """Returns the reward with only numbers and text in it, since it is sent to the other ranks."""
    named = result if isinstance(result, Mapping) else {"score": result}
    parts = {str(key): plain(value) for key, value in named.items()}
    score = parts.get("score", "")
    if not (score is None or is_finite(score)):
        raise AgentFailed(
            f"it gave {excerpt(repr(result), 80)} as its reward. Give a number, a dict with one under `score`, or None"
        )
    return {key: value if isinstance(value, int | float | None) else str(value) for key, value in parts.items()}


def _returned_rewards(samples: Sequence[Sample]) -> list[Json]:
    return [sample.turns and sample.turns.agent_reward for sample in samples]
