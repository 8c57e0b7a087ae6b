"""The requests that we make of one vLLM server."""

import asyncio
import os
from collections.abc import Sequence

import httpx2

from rlhf.errors import brief, excerpt
from rlhf.types import Json

_REQUESTS_AT_ONCE = 256


class Fault(Exception):
    """A server did not answer, or not as it should. It may yet recover."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, address: str, timeout: float) -> None:
        self.address, self.timeout = address.rstrip("/").removesuffix("/v1"), timeout
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._http: httpx2.AsyncClient | None = None

    async def ask(self, path: str, body: Json = None, timeout: float | None = None) -> Json:
        """A POST if there is a body. Gives the answer's JSON, or its text."""
        if not self._http:
            key = os.environ.get("VLLM_API_KEY")
            self._http = httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {key}"} if key else {},
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),  # vLLM hangs up after 5 idle seconds
            )
        limit = httpx2.Timeout(timeout or self.timeout, connect=min(10, self.timeout))
        try:
            async with self._slots:
                method = "GET" if body is None else "POST"
                response = await self._http.request(method, self.address + path, json=body, timeout=limit)
            if not response.is_success:
                said = excerpt(" ".join(response.text.split()), 300)
                raise Fault(f"{path} answered HTTP {response.status_code}, {said!r}", response.status_code)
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

    async def tag(self) -> str | None:
        """What its weights were last called. A restart forgets it."""
        info = await self.ask("/weight_info")
        return info.get("weight_version") if isinstance(info, dict) else None

    async def set_tag(self, tag: str) -> None:
        await self.ask("/update_weight_version", {"new_version": tag})

    async def reset_prefix_cache(self) -> None:
        answer = await self.ask("/reset_prefix_cache?reset_running_requests=true", {})
        if isinstance(answer, dict) and not answer.get("success", True):
            raise Fault("it could not reset its prefix cache")

    async def complete(self, model: str, prompt: Sequence[int], **options: Json) -> tuple[list[int], list[float]]:
        # Each is spelled out, since vLLM takes its defaults from the model's generation config.
        plain = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "ignore_eos": True}
        request = {"model": model, "prompt": list(prompt), "logprobs": 0, "return_token_ids": True} | plain | options
        answer = await self.ask("/v1/completions", request)
        try:
            (choice,) = answer["choices"]
            ids, logprobs = list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"]))
            if choice["finish_reason"] not in ("stop", "length") or not ids or len(ids) != len(logprobs):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            raise Fault(f"/v1/completions gave no whole response: {excerpt(repr(answer), 300)}") from None
        return ids, logprobs

    async def read(self, model: str, ids: Sequence[int]) -> list[float]:
        """The log-prob of each id but the first."""
        request = {"model": model, "prompt": list(ids), "max_tokens": 1, "prompt_logprobs": 0}
        answer = await self.ask("/v1/completions", request)
        try:
            rows = answer["choices"][0]["prompt_logprobs"]
            return [float(row[str(token)]["logprob"]) for token, row in zip(ids[1:], rows[1:], strict=True)]
        except (LookupError, TypeError, ValueError):
            raise Fault(f"/v1/completions gave no prompt log-probs: {excerpt(repr(answer), 300)}") from None
