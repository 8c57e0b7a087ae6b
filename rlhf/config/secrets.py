"""Redacts a config's secrets in what is saved and printed, and refuses to run a config that is redacted."""

import os
import re
from collections.abc import Iterator, Sequence

from rlhf.config.fields import Json
from rlhf.config.layers import KeyPath, Merged, dotted
from rlhf.errors import Problems
from rlhf.redaction import (
    PLACEHOLDER,
    evident_secrets,
    is_secret,
    looks_like_a_key,
    names_a_secret,
    redact,
    remember_secret,
)

_FREE_FORM = {"args", "environment_args", "command"}
_HARMLESS_NAME = re.compile(r"(?i)accept|content[-_]type|user[-_]agent|(.*_)?(revision|commit|sha\d*|checksum)")
# As in `--api-key X`, `password=X`, `"api_key": "X"` or `Bearer X`. It looks ahead, so that matches may overlap.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(--[\w-]+(?= )|[\w-]+(?=["']?[=:])|(?i:bearer)(?= ))(["']?[=:]? *["']?)([^\s&;,"']+))"""
)
_URL_USER = re.compile(r"(?<=://)[^/\s:@]+(?=@)")
_HIDDEN = re.compile(rf"(?<![\[<]){PLACEHOLDER}")  # [REDACTED] in brackets is the user's own text


def without_secrets(value: Json, path: KeyPath = ()) -> Json:
    return redact(_without_named_secrets(value, path))


def _without_named_secrets(value: Json, path: KeyPath) -> Json:
    if isinstance(value, dict):
        return {key: _without_named_secrets(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_named_secrets(item, place) for place, item in _items(value, path)]
    for secret in sorted(_secrets_in(value, path), key=len, reverse=True):
        value = str(value).replace(secret, PLACEHOLDER)
    return value


def remember_secrets(values: dict[str, Json]) -> None:
    for path, value in leaves(values):
        if str(path[-1]).endswith("api_key_env"):
            remember_secret(os.environ.get(str(value), ""))
        for secret in _secrets_in(value, path):
            remember_secret(secret)
            remember_secret(re.sub(r"^(Bearer|Basic|Token) |^[^\s:=]*[:=]", "", secret))  # it may appear with no prefix


def check_no_placeholder(merged: Merged, trusted: set[str]) -> None:
    """Values whose origin is in `trusted` are taken literally."""
    problems = Problems()
    for path, value in leaves(merged.values):
        if _HIDDEN.search(f"{dotted(path)} {value}") and (source := merged.source(path)) not in trusted:
            key = dotted(tuple(part for part in path if not str(part).startswith("--")))
            problems.add(
                f"{source}: `{key}` holds {PLACEHOLDER}, a placeholder for a value that was redacted when the "
                f"config was saved. Give the real one, as in `--{key} VALUE` or in a later config."
            )
    problems.raise_any()


def _secrets_in(value: Json, path: KeyPath) -> list[str]:
    """Returns the entire value if its key names a secret, or else the parts of it that are secret."""
    names, text = [key for key in path if isinstance(key, str)], str(value)
    if not value or isinstance(value, bool) or not names or "columns" in names or _HARMLESS_NAME.fullmatch(names[-1]):
        return []
    is_header = isinstance(path[-1], str) and names[-2:-1] and names[-2].endswith("headers")
    if is_header or is_secret(names[-1], text) or any(map(names_a_secret, names[:-1])):
        return [text]
    found = evident_secrets(text)
    if isinstance(value, str) and _FREE_FORM & set(names) and not os.path.exists(os.path.expanduser(text)):
        for name, sign, secret in _ASSIGNMENT.findall(text):
            # A colon is also common in prose and in patterns.
            if is_secret(name, secret) and (":" not in sign or looks_like_a_key(secret)):
                found.append(secret)
        found += [word for word in re.findall(r"[\w-]{20,}", text, re.ASCII) if _is_random(word)]
        found += _URL_USER.findall(text)
    return found


def _is_random(word: str) -> bool:
    """Whether it has a long run of mixed letters and digits, which model and class names do not."""
    return any(len(run) >= 20 and len(re.findall(r"\d+", run)) >= 3 for run in re.split("[_-]", word))


def _items(values: Sequence[Json], path: KeyPath) -> Iterator[tuple[KeyPath, Json]]:
    """In a command's arguments, a flag names the item that follows it."""
    for index, item in enumerate(values):
        flag = str(values[index - 1]) if index else ""
        yield (*path, index, *([flag] if re.fullmatch(r"--[\w-]+", flag) else [])), item


def leaves(value: Json, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Json]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif isinstance(value, list | tuple):
        for place, item in _items(value, path):
            yield from leaves(item, place)
    else:
        yield path, value
