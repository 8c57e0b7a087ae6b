"""An environment of the `verifiers` library as an agent. The library runs it, with our endpoint as its provider."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import TypeVar

from reward_models.event_loop import user_loop
from rlhf.config.schema import VERIFIERS, Config
from rlhf.data.readers.verifiers import COLUMN, environment_and_tasks
from rlhf.errors import InputError, RunError, brief, excerpt
from rlhf.rollout.agents.base import Agent, AgentFailed, Task
from rlhf.rollout.agents.requests import MODEL
from rlhf.types import Json

T = TypeVar("T")


class VerifiersAgent(Agent):
    def __init__(self, config: Config) -> None:
        arguments = [spec.args for spec in config.datasets]
        if any(spec.path != config.agent or spec.args != arguments[0] for spec in config.datasets) or not arguments:
            raise InputError(f"`agent: {config.agent}` brings its own tasks. Remove the other `datasets`.")
        self.name = str(config.agent).removeprefix(VERIFIERS)
        self.environment, self.tasks = environment_and_tasks(self.name, arguments[0])
        self._variables: list[str] = []
        self._check_runtimes()

    async def run(self, task: Task) -> Json:
        import verifiers.v1 as vf

        if COLUMN not in task.record.columns:
            raise RunError(f"The environment `{self.name}` runs only its own tasks. Pass it no other prompts.")
        # The library reads a key only from a variable, and hides variables with API_KEY in their names from programs.
        os.environ[variable := f"RLHF_API_KEY_{uuid.uuid4().hex}"] = task.api_key
        self._variables.append(variable)
        try:
            client = vf.EvalClientConfig(base_url=task.base_url, api_key_var=variable)
            (slot,) = self.environment.slots(self.tasks[task.record.columns[COLUMN]])
            episode = await _on_user_loop(self.environment.run_slot(slot, vf.ModelContext(MODEL, client)))
        except Exception as error:
            raise AgentFailed(f"the library raised {brief(error)}") from error
        if not episode.ok:
            errors = [each.last_error for each in (*episode.traces, episode) if each.last_error]
            raise AgentFailed(excerpt("; ".join(f"{error.type}: {error.message}" for error in errors), 400))
        played = [trace for trace in episode.traces if trace.agent.config.client == client]
        if len(played) != 1 or not played[0].agent.trainable:
            raise RunError(
                f"In `{self.name}` the policy must play once in each episode, in a role that is trained. Give any "
                "other role its own `client` under the data set's `args`."
            )
        parts = {name: reward.score for name, reward in played[0].rewards.items() if reward is not None}
        return played[0].metrics | parts | {"score": played[0].reward if parts else None}

    @asynccontextmanager
    async def batch(self, base_url: str) -> AsyncIterator[None]:
        """The library keeps a client for each key until its servers stop, so they last for one batch."""
        started, ended = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()

        async def serve() -> None:  # its context must be entered and left in one task
            async with self.environment.serving():
                loop.call_soon_threadsafe(started.set)
                await ended.wait()

        serving = _on_user_loop(serve())
        serving.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
            if serving.done():
                raise RunError(f"The environment `{self.name}` did not start: {brief(serving.exception())}.")  # type: ignore[arg-type]
            yield
        finally:
            user_loop().call_soon_threadsafe(ended.set)
            await asyncio.wait([serving])
            while self._variables:  # only now, since a rollout may be copying the environment
                del os.environ[self._variables.pop()]

    def _check_runtimes(self) -> None:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils.prime import load_prime_config

        has_account = os.environ.get("PRIME_API_KEY") or load_prime_config().get("api_key")
        for role, spec in agent_config_fields(self.environment.config).items():
            if spec.runtime.type == "prime" and not has_account:
                raise InputError(
                    f"`{self.name}` would run in Prime Intellect's sandboxes, and PRIME_API_KEY is not set. To run it "
                    f"here, set `datasets: [{{path: '{VERIFIERS}{self.name}', args: {{{role}: {{runtime: {{type: "
                    "docker}}}}]`. The type `subprocess` needs no Docker, but runs the model's commands with your "
                    "rights."
                )


def _on_user_loop(work: Coroutine[None, None, T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, user_loop()))
