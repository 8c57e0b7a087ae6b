"""An OpenEnv server as an environment. Each episode is a session of its own."""

import json
from collections.abc import Sequence
from contextlib import suppress

from rlhf.errors import InputError, brief, suggest
from rlhf.rollout.observations import as_observation, has_images
from rlhf.types import Json


class OpenEnv:
    """The reply becomes the action's field named by `action`. If that is None, the reply is the full action in JSON.

    The policy reads the field named by `observation`, or the entire observation. The server's `reset` gets `columns`.
    """

    def __init__(
        self,
        url: str,
        action: str | None = "message",
        observation: str | None = None,
        columns: Sequence[str] = ("seed",),
    ) -> None:
        try:
            from openenv.core.generic_client import GenericEnvClient
        except ImportError:
            raise InputError("This environment needs OpenEnv (pip install 'rlhf-toolkit[openenv]').") from None
        self.client, self.action, self.observation, self.columns = GenericEnvClient(url), action, observation, columns

    async def reset(self, **columns: Json) -> Json:
        result = await self.client.reset(**{name: columns[name] for name in self.columns if name in columns})
        return self._shown(result.observation)

    async def step(self, reply: str) -> tuple[Json, float | None, bool]:
        action = {self.action: reply} if self.action else None
        with suppress(ValueError):
            action = action or json.loads(reply)
        if not isinstance(action, dict):
            return "Error: reply with one JSON object.", None, False
        try:
            result = await self.client.step(action)
        except RuntimeError as error:
            if self.action or "VALIDATION_ERROR" not in str(error):
                raise
            return f"Error: {brief(error)}", None, False  # the policy wrote that action
        return self._shown(result.observation), result.reward, result.done

    async def close(self) -> None:
        await self.client.close()

    def _shown(self, observation: dict[str, Json]) -> Json:
        if self.observation and self.observation not in observation:
            hint = suggest(self.observation, observation)
            raise InputError(f"`environment_args.observation`: the server sends no `{self.observation}`. {hint}")
        value = observation[self.observation] if self.observation else observation
        return value if has_images(value) else as_observation(value)["content"]
