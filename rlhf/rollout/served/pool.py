"""Balances requests over servers. A server is used only once it has the right weights, and failures are retried."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from reward_models.event_loop import gathered
from rlhf.errors import Diverged, RunError
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.rollout.served.client import Client, Fault
from rlhf.rollout.served.nccl import NcclTransfer
from rlhf.rollout.served.weights import FolderTransfer
from rlhf.types import Floats, Tokens
from rlhf.world import full_weight

log = logging.getLogger(__name__)

T = TypeVar("T")
Transfer = FolderTransfer | NcclTransfer

_MAX_FIRST_GAP = 0.1  # nats per token. Later limits scale with the first gap, which is due to rounding alone.
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 10.0
_AVOIDANCE = 10  # a server is avoided for this multiple of its failure's duration, so hangs waste at most 10%


class _WrongWeights(RunError):
    pass


@dataclass(frozen=True)
class Weights:
    version: int
    tag: str
    expected: Floats  # the trainer's log-probs of the probe
    rows: int  # the size of the output head, which may exceed the vocabulary


@dataclass
class _Server:
    client: Client
    model: str = ""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0  # in flight
    faults: int = 0  # consecutive failures
    backoff_until: float = 0.0
    avoided_until: float = 0.0  # until then, it is used only if there is no other
    cause: str = ""
    # The (server, trainer) log-probs of the first probe, and of the last one that changed.
    probes: list[tuple[Floats, Floats]] = field(default_factory=list)

    def priority(self, now: float, already_failed: bool) -> tuple[float, ...]:
        """The sort key for routing a request. The lowest is best."""
        return max(self.backoff_until, now), self.avoided_until > now, already_failed, self.requests


class Pool:
    def __init__(self, clients: list[Client], transfer: Transfer, probe: list[int], timeout: float) -> None:
        self.servers, self.transfer, self.probe, self.timeout = list(map(_Server, clients)), transfer, probe, timeout
        self._run, self._count = transfer.world.on_main(lambda: secrets.token_hex(4)), 0
        self._latest: Weights | None = None
        self._in_use: Weights | None = None

    def publish(self, model: LanguageModel, version: int) -> Weights:
        """Every rank must call this. The servers load the weights later, in `activate`."""
        if not self._latest or self._latest.version != version:
            with torch.no_grad():
                logprobs = model([Tokens.of(self.probe[:1], self.probe[1:])]).logprobs(Distribution(model.head.width))
            if not np.isfinite(expected := logprobs.cpu().double().numpy()).all():
                raise Diverged.everywhere("the policy's log-probs are not finite")
            self._count += 1
            tag = f"{self._run}-{self._count}"
            self.transfer.publish(model.model, full_weight, tag, self._in_use.tag if self._in_use else None)
            self._latest = Weights(version, tag, expected, model.head.width)
        return self._latest

    async def activate(self, weights: Weights) -> None:
        """Loads the weights on the servers. Call it on rank 0, while no rank is sampling."""

        async def prepare(server: _Server) -> None:
            try:
                await self._prepare(server, weights)
            except Fault as fault:
                self._record_failure(server, fault, now)

        now = time.monotonic()
        await gathered([prepare(server) for server in self.servers if server.avoided_until <= now])
        self._in_use = weights

    async def ask(self, weights: Weights, request: Callable[[Client, str], Awaitable[T]]) -> T:
        """Runs `request` on the best server, with retries. It takes a client and the model's name on that server."""
        deadline, tried = None, set[int]()
        while True:
            now = time.monotonic()
            server = min(self.servers, key=lambda each: each.priority(now, id(each) in tried))
            if deadline and now > deadline and len(tried) == len(self.servers):
                causes = "; ".join(f"{each.client.address}: {each.cause}" for each in self.servers)
                raise RunError(f"No server has answered for `sampling.server_timeout` ({self.timeout:g} s). {causes}.")
            server.requests += 1
            try:
                await asyncio.sleep(server.backoff_until - now)
                await self._prepare(server, weights)
                result = await request(server.client, self.transfer.adapter or server.model)
                if await server.client.tag() != weights.tag:
                    raise Fault("its weights changed while it sampled, by a restart or by another run")
                server.faults = 0
                return result
            except Fault as fault:
                self._record_failure(server, fault, max(now, server.backoff_until))
                deadline, tried = deadline or time.monotonic() + self.timeout, tried | {id(server)}
            finally:
                server.requests -= 1

    async def close(self) -> None:
        self._latest = self._in_use = None
        for server in self.servers:
            server.probes = server.probes[:1]
            await server.client.close()

    async def _prepare(self, server: _Server, weights: Weights) -> None:
        """Loads and verifies the weights. The tag is set only after that, so a matching tag can be trusted."""
        client = server.client
        if server.model and await client.tag() == weights.tag:
            return
        async with server.lock:
            if server.backoff_until > time.monotonic():  # it failed for the previous holder of the lock
                raise Fault(server.cause)
            server.model = (await client.base_model())["id"]
            if await client.tag() != weights.tag:
                try:
                    await self._deliver(server, weights)
                except _WrongWeights:  # it may have restarted between the delivery and the probe
                    await self._deliver(server, weights)
                await client.set_tag(weights.tag)

    async def _deliver(self, server: _Server, weights: Weights) -> None:
        await self.transfer.deliver(server.client, weights.tag)
        await server.client.reset_prefix_cache()
        found = await server.client.prompt_logprobs(self.transfer.adapter or server.model, self.probe)
        self._verify_weights(server, weights, np.array(found))

    def _verify_weights(self, server: _Server, weights: Weights, found: Floats) -> None:
        gap, limit, is_unchanged = _gap(found, weights.expected), _MAX_FIRST_GAP, False
        start = (
            f"After an update, the server {server.client.address} does not hold the trainer's weights: its log-probs"
        )
        if server.probes:
            (first, first_expected), (last, last_expected) = server.probes[0], server.probes[-1]
            rounding, moved = _gap(first, first_expected), _gap(weights.expected, last_expected)
            limit, is_unchanged = min(3 * rounding + 0.02, 10 * rounding + 1e-3), _gap(found, last) < moved / 100
            if is_unchanged and moved > 1e-3 + rounding:
                raise _WrongWeights(
                    f"{start} are as before, while the trainer's moved by {moved:.3f} nats a token. Restart it."
                )
        if not gap <= limit:
            raise _WrongWeights(
                f"{start} are off by {gap:.3f} nats a token, where {limit:.3f} is allowed. Start it afresh with this "
                "run's model, unquantized, and with `--dtype float32` if the model is inaccurate in 16 bits."
            )
        if not is_unchanged:  # else the trainer's small steps would never add up
            server.probes[1:] = [(found, weights.expected)]

    def _record_failure(self, server: _Server, fault: Fault, since: float) -> None:
        now = time.monotonic()
        if server.backoff_until > now:  # another request that was in flight has already recorded this failure
            return
        if not server.faults:
            log.warning("The server %s failed: %s. Its requests are sent again.", server.client.address, fault)
        server.backoff_until = now + min(_FIRST_WAIT * 2 ** min(server.faults, 16), _LONGEST_WAIT)
        server.avoided_until = server.backoff_until + _AVOIDANCE * (now - since)
        server.faults, server.cause = server.faults + 1, str(fault)


def _gap(first: Floats, second: Floats) -> float:
    return float(np.abs(first - second).mean())
