"""Reads the tool calls in a reply, in the form that the model's own chat template writes them."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix

from rlhf.data.cells import LeftOut
from rlhf.data.chat import ChatFormat
from rlhf.data.rendering import Rendering
from rlhf.data.template import any_of
from rlhf.errors import brief
from rlhf.types import Function, Json, Message, Record, ToolCall

_NAME, _OTHER_NAME, _KEY, _OTHER_KEY, _ID = "probe_tool", "probe_tool_too", "probe_key_a", "probe_key_b", "probe1234"
_TEXTS, _NUMBERS = ("probe_text_a", "probe_text_b"), (1234567, 7654321)
_AWKWARD = 'a "b", c\\d\ne'
_WORD = r"([\w.-]+)"
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_UNKNOWN = "the form of its tool calls cannot be read off the chat template"


class Malformed(Exception):
    """A reply starts a call, and does not go on as one."""


@dataclass(frozen=True)
class Parsed:
    content: str  # what stands before the calls, with any reasoning
    calls: list[Function]


Parse = Callable[[Sequence[int], Sequence[int]], Parsed]  # takes the ids before a reply, and the reply's


def call_parser(chat: ChatFormat, tools: Sequence[Json]) -> Parse:
    """transformers' own parser if the tokenizer has a `response_template`. Raises `LeftOut` if there can be none."""
    if getattr(chat.tokenizer, "response_template", None):
        return lambda prompt, reply: _by_transformers(chat, tools, prompt, reply)
    form = CallForm(chat, tools)
    return lambda prompt, reply: form.parse(chat.decode(reply, prompt, keep_special=True))


def _by_transformers(chat: ChatFormat, tools: Sequence[Json], prompt: Sequence[int], reply: Sequence[int]) -> Parsed:
    try:
        message = chat.tokenizer.parse_response(list(reply), prefix=list(prompt), tools=list(tools))
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        calls = [Function(name=each["name"], arguments=each.get("arguments") or {}) for each in functions]
    except Exception as error:  # a response template may name any of several parsers
        raise Malformed(brief(error)) from None
    if not all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls):
        raise Malformed("a call needs a name, and its arguments as an object")
    thought = message.get("reasoning_content") or message.get("thinking")
    return Parsed((f"<think>{thought}</think>" if thought else "") + (message.get("content") or ""), calls)


class CallForm:
    """Learnt from how the template writes trial calls, and trusted only once it reads such calls back.

    Calls are `opening NAME arguments`, then `link NAME arguments` for each further one, and then `closing`. The
    arguments are a JSON object, or pairs of a key and a value between other fixed texts.
    """

    def __init__(self, chat: ChatFormat, tools: Sequence[Json]) -> None:
        self._chat, self._tools = chat, list(tools)
        self._types = {
            (function["name"], key): str(schema.get("type"))
            for function in (tool["function"] for tool in tools)
            for key, schema in function.get("parameters", {}).get("properties", {}).items()
        }
        try:
            self._learn()
            trials = [{_KEY: _AWKWARD, _OTHER_KEY: 2.5}, {_KEY: 3, _OTHER_KEY: "x"}, {}]
            self._escapes = self._read_back(trials[0], escapes=False) != trials[0]
            if any(self._read_back(trial, self._escapes) != trial for trial in trials):
                raise LeftOut(_UNKNOWN)
        except (Malformed, ValueError):
            raise LeftOut(_UNKNOWN) from None

    def parse(self, text: str) -> Parsed:
        """A call inside the reasoning is only a thought."""
        answer = text.rfind("</think>") + 1
        if text.find("<think>", answer) >= 0 or not (marker := self._marker.search(text, answer)):
            return Parsed(text, [])
        calls, at = [], marker.start()
        found = self._opening.match(text, at)
        while found:
            arguments, at = self._arguments(found[1], text, found.end())
            calls.append(Function(name=found[1], arguments=arguments))
            found = self._link.match(text, at)
        if not calls or not (closing := self._closing.match(text, at)) or self._marker.search(text, closing.end()):
            raise Malformed(f"a call is written {self._example}")
        return Parsed(text[: marker.start()].rstrip(), calls)

    def _learn(self) -> None:
        pairs = [dict(zip((_KEY, _OTHER_KEY), values, strict=True)) for values in (_TEXTS, _NUMBERS)]
        with_texts, with_numbers, plain = self._written(pairs[0]), self._written(pairs[1]), self._written()
        opening, head, *_ = _between(with_texts, _NAME, _KEY)
        shared = commonprefix([opening, plain])  # noqa: RUF071
        opening = opening[len(re.sub(r"<[^<>]*$", "", shared)) :].rpartition("</think>")[2].strip()
        if not opening:
            raise LeftOut(_UNKNOWN)
        self._example = (opening + with_texts.partition(opening)[2]).replace("probe_", "")
        tag = _TAG.match(opening)
        self._marker = re.compile(_loose(tag[0] if tag else opening.partition("{")[0].strip() or opening))
        self._opening = re.compile(_loose(opening) + _WORD)

        self._is_json = bool(found := re.search(_loose(json.dumps(pairs[0])), with_texts))
        if found:
            self._head = re.compile(_loose(with_texts[: found.start()].partition(_NAME)[2]))
            closing = with_texts[found.end() :]
        else:
            closing = self._learn_pairs(head, with_texts, with_numbers)
        self._closing, self._link = re.compile(_loose(closing)), re.compile("(?!)")
        with suppress(LeftOut, ValueError):  # some templates allow one call in a turn
            first = self._written(pairs[0], pairs[0]).partition(_OTHER_NAME)[0]
            if len(first) > (end := len(with_texts) - len(closing)) and first[end:].strip() != closing.strip():
                self._link = re.compile(_loose(first[end:]) + _WORD)
        self._end = f"(?={self._closing.pattern}|{self._link.pattern})"

    def _learn_pairs(self, head: str, with_texts: str, with_numbers: str) -> str:
        """A text may stand in quotes that a number lacks. Returns what closes the call."""
        _, before_text, _, _, after_text = _between(with_texts, _KEY, _TEXTS[0], _OTHER_KEY, _TEXTS[1])
        _, before_number, separator, _, after = _between(with_numbers, _KEY, _NUMBERS[0], _OTHER_KEY, _NUMBERS[1])
        empty = self._written({}).partition(_NAME)[2]
        closing = commonprefix([after[::-1], empty[::-1]])[::-1]  # noqa: RUF071
        self._head, self._no_arguments = (re.compile(_loose(part)) for part in (head, empty.removesuffix(closing)))
        self._values = [(before_text, after_text.removesuffix(closing)), (before_number, after.removesuffix(closing))]
        self._separator = _loose(separator.removeprefix(self._values[1][1]))
        return closing

    def _arguments(self, name: str, text: str, at: int) -> tuple[dict[str, Json], int]:
        """Returns them, and where they end."""
        head = self._head.match(text, at)
        if self._is_json:
            with suppress(ValueError, RecursionError):
                if head and isinstance((found := json.JSONDecoder().raw_decode(text, head.end()))[0], dict):
                    return found
            raise Malformed(f"the arguments of `{name}` are not a JSON object")
        arguments: dict[str, Json] = {}
        position = head.end() if head else len(text)
        while pair := self._pair(name, text, position):
            key, arguments[key], end, position = pair
            if end == position:
                return arguments, end
        if not arguments and (empty := self._no_arguments.match(text, at)):
            return {}, empty.end()
        raise Malformed(f"a call is written {self._example}")

    def _pair(self, name: str, text: str, at: int) -> tuple[str, Json, int, int] | None:
        """A key, its value, where that ends, and where the next key starts."""
        next_key = f"{self._separator}(?=[\\w.-]+(?:{'|'.join(_loose(before) for before, _ in self._values)}))"
        for is_text, (before, after) in zip((True, False), self._values, strict=True):
            quote = r"(?<!\\)" * (self._escapes and bool(after)) + re.escape(after)
            pattern = re.compile(f"{_WORD}{re.escape(before)}(.*?){quote}()(?:{next_key}|{self._end})", re.DOTALL)
            if found := pattern.match(text, at):
                key, value = found[1], found[2]
                is_marked = is_text and self._values[0] != self._values[1]
                if is_marked or "string" in self._types.get((name, key), ""):
                    return key, _unescaped(value, after) if self._escapes else value, found.end(3), found.end()
                return key, _literal(value), found.end(3), found.end()
        return None

    def _read_back(self, arguments: dict[str, Json], escapes: bool) -> Json:
        self._escapes = escapes
        with suppress(Malformed):
            if calls := self.parse(self._written(arguments)).calls:
                return calls[0]["arguments"]
        return None

    def _written(self, *calls: dict[str, Json]) -> str:
        """The text of a reply that makes a call with each set of arguments, or with none of an ordinary reply."""
        reply = Message(role="assistant", content="" if calls else _TEXTS[0])
        if calls:
            reply["tool_calls"] = [
                ToolCall(type="function", id=_ID, function={"name": name, "arguments": arguments})
                for name, arguments in zip((_NAME, _OTHER_NAME), calls, strict=False)
            ]
        record = Record([Message(role="user", content="?"), reply], tools=self._tools)
        rendering = Rendering(self._chat.template, record, "closed", any_of([]))
        rendering.check_complete()
        text = rendering.around(1)[0]
        return text.removesuffix(self._written().partition(_TEXTS[0])[2]) if calls else text  # such as an end tag


def _between(text: str, *marks: object) -> list[str]:
    """What stands before, between and after `marks`."""
    parts = []
    for mark in map(str, marks):
        parts.append(text[: text.index(mark)])
        text = text.partition(mark)[2]
    return [*parts, text]


def _loose(text: str) -> str:
    """A pattern for `text` with any blanks around its tags and punctuation, and with any call's id and name."""
    words = re.findall(rf"{_TAG.pattern}|\w+|\S", text)
    return r"\s*".join(
        ["", *(r"[\w.-]*" if word in (_ID, _NAME, _OTHER_NAME) else re.escape(word) for word in words), ""]
    )


def _literal(text: str) -> Json:
    """Templates write a value as JSON or as Python does."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(read(text.strip())))  # Python also has sets, bytes and the like
    return text


def _unescaped(text: str, quote: str) -> str:
    quoted = quote + text + quote
    return text if (value := _literal(quoted)) == quoted else str(value)
