"""OpenAI's chat completions API."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import Field

from rlhf.rollout.agents.requests import MODEL, Body, Reply, Request, unsupported
from rlhf.types import Json, as_openai_call


class ChatCompletion(Body):
    messages: list[dict[str, Json]]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    reasoning_effort: str | None = None
    response_format: dict[str, Json] | None = None
    modalities: list[str] | None = None
    stream_options: dict[str, Json] | None = None

    def read(self, stored: dict[str, Json]) -> Request:
        self.refuse_other_fields()
        if self.response_format and self.response_format.get("type") != "text":
            raise unsupported("response_format", "a forced format")
        if set(self.modalities or ()) - {"text"}:
            raise unsupported("modalities", "output other than text")
        request = self.request(self.messages, self.reasoning_effort, self.max_completion_tokens or self.max_tokens)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return replace(request, stop=tuple(filter(None, stop)), count=self.n or 1)

    def result(self, replies: Sequence[Reply], stored: dict[str, Json]) -> dict[str, Json]:
        prompt, completion = replies[0].prompt_tokens, sum(reply.tokens for reply in replies)
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": MODEL,
            "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
            "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
        }

    def events(self, result: dict[str, Json]) -> Iterator[str]:
        common = result | {"object": "chat.completion.chunk", "usage": None}
        chunks = []
        for choice in result["choices"]:
            delta = dict(choice["message"])
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
            for part, reason in ((delta, None), ({}, choice["finish_reason"])):
                chunks.append(
                    common | {"choices": [{"index": choice["index"], "delta": part, "finish_reason": reason}]}
                )
        if (self.stream_options or {}).get("include_usage"):
            chunks.append(common | {"choices": [], "usage": result["usage"]})
        return (f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])


def _choice(index: int, reply: Reply) -> dict[str, Json]:
    message: dict[str, Json] = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message |= dict.fromkeys(["reasoning_content", "reasoning"], reply.reasoning)  # clients read either
    if reply.calls:
        message |= {"content": reply.content or None, "tool_calls": list(map(as_openai_call, reply.calls))}
    reason = "length" if reply.is_truncated else "tool_calls" if reply.calls else "stop"
    return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}
