"""A teacher on a vLLM server, which gives the log-probs of the student's tokens."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from reward_models.event_loop import gathered
from rlhf.backends import to_device
from rlhf.errors import RunError
from rlhf.rollout.calls import run_to_end
from rlhf.rollout.served.client import Client, Fault
from rlhf.types import Tokens

log = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 10.0


@dataclass
class ServedTeacher:
    client: Client
    model: str  # its name on the server; if the server comes back with another model, requests fail
    device: torch.device
    poll: Callable[[], None] = lambda: None
    _is_failing: bool = False

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def logprobs(self, batch: Sequence[Tokens]) -> Tensor:
        """Returns the log-prob of each target, one sequence after another."""
        found = run_to_end(gathered([self._ask(tokens) for tokens in batch]), self.poll)
        return to_device([value for row in found for value in row], self.device, torch.float32)

    def close(self) -> None:
        run_to_end(self.client.close())

    async def _ask(self, tokens: Tokens) -> list[float]:
        deadline, wait = time.monotonic() + self.client.timeout, _FIRST_WAIT
        while True:
            try:
                found = await self.client.prompt_logprobs(self.model, tokens.ids.tolist())
                self._is_failing = False
                return [found[target - 1] for target in tokens.targets]
            except Fault as fault:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The teacher {self.client.address} has not answered for `sampling.server_timeout` "
                        f"({self.client.timeout:g} s): {fault}."
                    ) from None
                if not self._is_failing:
                    log.warning("The teacher %s failed: %s. Its requests are sent again.", self.client.address, fault)
                self._is_failing = True
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)
