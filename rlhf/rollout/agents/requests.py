"""A request for a reply, and that reply, in the one form that both of OpenAI's APIs are translated to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict

from rlhf.data.parsing.messages import as_messages
from rlhf.data.readers.cells import LeftOut
from rlhf.data.readers.rows import Row
from rlhf.errors import InputError, excerpt
from rlhf.types import IMAGE_MARK, Json, Message, ToolCall

MODEL = "policy"  # the name that the endpoint lists. A request may give any other.

# The run's sampling settings win over the first line, and the second does not affect a reply.
_OVERRULED = """temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty
    model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention stream_options"""
_OFF_UNLESS_SET = "logprobs top_logprobs logit_bias functions echo background"


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @property
    def body(self) -> dict[str, Json]:
        error = {"message": str(self), "type": "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": error}


def rollout_ended() -> ApiError:
    return ApiError("The rollout has ended.", None, "invalid_api_key", 401)


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(f"This endpoint does not support {what}. Remove `{param}`.", param, "unsupported_parameter")


class Body(BaseModel):
    """The fields that both APIs have."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    tools: list[dict[str, Json]] | None = None
    tool_choice: str | dict[str, Json] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Json] | None = None

    def refuse_other_fields(self) -> None:
        for name, value in (self.model_extra or {}).items():
            is_off = value is None or (not value and name in _OFF_UNLESS_SET.split())
            if not is_off and name not in _OVERRULED.split():
                raise unsupported(name, f"`{name}`")

    def request(self, messages: Sequence[Json], reasoning_effort: str | None, max_tokens: int | None) -> "Request":
        tools = list(map(_function_schema, self.tools or ()))
        choice, forced = _choice(self.tool_choice, [tool["function"]["name"] for tool in tools])
        options = (self.chat_template_kwargs or {}) | (
            {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        )
        parallel = self.parallel_tool_calls is not False
        return Request(_messages(messages), tools, options, choice, forced, parallel, max_tokens)


@dataclass
class Request:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    options: dict[str, Json] = field(default_factory=dict)  # for the chat template
    tool_choice: str = "auto"  # or none, or required
    forced_tool: str | None = None
    allows_parallel_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    count: int = 1  # of replies


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    calls: list[ToolCall]
    is_truncated: bool
    prompt_tokens: int
    tokens: int
    reasoning_tokens: int


def _messages(given: Sequence[Json]) -> list[Message]:
    try:
        messages = as_messages(list(given), "messages", Row(given, "messages", checks_weights=False))
    except (InputError, LeftOut) as cause:
        raise ApiError(f"The messages cannot be used: {str(cause).rstrip('.')}.", "messages") from None
    if not messages:
        raise ApiError("A request needs at least one message.", "messages")
    names: dict[str | None, str] = {}
    for message in messages:
        if "images" in message and (marks := message["content"].count(IMAGE_MARK)) != len(message["images"]):
            raise ApiError(
                f"A message has {len(message['images'])} images, and {marks} image parts or `{IMAGE_MARK}` marks. Give "
                "each part a data URL, and leave the marks out of its text.",
                "messages",
            )
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            if message.get("tool_call_id", "") not in names:
                raise ApiError("A tool's message needs the `tool_call_id` of an earlier call.", "messages")
            message["name"] = names[message["tool_call_id"]]  # templates print it, and clients leave it out
    return messages


def _function_schema(tool: dict[str, Json]) -> Json:
    if tool.get("type") != "function":
        raise unsupported("tools", f"tools of the type {excerpt(repr(tool.get('type')), 40)}, only functions")
    function = tool.get("function") or {key: value for key, value in tool.items() if key != "type"}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ApiError("Each tool needs a function with a `name`.", "tools")
    function = {key: value for key, value in function.items() if value is not None}
    parameters = function.get("parameters", {})
    if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
        raise ApiError(f"The `parameters` of `{function['name']}` should be the JSON schema of an object.", "tools")
    return {"type": "function", "function": function}


def _choice(given: Json, names: list[str]) -> tuple[str, str | None]:
    if given in (None, "auto", "none") or (given == "required" and names):
        return given or "auto", None
    if isinstance(given, dict) and given.get("type") == "function":
        function = given.get("function", given)
        if isinstance(function, dict) and function.get("name") in names:
            return "required", function["name"]
    raise ApiError("`tool_choice` should be auto or none, or else require one of the request's `tools`.", "tool_choice")
