"""Keeps a config's secrets out of what is saved and printed, and the placeholder that stands for them out of runs."""

import os
import re
from collections.abc import Iterator

from rlhf.config.fields import Json
from rlhf.config.layers import KeyPath, Merged, dotted
from rlhf.errors import Problems
from rlhf.redaction import PLACEHOLDER, SECRET_SHAPE, is_secret, names_a_secret, redact, remember_secret

_FREE_FORM = {"args", "environment_args"}
_HARMLESS_NAME = re.compile(r"(?i)accept|content[-_]type|user[-_]agent|(.*_)?(revision|commit|sha\d*|checksum)")
_ASSIGNMENT = re.compile(r"""(?=(?:([\w-]+)=|--([\w-]+) +|\b((?i:bearer)) +)["']?([^\s&;,"']+))(?<![\w-])""")
_RANDOM = re.compile(r"(?<![\w-])(?=[\w-]*?(?=[^\W_]*\d)(?=[^\W_]*[A-Za-z])[^\W_]{20})[\w-]+", re.ASCII)
_URL_USER = re.compile(r"(?<=://)[^/\s:@]+(?=@)")
_HIDDEN = re.compile(rf"(?<![\[<]){PLACEHOLDER}")  # [REDACTED] is a text of the user's own


def without_secrets(value: Json, path: KeyPath = ()) -> Json:
    if isinstance(value, dict):
        return {key: without_secrets(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, (*path, index)) for index, item in enumerate(value)]
    for secret in sorted(_secrets_in(value, path), key=len, reverse=True):
        value = str(value).replace(secret, PLACEHOLDER)
    return redact(value) if isinstance(value, str) else value


def remember_secrets(values: dict[str, Json]) -> None:
    for path, value in _leaves(values):
        if str(path[-1]).endswith("api_key_env"):
            remember_secret(os.environ.get(str(value), ""))
        for secret in _secrets_in(value, path):
            remember_secret(secret)
            remember_secret(re.sub(r"^(Bearer|Basic|Token) |^[^\s:=]*[:=]", "", secret))  # it may be quoted bare


def check_no_placeholder(merged: Merged, meant: set[str]) -> None:
    """`meant` holds the origins that are taken at their word."""
    problems = Problems()
    for path, value in _leaves(merged.values):
        if _HIDDEN.search(f"{dotted(path)} {value}") and (source := merged.source(path)) not in meant:
            problems.add(
                f"{source}: `{dotted(path)}` holds {PLACEHOLDER}, which stands for a value that was left out when the "
                f"config was saved. Give the real one, as in `--{dotted(path)} VALUE` or in a later config."
            )
    problems.raise_any()


def _secrets_in(value: Json, path: KeyPath) -> list[str]:
    """The value as a whole if its name says so, or else the parts of it that are secret."""
    names, text = [key for key in path if isinstance(key, str)], str(value)
    if not value or isinstance(value, bool) or not names or "columns" in names or _HARMLESS_NAME.fullmatch(names[-1]):
        return []
    if is_secret(names[-1], text) or any(map(names_a_secret, names[:-1])) or any(n.endswith("headers") for n in names):
        return [text]
    found = [each["key"] or each["login"] or each["value"] for each in SECRET_SHAPE.finditer(text)]
    if isinstance(value, str) and _FREE_FORM & set(names) and not os.path.exists(os.path.expanduser(text)):
        found += [secret for *name, secret in _ASSIGNMENT.findall(text) if is_secret("".join(name), secret)]
        found += _RANDOM.findall(text) + _URL_USER.findall(text)
    return found


def _leaves(value: Json, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Json]]:
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, (*path, key))
