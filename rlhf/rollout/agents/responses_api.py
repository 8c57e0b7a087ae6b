"""OpenAI's Responses API: text, reasoning and function calls."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence

from pydantic import Field

from rlhf.errors import excerpt
from rlhf.rollout.agents.requests import MODEL, ApiError, Body, Reply, Request, unsupported
from rlhf.types import Json, as_openai_call

Item = dict[str, Json]


class CreateResponse(Body):
    input: str | list[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: dict[str, str | None] | None = None
    text: dict[str, Json] | None = None
    truncation: str | None = None
    include: list[str] | None = None

    def read(self, stored: dict[str, Json]) -> Request:
        """`stored` has the items of the rollout's earlier responses, by id."""
        self.refuse_other_fields()
        if {key: value for key, value in (self.text or {}).items() if value} not in ({}, {"format": {"type": "text"}}):
            raise unsupported("text", "a forced format or verbosity")
        if self.truncation not in (None, "disabled"):
            raise unsupported("truncation", "dropping part of the input")
        if set(self.include or ()) - {"reasoning.encrypted_content"}:  # the reasoning is always there, as text
            raise unsupported("include", "extra output")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        effort = (self.reasoning or {}).get("effort")
        return self.request([*system, *_as_messages(self._items(stored))], effort, self.max_output_tokens)

    def result(self, replies: Sequence[Reply], stored: dict[str, Json]) -> dict[str, Json]:
        (reply,), name = replies, _new_id("resp")
        status = "incomplete" if reply.is_truncated else "completed"
        output = list(_output(reply, status))
        stored[name] = [*self._items(stored), *output]
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_truncated else None,
            "output": output,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.tokens,
            },
        }

    def events(self, result: dict[str, Json]) -> Iterator[str]:
        begun: Item = {"response": result | {"status": "in_progress", "output": [], "usage": None}}
        events: list[tuple[str, Item]] = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(result["output"]):
            events += [(kind, fields | {"output_index": index}) for kind, fields in _item_events(item)]
        for number, (kind, fields) in enumerate([*events, (result["status"], {"response": result})]):
            data = {"type": f"response.{kind}", "sequence_number": number} | fields
            yield f"event: response.{kind}\ndata: {json.dumps(data)}\n\n"

    def _items(self, stored: dict[str, Json]) -> list[Item]:
        if (name := self.previous_response_id) and name not in stored:
            message = f"Previous response with id {excerpt(name, 60)!r} not found."
            raise ApiError(message, "previous_response_id", "previous_response_not_found")
        own = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return [*(stored[name] if name else []), *own]


def _as_messages(items: Sequence[Item]) -> list[Item]:
    """A reply's reasoning, text and calls are separate items, in that order, and here become one message."""
    messages: list[Item] = []
    for item in items:
        kind, last = item.get("type") or "message", messages[-1] if messages else {}
        is_open = last.get("role") == "assistant"
        if kind == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            thought = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
            messages.append({"role": "assistant", "content": None, "reasoning_content": thought})
        elif kind == "function_call":
            messages += [] if is_open else [{"role": "assistant", "content": None}]
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind == "function_call_output":
            output = item.get("output")
            parts = output if isinstance(output, list) else [output]
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _as_text_parts(parts)})
        elif kind != "message":
            raise unsupported("input", f"items of the type {excerpt(repr(kind), 40)}")
        elif is_open and item.get("role") == "assistant" and last["content"] is None:
            last["content"] = item.get("content")
        else:
            messages.append({"role": item.get("role"), "content": item.get("content")})
    return messages


def _as_text_parts(parts: list[Json]) -> list[Json]:
    return [{"type": "text", "text": ""}, *parts]  # without a part of this type, a tool's list would be read as data


def _output(reply: Reply, status: str) -> Iterator[Item]:
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        yield {"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content}
    if reply.content or not reply.calls:
        parts = [{"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}]
        yield {"type": "message", "id": _new_id("msg"), "role": "assistant", "status": status, "content": parts}
    for call in map(as_openai_call, reply.calls):
        yield {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], "status": status} | call["function"]


def _item_events(item: Item) -> Iterator[tuple[str, Item]]:
    where = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), where = item["content"], where | {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"
