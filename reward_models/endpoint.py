"""A client for an OpenAI-style chat endpoint."""

import asyncio
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx2

from reward_models.event_loop import gathered
from rlhf.config.schema import Reward
from rlhf.errors import InputError, RunError, brief, excerpt
from rlhf.types import Json

_KEY_VARIABLE = "JUDGE_API_KEY"
_FIRST_WAIT = 0.5
_WORTH_RETRYING = {408, 409, 429, *range(500, 600)}
_ABOUT_ONE_REQUEST = {400, 413, 422, 500}  # such as a text that is too long
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|ResponsibleAIPolicy", re.IGNORECASE)


@dataclass
class Reply:
    text: str
    usable: bool = True  # if not, `text` says why
    refused: bool = False  # the judge or its content filter would not grade this text


class Endpoint:
    def __init__(self, name: str, spec: Reward) -> None:
        self.name, self.spec, self.has_answered = name, spec, False
        self.url = f"{str(spec.judge).rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self.variable = spec.api_key_env or _KEY_VARIABLE
        self._key = os.environ.get(self.variable, "").strip()
        if spec.api_key_env and not self._key:
            raise InputError(f"The judge `{name}` takes its key from ${self.variable}, which is not set. Export it.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"${self.variable} holds characters that no key has. Export it again.")

    async def complete(self, requests: Sequence[dict[str, Json]]) -> list[Reply]:
        slots = asyncio.Semaphore(self.spec.concurrency)
        async with httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            follow_redirects=False,  # the key and the data go only where the user sent them
            timeout=httpx2.Timeout(self.spec.timeout / 3, connect=10),  # leaves time to ask again
            limits=httpx2.Limits(max_connections=None),
        ) as client:
            return await gathered([self._ask(client, slots, request) for request in requests])

    async def _ask(self, client: httpx2.AsyncClient, slots: asyncio.Semaphore, request: dict[str, Json]) -> Reply:
        async with slots:  # held while waiting too, so that a busy server gets less
            for attempt in range(self.spec.retries + 1):
                is_last, wait = attempt == self.spec.retries, _FIRST_WAIT * 2 ** min(attempt, 7) * random.uniform(1, 2)
                try:
                    response = await client.post(self.url, json=request)
                except httpx2.RequestError as error:
                    if is_last or (isinstance(error, httpx2.ConnectError) and not self.has_answered):
                        cause = brief(type(error)(self._hidden(str(error))))
                        raise self._error(f"gave no answer ({cause}). Check that its server is running") from None
                else:
                    self.has_answered = True
                    if is_last or response.status_code not in _WORTH_RETRYING:
                        break
                    wait = _retry_after(response) or wait
                    if wait > self.spec.timeout:
                        raise self._error(f"asks for a wait of {wait:.0f} s, which is above its `timeout`")
                await asyncio.sleep(wait)
        return self._read(response)

    def _read(self, response: httpx2.Response) -> Reply:
        status = response.status_code
        said = f"HTTP {status}, {excerpt(' '.join(self._hidden(response.text).split()), 300)!r}"
        if response.is_success:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                choice = response.json()["choices"][0]
                if choice.get("finish_reason") in ("content_filter", "refusal") or choice["message"].get("refusal"):
                    return Reply(said, usable=False, refused=True)
                if choice.get("finish_reason") == "length":
                    return Reply("a reply that was cut at `max_tokens`", usable=False)
                return Reply(self._hidden(choice["message"]["content"]))
        if not response.is_success and status < 500 and _FILTERED.search(response.text):
            return Reply(said, usable=False, refused=True)
        if response.is_success or status in _ABOUT_ONE_REQUEST:
            return Reply(said, usable=False)
        if 300 <= status < 400:
            target = excerpt(self._hidden(response.headers.get("Location", "")))
            raise self._error(f"redirects to {target!r}, which is not followed. If you trust it, give that address")
        if status in (401, 403):
            raise self._error(f"answered {said}. Put a valid key in ${self.variable}")
        if status in _WORTH_RETRYING:
            raise self._error(f"still answered {said} after {self.spec.retries} `retries`. Try a lower `concurrency`")
        raise self._error(f"answered {said}. Check `judge_model` and the address, which usually ends in /v1")

    def _hidden(self, text: str) -> str:
        """Servers quote the key when they refuse it. A very short one is a placeholder, and may be part of a reply."""
        return text.replace(self._key if len(self._key) >= 6 else "REDACTED", "REDACTED")

    def _error(self, cause: str) -> RunError:
        return RunError(f"The judge `{self.name}` at {self.url} {cause}.")


def _retry_after(response: httpx2.Response) -> float:
    """In seconds, or 0. The header holds a number or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
