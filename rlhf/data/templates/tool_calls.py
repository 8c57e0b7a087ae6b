"""Reads the tool calls in a reply, and gives their arguments the types that the tools' schemas name."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.call_forms import Malformed, Probe, as_function, form_of, literal, types_of
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import brief
from rlhf.types import Function, Json

_TYPES: dict[str, type | tuple[type, ...]] = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


class Parsed(NamedTuple):
    content: str  # the text before the calls, with any reasoning
    calls: list[Function]


Parse = Callable[[Sequence[int], Sequence[int]], Parsed]  # takes the ids before a reply, and the reply's


def check_takes_tools(chat: ChatFormat) -> None:
    if not (chat.templated and chat.template.reads("tools")):
        raise LeftOut(f"its {chat.name} format has no place for their schemas")


def call_parser(chat: ChatFormat, tools: Sequence[Json]) -> Parse:
    """Uses transformers' parser if the tokenizer has a `response_template`. Raises `LeftOut` if no parser fits."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    form = None if getattr(chat.tokenizer, "response_template", None) else form_of(chat, tools)

    def parse(prompt: Sequence[int], reply: Sequence[int]) -> Parsed:
        if form:
            in_reasoning, text = chat.opens_reasoning(prompt), chat.decode(reply, prompt, keep_special=True)
            answer = chat.template.reasoning.answer_start(text, in_reasoning)  # calls inside the reasoning are not run
            start, calls = form.read(text[answer:])
            content = chat.strip_markers(text[: answer + start] if calls else text, in_reasoning).rstrip()
        else:
            content, calls = _by_transformers(chat, tools, prompt, reply)
        calls = [call | {"arguments": cast(call["arguments"], schemas.get(call["name"]))} for call in calls]
        return Parsed(content, calls)

    return parse


def call_opening(chat: ChatFormat, tools: Sequence[Json], name: str | None) -> list[int]:
    """Returns the ids that start a call to the tool `name`, or to any. Raises `ValueError` if calls have no opening."""
    before, after = Probe(chat, tools).opening()
    if (closing := chat.template.reasoning.closing) in before:
        before = before.rpartition(closing)[2].lstrip()
    # The ids stop where a token does in a real call, so that the policy goes on as it was trained to.
    shown = name or tools[0]["function"]["name"]
    encoding, end = chat.with_control_tokens(before + shown + after), len(before + (name or ""))
    ids = [token for token, span in zip(encoding.ids, encoding.offsets, strict=True) if span[0 if name else 1] <= end]
    if not ids:
        raise ValueError
    return ids


def cast(value: Json, schema: Json) -> Json:
    """Models write `"3"` for 3, and 3 for `"3"`. A value that cannot take the type stays as it is."""
    if not isinstance(schema, dict):
        return value
    types = types_of(schema)
    if isinstance(value, str) and types and "string" not in types:
        read = literal(value.lower() if "boolean" in types else value)
        read = int(read) if "integer" in types and isinstance(read, float) and read.is_integer() else read
        value = read if any(isinstance(read, _TYPES.get(name, ())) for name in types) else value
    if isinstance(value, float) and "integer" in types and "number" not in types and value.is_integer():
        return int(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and types - {"null"} == {"string"}:
        return json.dumps(value)
    if isinstance(value, list):
        return [cast(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        properties, others = schema.get("properties", {}), schema.get("additionalProperties")
        return {key: cast(item, properties.get(key, others)) for key, item in value.items()}
    return value


def _by_transformers(chat: ChatFormat, tools: Sequence[Json], prompt: Sequence[int], reply: Sequence[int]) -> Parsed:
    try:
        message = chat.tokenizer.parse_response(list(reply), prefix=list(prompt), tools=list(tools))
    except Exception as error:  # a response template may name any of several parsers
        raise Malformed(brief(error)) from None
    thought = message.get("reasoning_content") or message.get("thinking")
    content = (f"<think>{thought}</think>" if thought else "") + (message.get("content") or "")
    return Parsed(content, list(map(as_function, message.get("tool_calls") or ())))
