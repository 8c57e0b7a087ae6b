"""Recognises secrets, and hides them in any text that is printed or stored."""

import functools
import itertools
import json
import os
import re
from typing import Any, TypeVar, cast
from urllib.parse import quote

T = TypeVar("T")
PLACEHOLDER = "REDACTED"

_SECRET_NAME = re.compile(
    r"(^|_)(api_?keys?|secrets?|passw(or)?d|passphrase|pwd|credentials?|auth(orization)?|bearer|cookies?"
    r"|(access|anthropic|api|app|auth|azure|bearer|client|gemini|github|google|grader|hf|hub|judge|license|openai"
    r"|private|refresh|secret|service|session|subscription|wandb)_?(token|key)s?)$"
)
# Here "token" often means a tokenizer's, and "key" a column's name, so for these names the value decides.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(token|pass|keys?)$")
_NAME_OR_MARKER = re.compile(
    r"[A-Za-z][a-z]{0,13}\d?([_./-]?([A-Z][a-z]{2,13}|(?<=[_./-])[a-z]{1,14}\d?|(?<=_)\d))*|[<\[{#].*"
)
_KEY_OR_LOGIN = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,})|(?<=://)[^/\s:@\"<>]*:[^/\s\"<>]+(?=@)")
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w-]{1,60})=([^\s&#\"'\\<>]+)")

_remembered: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Whether an argument, header or environment variable is a secret. The path of a key file is not."""
    if not value or not (kind := _kind_of(name)) or ("/" in value and os.path.exists(os.path.expanduser(value))):
        return False
    return kind == "secret" or looks_like_a_key(value)


def looks_like_a_key(value: str) -> bool:
    is_long = len(value) >= (8 if re.search(r"\d", value) else 20)
    return is_long and value.isascii() and " " not in value and not _NAME_OR_MARKER.fullmatch(value[:200])


def evident_secrets(text: str) -> list[str]:
    """Finds strings in a known API key format, and the passwords and keys in URLs."""
    parameters = [found[2] for found in _URL_PARAMETER.finditer(text) if _is_secret_parameter(found)]
    return _KEY_OR_LOGIN.findall(text) + parameters


def names_a_secret(name: str) -> bool:
    return _kind_of(name) == "secret"


def remember_secret(value: str) -> None:
    """Registers a secret, so that it is redacted wherever it appears, such as in a reward's exception."""
    _remembered.add(value)


def redact(value: T, only_known: bool = False) -> T:
    """Hides the secrets of the config and the environment and, unless `only_known`, the `evident_secrets`.

    It takes a text or a JSON value, since redacting serialized JSON could break its syntax.
    """
    from_environment = (os.environ[name] for name in os.environ if _kind_of(name) and is_secret(name, os.environ[name]))
    secrets = sorted({*_remembered, *from_environment}, key=len, reverse=True)

    def hide(item: Any) -> Any:
        if isinstance(item, dict):
            return {hide(key): hide(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(hide, item))
        if not isinstance(item, str):
            return item
        for spelling in itertools.chain.from_iterable(map(_spellings, secrets)):
            item = item.replace(spelling, PLACEHOLDER)
        return item if only_known else _URL_PARAMETER.sub(_hide_parameter, _KEY_OR_LOGIN.sub(PLACEHOLDER, item))

    return cast(T, hide(value))


def _hide_parameter(found: re.Match[str]) -> str:
    return f"{found[1]}={PLACEHOLDER}" if _is_secret_parameter(found) else found[0]


def _is_secret_parameter(found: re.Match[str]) -> bool:
    name = found[1].lower()
    return name in ("key", "token", "sig") or name.endswith("signature") or is_secret(found[1], found[2])


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    return "secret" if _SECRET_NAME.search(words) else "ambiguous" if _AMBIGUOUS_NAME.search(words) else None


@functools.lru_cache(maxsize=4096)
def _spellings(secret: str) -> tuple[str, ...]:
    """The secret and its escaped forms. A short word or number gives none, since ordinary text would match."""
    secret = secret.strip()
    if len(secret) < (12 if secret.isalpha() or secret.isdecimal() else 6):
        return ()
    escaped = (json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="replace"))
    return tuple(dict.fromkeys([secret, *escaped]))
