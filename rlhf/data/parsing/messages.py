"""Converts OpenAI's and ShareGPT's messages, tool calls and tool schemas to what chat templates take."""

import json

from rlhf.data.parsing.images import as_image, is_image_part, is_only_an_image, listed_images
from rlhf.data.readers.cells import Fields, LeftOut, as_list, as_role, as_text, lower_keys, parsed
from rlhf.data.readers.rows import Row, check_message_count
from rlhf.errors import excerpt
from rlhf.types import IMAGE_MARK, Json, Message, ToolCall

_TEXT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss", "train", "training", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT gives a call a turn of its own


def as_messages(value: Json, name: str, row: Row) -> list[Message]:
    messages: list[Message] = []
    items = [single] if isinstance(single := parsed(value), dict) else as_list(value, name, row)
    check_message_count(len(items), row)
    for item in items:
        fields = lower_keys(item, row)
        message = _message(fields, row)
        last = messages[-1] if messages else Message(role="")
        joins_last = _role_of(fields) in _CALL_ROLES and last["role"] == "assistant"
        if joins_last and last.get("weight") == message.get("weight"):
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            if reasoning := message.get("reasoning_content"):
                last["reasoning_content"] = "\n".join(filter(None, [last.get("reasoning_content"), reasoning]))
        else:
            messages.append(message)
    return messages


def as_tools(value: Json, row: Row) -> list[Json] | None:
    """Returns the tool schemas, or None if the value is something other than function schemas."""
    tools = parsed(value) or []
    if not isinstance(tools, list):
        return None
    tools = [_without_arrow_nulls(parsed(tool), row) for tool in tools]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name", "type"} for tool in tools):
        return None
    return list(map(_nested, tools))


def _nested(tool: Fields) -> Fields:
    """Nests a flat function schema from OpenAI's Responses API under `function`. Other tool types are unchanged."""
    if "function" in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _first(fields: Fields, keys: tuple[str, ...]) -> Json:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _role_of(fields: Fields) -> str:
    return str(_first(fields, ("role", "from"))).strip().lower()


def _message(fields: Fields, row: Row) -> Message:
    content, reasoning = _first(fields, _TEXT_KEYS), as_text(_first(fields, _REASONING_KEYS), "reasoning", row)
    calls = parsed(fields.get("tool_calls") or fields.get("function_call"))
    if not fields.keys() & {"role", "from"} or not (calls or reasoning or fields.keys() & set(_TEXT_KEYS)):
        raise row.error(f"a message needs `role` and `content`, or `from` and `value`; this one has {list(fields)}.")
    if _role_of(fields) in _CALL_ROLES:
        if isinstance(content, str) and content.lstrip().startswith("<think>"):
            reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
        role, calls, content = "assistant", parsed(content) or [content], ""
    else:
        role = as_role(_first(fields, ("role", "from")), row)
    if role == "tool" and isinstance(content, dict | list | bool) and not _are_parts(content):
        content = json.dumps(_without_arrow_nulls(content, row), ensure_ascii=False, default=str)
    pictured = [part for part in content if is_image_part(part)] if isinstance(content, list) else []
    if isinstance(content, list):
        if typed := [_call_in(part) for part in content if _is_call(part)]:
            calls = [*(calls if isinstance(calls, list) else filter(None, [calls])), *typed]
        content = [part for part in content if not _is_call(part)]
        content, thought = _joined_parts(content, row)
        reasoning += thought
    message = Message(role=role, content=as_text(content, "content", row))
    if pictured:  # a part with no image of its own takes one from the record's column
        message["images"] = [image for part in pictured if (image := as_image(lower_keys(part, row), row))]
    elif attached := listed_images(fields.get("images"), row) if role == "user" and "images" in fields else []:
        unmarked = 0 if IMAGE_MARK in message["content"] else len(attached)  # as Ollama has them
        message |= Message(content=IMAGE_MARK * unmarked + message["content"], images=attached)
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, row) for call in (calls if isinstance(calls, list) else [calls])]
    if name := as_text(fields.get("name"), "name", row):
        message["name"] = name
    if call_id := as_text(fields.get("tool_call_id"), "tool_call_id", row):
        message["tool_call_id"] = call_id
    if role == "assistant" and not _is_trained(_first(fields, _WEIGHT_KEYS), row):
        message["weight"] = 0
    return message


def _is_call(part: Json) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_CALL_ROLES, "tool_use")


def _call_in(part: Fields) -> Json:
    """LLaMA-Factory serializes a call as the part's value, and Anthropic names its arguments `input`."""
    return _first(part, (*_TEXT_KEYS, part["type"])) or {"arguments": part.get("input")} | part


def _are_parts(content: Json) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, dict) and (part.get("type") == "text" or is_only_an_image(part)) for part in content
    )


def _joined_parts(parts: list[Json], row: Row) -> tuple[str, str]:
    """Joins a message's content parts, and returns the text and the reasoning."""
    text = reasoning = ""
    for part in (lower_keys({"text": part} if isinstance(part, str) else part, row) for part in parts):
        kind = part.get("type") or "text"
        if is_image_part(part):
            text += IMAGE_MARK
            continue
        if kind not in ("text", "input_text", "output_text", *_REASONING_KEYS):
            raise LeftOut("content other than text")
        if (value := _first(part, (*_TEXT_KEYS, kind))) is None:
            raise row.error(f"a {kind} part of a message has no `text`; it has {list(part)}.")
        if kind in _REASONING_KEYS:
            reasoning += _joined_parts(value, row)[0] if isinstance(value, list) else as_text(value, kind, row)
        else:
            text += as_text(value, "text", row)
    return text, reasoning


def _call(value: Json, row: Row) -> ToolCall:
    fields = parsed(value)
    function = (fields.get("function") or fields) if isinstance(fields, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise row.error(f"a tool call needs a `name` and its `arguments`, not {excerpt(repr(value), 60)}.")
    given = _first(function, ("arguments", "parameters")) or {}
    if not isinstance(arguments := parsed(_without_arrow_nulls(given, row)), dict):
        raise LeftOut("a tool call's arguments are not a JSON object")
    call = ToolCall(type="function", function={"name": name, "arguments": arguments})
    return call | {"id": str(fields["id"])} if fields.get("id") else call


def _is_trained(weight: Json, row: Row) -> bool:
    word = str(weight).strip().lower()
    if row.checks_weights and word not in ("none", "1", "1.0", "true", "0", "0.0", "false"):
        raise row.error(f"a message's weight is {weight!r}. Use 1 to train on it and 0 not to.")
    return word not in ("0", "0.0", "false")


def _without_arrow_nulls(value: Json, row: Row) -> Json:
    if row.from_arrow and isinstance(value, dict):
        return {key: _without_arrow_nulls(item, row) for key, item in value.items() if item is not None}
    return [_without_arrow_nulls(item, row) for item in value] if isinstance(value, list) else value
