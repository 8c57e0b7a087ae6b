"""Reads the values inside a row, whichever letter case and file type they came in."""

import json
import re
from typing import Any

from rlhf.data.rows import Row
from rlhf.errors import excerpt, suggest
from rlhf.types import Message

MESSAGE_LIST = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value|name)"\s*:', re.IGNORECASE)
_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
}


class LeftOut(Exception):
    """A record that is well formed but of no use here. The argument is the reason that it is counted under."""


def lower_keys(mapping: Any, row: Row) -> dict[str, Any]:
    if not isinstance(mapping, dict):
        raise row.error(f"expected an object with named fields, found {excerpt(repr(mapping), 60)}.")
    lowered = {str(key).strip().lower(): value for key, value in mapping.items()}
    if len(lowered) < len(mapping):
        raise row.error(f"two of the fields {list(mapping)} differ only in letter case or spaces. Rename one.")
    return lowered


def as_text(value: Any, name: str, row: Row) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "" if value != value else str(value)  # pandas writes a missing cell as NaN
    if not isinstance(value, str):
        raise row.error(f"`{name}` should be text, not {excerpt(repr(value), 60)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"`{name}` holds half a character, {value[error.start]!a}. Remove it.") from None
    return value


def as_list(value: Any, name: str, row: Row) -> list[Any]:
    """A list, or the JSON for one in a spreadsheet's cell."""
    if value is None or value == "":
        return []
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise row.error(f"`{name}` should be a JSON list, not {excerpt(repr(value), 60)}.") from None
    if not isinstance(value, list | tuple):
        raise row.error(f"`{name}` should be a list, not {excerpt(repr(value), 60)}.")
    return list(value)


def as_switch(value: Any, name: str, row: Row) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "1.0", "false", "0", "0.0", "none", "null", "nan", ""):
        raise row.error(f"`{name}` should be true or false, not {value!r}.")
    return word in ("true", "1", "1.0")


def as_role(value: Any, row: Row) -> str:
    name = str(value).strip().lower()
    if name in ("tool", "function", "function_call", "observation"):
        raise LeftOut("tool calls")
    if name not in _ROLES:
        raise row.error(f"unknown role {value!r}. {suggest(name, _ROLES)}")
    return _ROLES[name]


def holds_messages(value: Any) -> bool:
    """A message, a list of them, or the JSON of such a list in a spreadsheet's cell."""
    if isinstance(value, str):
        return bool(MESSAGE_LIST.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def as_messages(value: Any, name: str, row: Row) -> list[Message]:
    items = [value] if isinstance(value, dict) else as_list(value, name, row)
    return [_as_message(lower_keys(item, row), row) for item in items]


def _as_message(fields: dict[str, Any], row: Row) -> Message:
    if fields.get("tool_calls"):
        raise LeftOut("tool calls")
    role_key = next((key for key in ("role", "from") if key in fields), None)
    content_key = next((key for key in ("content", "value", "text") if key in fields), None)
    if not role_key or not content_key:
        raise row.error(f"a message needs `role` and `content`, or `from` and `value`; this one has {list(fields)}.")
    content = fields[content_key]
    if isinstance(content, list):
        parts = [lower_keys(part, row) for part in content]
        if any(part.get("type") != "text" for part in parts):
            raise LeftOut("content other than text")
        content = "".join(as_text(part.get("text"), "text", row) for part in parts)
    return Message(role=as_role(fields[role_key], row), content=as_text(content, content_key, row))
