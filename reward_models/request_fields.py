"""The optional fields of a judge's request. Providers reject different ones, and name the field in their error."""

import re

from rlhf.config.rewards.judge import JudgeReward
from rlhf.types import Json

_BRIEF_REPLY, _THINKING_REPLY = 1024, 8192  # tokens; a large limit is refused by a server with a small context
_REASONING_MODEL_REPLY = 25_000  # what OpenAI advises, since its limit counts the reasoning
# A field's name alone is not enough: the error for a text that is too long also names the limit.
_REFUSAL = re.compile(
    r"unsupported|not support|n't support|unrecognized|unknown|not permitted|not allowed|only allowed|deprecated"
    r"|unavailable|missing field|enabled only|must be one of",
    re.IGNORECASE,
)
# For each field: the pattern that finds it in an error, and what to log. Schema keywords come before the schema.
_CHANGES = {
    "max_tokens": (r"max_tokens", "takes `max_completion_tokens` in place of `max_tokens`"),
    "temperature": (r"temperature", "takes no temperature, so its grades may vary"),
    "maxLength": (r"max_?length", "takes no `maxLength` in its schema"),
    "enum": (r"\benum\b", "takes no `enum` in its schema"),
    "response_format": (r"response.format|json_schema", "takes no schema, so only its instructions ask for JSON"),
}


class RequestFields:
    def __init__(self, spec: JudgeReward) -> None:
        self.spec = spec
        self._refused: set[str] = set()

    def applied_to(self, request: dict[str, Json]) -> dict[str, Json]:
        """The user's `args` win, and None removes a field."""
        limit = {"max_tokens": self.spec.max_tokens or _BRIEF_REPLY}
        if "max_tokens" in self._refused or "max_completion_tokens" in self.spec.args:  # Gemini refuses both at once
            limit = {"max_completion_tokens": self.spec.max_tokens or _REASONING_MODEL_REPLY}
        fields = _without(request | {"temperature": 0} | limit, self._refused) | self.spec.args
        return {key: value for key, value in fields.items() if value is not None}

    def adapt(self, sent: dict[str, Json], refusal: str) -> str | None:
        """Omits the rejected field from now on. Returns a description of the change, if there was one."""
        for field, (pattern, change) in _CHANGES.items() if _REFUSAL.search(refusal) else ():
            was_sent = field not in self.spec.args and _without(sent, {field}) != sent
            if was_sent and re.search(pattern, refusal, re.IGNORECASE):
                is_new = field not in self._refused
                self._refused.add(field)
                return change if is_new else None
        return None

    def with_reasoning_budget(self, sent: dict[str, Json]) -> dict[str, Json] | None:
        """Returns the request with a higher token limit, to retry a truncated reply. None if the user set the limit."""
        is_chosen = self.spec.max_tokens or "max_tokens" in self.spec.args
        return sent | {"max_tokens": _THINKING_REPLY} if "max_tokens" in sent and not is_chosen else None


def _without(value: Json, keys: set[str]) -> Json:
    if not isinstance(value, dict):
        return value
    return {key: _without(item, keys) for key, item in value.items() if key not in keys}
