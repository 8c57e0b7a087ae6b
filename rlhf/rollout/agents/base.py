"""What the runner needs of an agent, of whatever kind."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from rlhf.images import data_url, openai_part, with_parts
from rlhf.rollout.agents.requests import MODEL
from rlhf.types import Json, Message, Record, with_openai_calls, without_images


class AgentFailed(Exception):
    """It costs only its own rollout. The message completes "The agent failed, since"."""


@dataclass
class Task:
    """One rollout, as its agent gets it."""

    record: Record
    base_url: str
    api_key: str
    is_isolated: bool = False  # this is a second try, and must share no event loop
    was_held_up: Callable[[], Awaitable[bool]] | None = None  # says after a timeout whether another may be to blame

    @property
    def values(self) -> dict[str, Json]:
        record = self.record
        questions = [without_images(message)["content"] for message in record.messages if message["role"] == "user"]
        values: dict[str, Json] = {"tools": record.tools} if record.tools else {}
        values |= {"images": list(map(data_url, record.images))} if record.images else {}
        values |= record.columns | {"model": MODEL}
        values |= dict.fromkeys(["prompt", record.prompt_column or "prompt"], questions[-1] if questions else "")
        return copy.deepcopy(values | {"messages": list(map(_as_openai_message, record.messages))})


class Agent:
    code: Callable[..., Json] | None = None  # the user's function, if it has one

    async def run(self, task: Task) -> Json:
        """Returns the reward or None, or raises `AgentFailed`. It is cancelled at its time limit."""
        raise NotImplementedError

    def batch(self, base_url: str) -> AbstractAsyncContextManager[None]:
        """Surrounds each batch of rollouts."""
        return nullcontext()


def _as_openai_message(message: Message) -> dict[str, Json]:
    return {key: value for key, value in with_parts(with_openai_calls(message), openai_part).items() if key != "weight"}
