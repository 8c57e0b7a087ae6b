"""The HTTP client for one vLLM server."""

import asyncio
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import httpx2

from rlhf.api_keys import ApiKey, is_loopback
from rlhf.errors import RunError, brief, excerpt
from rlhf.types import Json

KEY_VARIABLE = "VLLM_API_KEY"

_MAX_CONCURRENT_REQUESTS = 256
_NOT_RETRYABLE = (400, 401, 403, 413, 422)  # a 404 is retried: a restarted server has lost its adapter
_ROUNDING = 1e-3  # how far rounding may push a log-prob above 0


class Fault(Exception):
    """A server gave no answer or an invalid one. It may recover, so the request can be retried."""


class Rejected(RunError):
    """A server refused the request itself, so sending it again would not help."""


@dataclass
class Completion:
    ids: list[int]
    logprobs: list[float]
    is_truncated: bool  # it hit the request's token limit, or a lower one on the server


class Client:
    def __init__(self, address: str, timeout: float, key: ApiKey | None = None) -> None:
        self.address, self.timeout = address.rstrip("/").removesuffix("/v1"), timeout
        self._key, self._slots = key or ApiKey(KEY_VARIABLE), asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._http: httpx2.AsyncClient | None = None

    async def ask(self, path: str, body: Json = None) -> Json:
        """Sends a GET, or a POST if there is a body. Returns the response's JSON, or its text."""
        if not self._http:
            self._http = httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {self._key.value}"} if self._key.value else {},
                trust_env=not is_loopback(self.address),  # a proxy would see the key
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),  # vLLM hangs up after 5 idle seconds
            )
        limit = httpx2.Timeout(self.timeout, connect=min(10, self.timeout))
        try:
            async with self._slots:
                method = "GET" if body is None else "POST"
                response = await self._http.request(method, self.address + path, json=body, timeout=limit)
            if not response.is_success:
                why = f"{path} answered HTTP {response.status_code}, {excerpt(' '.join(response.text.split()), 300)!r}"
                if response.status_code in _NOT_RETRYABLE:
                    advice = self._key.advice if response.status_code in (401, 403) else "Change what it names"
                    raise Rejected(f"The server {self.address} refuses a request: {why}. {advice}.")
                raise Fault(why)
            return response.json() if "json" in response.headers.get("content-type", "") else response.text
        except (httpx2.HTTPError, ValueError) as error:
            raise Fault(f"{path} gave no answer ({brief(error)})") from None

    async def close(self) -> None:
        if http := self._http:
            self._http = None
            await http.aclose()

    async def base_model(self) -> dict[str, Json]:
        try:
            return next(model for model in (await self.ask("/v1/models"))["data"] if not model.get("parent"))
        except (LookupError, TypeError, StopIteration):
            raise Fault("/v1/models lists no model") from None

    async def version(self) -> tuple[int, ...] | None:
        """Returns the server's major and minor version, or None if the build does not report one."""
        with suppress(Fault, LookupError, TypeError):
            return release_of((await self.ask("/version"))["version"])
        return None

    async def tag(self) -> str | None:
        """Returns the tag that was last set on the server's weights. A restart clears it."""
        info = await self.ask("/weight_info")
        return info.get("weight_version") if isinstance(info, dict) else None

    async def set_tag(self, tag: str) -> None:
        await self.ask("/update_weight_version", {"new_version": tag})

    async def reset_prefix_cache(self) -> None:
        answer = await self.ask("/reset_prefix_cache?reset_running_requests=true", {})
        if isinstance(answer, dict) and not answer.get("success", True):
            raise Fault("it could not reset its prefix cache")

    async def complete(self, model: str, prompt: Sequence[int], **options: Json) -> Completion:
        # Set every option explicitly, since vLLM takes its defaults from the model's generation config.
        plain = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}
        plain |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
        request = {"model": model, "prompt": list(prompt), "logprobs": 0, "return_token_ids": True} | plain | options
        answer = await self.ask("/v1/completions", request)
        try:
            (choice,) = answer["choices"]
            ids, logprobs = choice["token_ids"], list(map(float, choice["logprobs"]["token_logprobs"]))
            if choice["finish_reason"] not in ("stop", "length") or not ids or len(ids) != len(logprobs):
                raise ValueError
            if not all(type(token) is int and token >= 0 for token in ids):
                raise Fault(f"/v1/completions gave ids that no token has: {excerpt(repr(ids), 300)}")
        except (LookupError, TypeError, ValueError):
            raise Fault(f"/v1/completions gave no complete response: {excerpt(repr(answer), 300)}") from None
        return Completion(ids, _checked(logprobs), is_truncated=choice["finish_reason"] == "length")

    async def prompt_logprobs(self, model: str, ids: Sequence[int]) -> list[float]:
        """Returns the log-prob of each id but the first."""
        request = {"model": model, "prompt": list(ids), "max_tokens": 1, "prompt_logprobs": 0}
        answer = await self.ask("/v1/completions", request)
        try:
            rows = answer["choices"][0]["prompt_logprobs"]
            return _checked([float(row[str(token)]["logprob"]) for token, row in zip(ids[1:], rows[1:], strict=True)])
        except (LookupError, TypeError, ValueError):
            raise Fault(f"/v1/completions gave no prompt log-probs: {excerpt(repr(answer), 300)}") from None


def release_of(version: str) -> tuple[int, ...] | None:
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found and "dev" not in version else None


def _checked(logprobs: list[float]) -> list[float]:
    if not all(math.isfinite(value) and value <= _ROUNDING for value in logprobs):
        raise Fault(f"/v1/completions gave log-probs that no probability has: {excerpt(repr(logprobs), 300)}")
    return logprobs
