"""Keeps secrets out of saved configs, and the placeholder that stands for them out of runs."""

import re
from collections.abc import Iterator

from rlhf.config.fields import Json
from rlhf.config.layers import KeyPath, Merged, dotted
from rlhf.errors import Problems, redact

PLACEHOLDER = "REDACTED"

_SECRET = re.compile(
    r"(^|_)(api_?key|access_key|secret(_key)?|password|authorization"
    r"|(access|api|auth|bearer|github|hf|hub|refresh|secret|session)_token)$"
)
_LIKE_A_KEY = re.compile(r"(?!.*[<>\[\]{}#])((?=.*\d)[!-~]{8,}|[!-~]{20,})")  # long, and not a marker
_HIDDEN = re.compile(rf"(?<![\[<]){PLACEHOLDER}")  # [REDACTED] is a text of the user's own


def without_secrets(value: Json, name: str = "") -> Json:
    if isinstance(value, dict):
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name) for item in value]
    if _is_secret(name.lower().replace("-", "_"), value):
        return PLACEHOLDER
    return redact(value) if isinstance(value, str) else value


def check_no_placeholder(merged: Merged, meant: set[str]) -> None:
    """`meant` holds the origins that are taken at their word."""
    problems = Problems()
    for path in _placeholders(merged.values, ()):
        if (source := merged.source(path)) not in meant:
            problems.add(
                f"{source}: `{dotted(path)}` holds {PLACEHOLDER}, which stands for a value that was left out when the "
                f"config was saved. Give the real one, as in `--{dotted(path)} VALUE` or in a later config."
            )
    problems.raise_any()


def _is_secret(name: str, value: object) -> bool:
    if not value or isinstance(value, bool):
        return False
    # Around language models most tokens are a tokenizer's, so there the value decides.
    return bool(_SECRET.search(name) or (re.search(r"(^|_)token$", name) and _LIKE_A_KEY.fullmatch(str(value))))


def _placeholders(value: Json, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [(*path, key)] if _HIDDEN.search(str(key)) else _placeholders(item, (*path, key))
    elif isinstance(value, str) and _HIDDEN.search(value):
        yield path
