"""A client for an OpenAI-style chat endpoint.

The `openai` client would not be less code: it sends keys from the environment to any host, follows redirects, limits
its retries by count, and retries when the quota is exhausted.
"""

import asyncio
import itertools
import logging
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import httpx2

from reward_models.event_loop import gathered
from reward_models.request_fields import RequestFields
from rlhf.api_keys import ApiKey, default_key, is_loopback, named_key
from rlhf.config.rewards import RewardSettings
from rlhf.config.rewards.judge import JudgeReward
from rlhf.errors import RunError, brief, excerpt
from rlhf.types import Json

log = logging.getLogger("rlhf.rewards")

_KEY_VARIABLE = "JUDGE_API_KEY"
_FIRST_WAIT, _LONGEST_WAIT, _NOTICEABLE_WAIT = 0.5, 32, 10
_WORTH_RETRYING = {408, 409, 429, *range(500, 600)}
_ABOUT_ONE_REQUEST = {400, 413, 422, 500}  # such as a text that is too long
_RETRIES_OF_A_500 = 5
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|ResponsibleAIPolicy", re.IGNORECASE)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|billing_not_active|spend_limit_(reached|exceeded)")
_COMPLETE = (None, "stop", "eos", "eos_token", "stop_sequence", "end_turn")
_REFUSED = ("content_filter", "refusal", "sensitive")


@dataclass
class Reply:
    text: str
    usable: bool = True  # if not, `text` says why
    refused: bool = False  # the judge or its content filter would not grade this text
    is_cut: bool = False  # the reply was truncated at its token limit


class Endpoint:
    def __init__(self, name: str, spec: JudgeReward, all_specs: Sequence[RewardSettings]) -> None:
        """`all_specs` lists all of the command's rewards, since an API key may be meant for another judge."""
        self.name, self.spec, self.fields = name, spec, RequestFields(spec)
        address = urlsplit(spec.judge)
        path = f"{address.path.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self.url, self._key = address._replace(path=path).geturl(), _key_for(name, spec, all_specs)
        # Azure reads an API key from its own header, but an Entra token (a JWT) from `Authorization`.
        is_azure = bool(address.query) and not self._key.value.startswith("eyJ")
        headers = {"api-key": self._key.value} if is_azure else {"Authorization": f"Bearer {self._key.value}"}
        self._headers = headers if self._key.value else {}
        self._has_answered = self._has_warned = False
        self._accepted: dict[str, Json] | None = None  # the latest request that succeeded
        if self._key.withheld:
            log.warning("%s on the judge `%s`.", self._key.withheld, name)

    async def complete(self, requests: Sequence[dict[str, Json]]) -> list[Reply]:
        slots, self._has_warned = asyncio.Semaphore(self.spec.concurrency), False
        async with httpx2.AsyncClient(
            headers=self._headers,
            follow_redirects=False,  # the key and the data go only where the user sent them
            trust_env=not is_loopback(self.url),  # a proxy would see the key
            timeout=httpx2.Timeout(self.spec.timeout / 3, connect=10),  # leaves time to retry
            limits=httpx2.Limits(max_connections=None),
        ) as client:
            return await gathered([self._ask(client, slots, request) for request in requests])

    async def _ask(self, client: httpx2.AsyncClient, slots: asyncio.Semaphore, request: dict[str, Json]) -> Reply:
        async with slots:  # held during backoff too, so that a busy server gets fewer requests
            sent = self.fields.applied_to(request)
            response = await self._post(client, sent)
            # After one success, a rejection is about that request's text, and must not change how others are graded.
            while response.status_code in (400, 422):
                if not self._accepted and (change := self.fields.adapt(sent, response.text)):
                    log.info("The judge `%s` %s.", self.name, change)
                if sent == (adapted := self.fields.applied_to(request)):
                    break
                response = await self._post(client, sent := adapted)
            self._accepted = sent if response.is_success else self._accepted
            reply = self._read(response)
            if reply.is_cut and (longer := self.fields.with_reasoning_budget(sent)):
                return self._read(await self._post(client, longer))
            return reply

    async def _post(self, client: httpx2.AsyncClient, request: dict[str, Json]) -> httpx2.Response:
        """Retries transient errors for up to a third of the reward's `timeout`."""
        spent = 0.0
        for attempt in itertools.count():
            start = time.monotonic()
            wait = min(_FIRST_WAIT * 2 ** min(attempt, 9), _LONGEST_WAIT) * random.uniform(1, 2)
            try:
                response = _unwrapped(await client.post(self.url, json=request))
            except httpx2.RequestError as error:
                cause = f"gave no answer ({brief(type(error)(self._hidden(str(error))))})"
                advice = "Check that its server is running"
                if isinstance(error, httpx2.ConnectError) and not self._has_answered:
                    raise self._error(f"{cause}. {advice}") from None
            else:
                self._has_answered = True
                if not _is_transient(response) or await self._fails_alone(client, response, attempt):
                    return response
                cause, advice = f"answered {self._said(response)}", "Try a lower `concurrency`, or a longer `timeout`"
                if (wait := _retry_after(response) or wait) > self.spec.timeout:
                    raise self._error(f"asks for a wait of {wait:.0f} s, which is above its `timeout`")
            spent += time.monotonic() - start if attempt else 0  # the first is free, so a hung request is retried
            if attempt == self.spec.retries or spent > self.spec.timeout / 3:
                raise self._error(f"still {cause} after {attempt} `retries` in {spent:.0f} s. {advice}")
            if (spent := spent + wait) > _NOTICEABLE_WAIT and not self._has_warned:
                self._has_warned = True
                log.warning("The judge `%s` %s. Retrying for up to %.0f s.", self.name, cause, self.spec.timeout / 3)
            await asyncio.sleep(wait)
        raise AssertionError("the attempts never run out")

    async def _fails_alone(self, client: httpx2.AsyncClient, response: httpx2.Response, attempt: int) -> bool:
        """Whether a persistent 500 is specific to this text, which is checked by resending an earlier request."""
        if response.status_code != 500 or attempt not in (_RETRIES_OF_A_500, self.spec.retries):
            return False
        with suppress(httpx2.RequestError):
            return not self._accepted or (await client.post(self.url, json=self._accepted)).is_success
        return False

    def _read(self, response: httpx2.Response) -> Reply:
        status, said = response.status_code, self._said(response)
        if response.is_success:
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                return self._reply_in(response.json()["choices"][0], said)
        if not response.is_success and status < 500 and _FILTERED.search(response.text):
            return Reply(said, usable=False, refused=True)
        if response.is_success or status in _ABOUT_ONE_REQUEST:
            return Reply(said, usable=False)
        if 300 <= status < 400:
            target = excerpt(self._hidden(response.headers.get("Location", "")))
            raise self._error(f"redirects to {target!r}, which is not followed. If you trust it, give that address")
        if status in (401, 403):
            raise self._error(f"answered {said}. {self._key.advice}")
        if status == 402 or status in _WORTH_RETRYING:
            raise self._error(f"answered {said}, which waiting would not change. Check the account's credit and limits")
        raise self._error(f"answered {said}. Check `judge_model` and the address, which usually ends in /v1")

    def _reply_in(self, choice: dict[str, Json], said: str) -> Reply:
        message, reason = choice.get("message") or {}, choice.get("finish_reason")
        if isinstance(text := message.get("content") or "", list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        # A filter that truncates the judge's own reply has not objected to the graded response.
        if message.get("refusal") or (str(reason).startswith(_REFUSED) and (reason == "refusal" or not text.strip())):
            return Reply(said, usable=False, refused=True)
        if reason == "length":
            return Reply("a reply that was cut at `max_tokens`", usable=False, is_cut=True)
        if reason not in _COMPLETE or choice.get("error") or not text:
            return Reply(said, usable=False)
        return Reply(self._hidden(text))

    def _said(self, response: httpx2.Response) -> str:
        return f"HTTP {response.status_code}, {excerpt(' '.join(self._hidden(response.text).split()), 300)!r}"

    def _hidden(self, text: str) -> str:
        """Redacts the key, which servers quote when they reject it. A very short key is a placeholder, so it stays."""
        return text.replace(self._key.value, "REDACTED") if len(self._key.value) >= 6 else text

    def _error(self, cause: str) -> RunError:
        return RunError(f"The judge `{self.name}` at {self.url} {cause}.")


def _key_for(name: str, spec: JudgeReward, all_specs: Sequence[RewardSettings]) -> ApiKey:
    if spec.api_key_env:
        return named_key(spec.api_key_env, f"The judge `{name}`")
    judges = [each for each in (spec, *all_specs) if isinstance(each, JudgeReward)]
    meant = [each for each in judges if each.api_key_env == _KEY_VARIABLE] or [j for j in judges if not j.api_key_env]
    hosts = {urlsplit(each.judge).netloc.lower() for each in (spec, *meant)}
    return default_key(_KEY_VARIABLE, spec.judge, len(hosts) == 1, "api_key_env")


def _unwrapped(response: httpx2.Response) -> httpx2.Response:
    """OpenRouter sends its provider's error with the status 200."""
    with suppress(ValueError, LookupError, TypeError):
        if response.is_success and 400 <= (status := response.json()["error"]["code"]) < 600:
            return httpx2.Response(status, text=response.text)
    return response


def _is_transient(response: httpx2.Response) -> bool:
    is_final = response.headers.get("x-should-retry") == "false" or _OUT_OF_CREDIT.search(response.text)
    return response.status_code in _WORTH_RETRYING and not is_final


def _retry_after(response: httpx2.Response) -> float:
    """Returns the wait that the server asks for in seconds, or 0. `Retry-After` holds a number or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(response.headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
