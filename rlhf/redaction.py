"""Recognises secrets, and hides them in any text that is printed or stored."""

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

PLACEHOLDER = "REDACTED"

_SECRET_NAME = re.compile(
    r"(^|_)(api_?keys?|secrets?|passw(or)?d|passphrase|pwd|credentials?|auth(orization)?|bearer|cookies?"
    r"|(access|api|auth|bearer|github|hf|hub|refresh|secret|session)_?token|(?<!^)key)$"
)
# Around language models most tokens are a tokenizer's, and many keys name a column. There the value decides.
_AMBIGUOUS_NAME = re.compile(
    r"(^|_)(token|pass|(answer|column|completion|content|data|field|group|gt|id|input|label|output|prompt|question"
    r"|reference|response|result|reward|score|solution|sort|target|text|truth)_key)$|^keys?$"
)
_LIKE_A_KEY = re.compile(r"(?!.*[<>\[\]{}#])(?![a-z]+([_.][a-z]+)+$)((?=.*\d)[!-~]{8,}|[!-~]{20,})")
SECRET_SHAPE = re.compile(
    r"\b(?P<key>hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,})"
    r"|(?<=://)(?P<login>[^/\s:@\"]*:[^/\s\"]+)(?=@)"
    r"|(?P<kept>[?&](?i:[\w-]{0,40}(key|token|secret|password|auth|sig|signature|credential))=)(?P<value>[^\s&#\"'\\]+)"
)

_remembered: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Judges an argument, a header or an environment variable. The path of a key file is no secret."""
    if not value or not (kind := _kind_of(name)) or ("/" in value and os.path.exists(os.path.expanduser(value))):
        return False
    return kind == "secret" or bool(_LIKE_A_KEY.fullmatch(value))


def names_a_secret(name: str) -> bool:
    return _kind_of(name) == "secret"


def remember_secret(value: str) -> None:
    """From now on it is hidden wherever it appears, such as in a reward's exception."""
    _remembered.add(value)


def hide_known_secrets(text: str) -> str:
    """Hides those of the config and the environment, and leaves the rest of the text as it is."""
    from_environment = (os.environ[name] for name in os.environ if _kind_of(name) and is_secret(name, os.environ[name]))
    for secret in sorted({*_remembered, *from_environment}, key=len, reverse=True):
        for spelling in _spellings(secret):
            text = text.replace(spelling, PLACEHOLDER)
    return text


def redact(text: str) -> str:
    """Also hides whatever has the shape of a key, and passwords and keys in URLs."""
    return SECRET_SHAPE.sub(lambda found: (found["kept"] or "") + PLACEHOLDER, hide_known_secrets(text))


def redact_values(value: Any, hide: Callable[[str], str] = redact) -> Any:
    """Redacts each text in a JSON value. Redacting the serialized form could break its syntax."""
    if isinstance(value, dict):
        return {redact_values(key, hide): redact_values(item, hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    return "ambiguous" if _AMBIGUOUS_NAME.search(words) else "secret" if _SECRET_NAME.search(words) else None


@functools.lru_cache(maxsize=4096)
def _spellings(secret: str) -> tuple[str, ...]:
    """A short word or number is left alone, since it would also be hidden in ordinary text."""
    secret = secret.strip()
    if len(secret) < (12 if secret.isalpha() or secret.isdecimal() else 6):
        return ()
    escaped = (json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="replace"))
    return tuple(dict.fromkeys([secret, *escaped]))
