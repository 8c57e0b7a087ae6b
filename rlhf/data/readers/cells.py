"""Reads the values inside a row, whichever letter case and file type they came in."""

import ast
import json
import math
import re
from contextlib import suppress

from rlhf.data.readers.rows import Row
from rlhf.errors import excerpt, suggest
from rlhf.types import Json

Fields = dict[str, Json]  # the fields of a row or a message, with lower-case names

MESSAGE_LIST = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value|name)"\s*:', re.IGNORECASE)
_WRITTEN_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*(['"])(role|from|content|value)\2\s*:""", re.IGNORECASE)
_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}


class LeftOut(Exception):
    """Skips a record that is well formed but unusable here. The argument is the reason that it is counted under."""


def lower_keys(mapping: Json, row: Row) -> Fields:
    if not isinstance(mapping, dict):
        raise row.error(f"expected an object with named fields, found {excerpt(repr(mapping), 60)}.")
    lowered = {str(key).strip().lower(): value for key, value in mapping.items()}
    if len(lowered) < len(mapping):
        raise row.error(f"two of the fields {list(mapping)} differ only in letter case or spaces. Rename one.")
    return lowered


def as_text(value: Json, name: str, row: Row) -> str:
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


def is_empty(value: Json) -> bool:
    """Whether a cell is empty. pandas writes an empty cell as NaN."""
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def parsed(value: Json) -> Json:
    """Parses a JSON cell, or a Python literal as pandas and `datasets` write to CSV. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def as_list(value: Json, name: str, row: Row) -> list[Json]:
    if value is None or value == "" or value != value:
        return []
    if not isinstance(items := parsed(value), list | tuple):
        advice = " Save the data as JSONL or Parquet." if isinstance(value, str) else ""
        raise row.error(f"`{name}` should be a list, not {excerpt(repr(value), 60)}.{advice}")
    return list(items)


def as_switch(value: Json, name: str, row: Row) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "1.0", "false", "0", "0.0", "none", "null", "nan", ""):
        raise row.error(f"`{name}` should be true or false, not {value!r}.")
    return word in ("true", "1", "1.0")


def as_role(value: Json, row: Row) -> str:
    name = str(value).strip().lower()
    if name not in _ROLES:
        raise row.error(f"unknown role {value!r}. {suggest(name, _ROLES)}")
    return _ROLES[name]


def holds_messages(value: Json) -> bool:
    """Whether the value is a message or a list of them, either parsed or serialized in a spreadsheet cell."""
    if isinstance(value, str):
        if not (_WRITTEN_MESSAGES.match(value) or MESSAGE_LIST.match(value)):
            return False
        if isinstance(value := parsed(value), str):
            return value.lstrip().startswith("[")  # a malformed list must raise later, not be trained on as text
    first = value[0] if isinstance(value, list) and value else value
    fields = {str(key).lower(): item for key, item in first.items()} if isinstance(first, dict) else {}
    # Other objects have such keys too, as a flight has `from`.
    roles = [str(fields[key]).strip().lower() for key in ("role", "from") if key in fields]
    return any(role in _ROLES or fields.keys() & {"content", "value", "text"} for role in roles)
