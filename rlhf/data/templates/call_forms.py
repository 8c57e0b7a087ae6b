"""Parsers for the formats in which models write tool calls. Rendering dummy calls shows which one a model uses.

A template writes a call in only one way. Models vary it, so each parser also accepts what inference servers accept.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Protocol

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.rendering import Rendering
from rlhf.data.templates.template import any_of
from rlhf.errors import brief
from rlhf.types import Function, Json, Message, Record, ToolCall

_NAME, _OTHER_NAME, _KEY, _OTHER_KEY, _ID = "probe_tool", "probe_tool_too", "probe_key_a", "probe_key_b", "probe1234"
_TEXTS, _NUMBERS = ("probe_text_a", "probe_text_b"), (1234567, 7654321)
_PAIRS = [dict(zip((_KEY, _OTHER_KEY), values, strict=True)) for values in (_TEXTS, _NUMBERS)]
_NEEDS_ESCAPING = 'a "b", c\\d\ne'
_WORD = r"([\w.-]+)"
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Malformed(Exception):
    """A reply starts a tool call that cannot be parsed."""


class Form(Protocol):
    def read(self, text: str) -> tuple[int, list[Function]]:
        """Returns the offset of the first call, and all the calls. `text` is what follows any reasoning."""


class Probe:
    """Renders dummy tool calls, to learn how the template writes them."""

    def __init__(self, chat: ChatFormat, tools: Sequence[Json]) -> None:
        self._chat, self._tools = chat, list(tools)
        self.schemas = {
            tool["function"]["name"]: tool["function"].get("parameters", {}).get("properties", {}) for tool in tools
        }
        text = self.render(_PAIRS[0])
        shared = commonprefix([text.partition(_NAME)[0], self.render()])  # noqa: RUF071
        # This is the text of one call, without the prefix that every reply has.
        self.call = text[len(re.sub(r"<[^<>]*$", "", shared)) :].rpartition("</think>")[2].lstrip()

    def render(self, *calls: dict[str, Json]) -> str:
        """Renders a reply with one call per set of arguments, or an ordinary reply if none is given."""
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
        return text.removesuffix(self.render().partition(_TEXTS[0])[2]) if calls else text  # strips any end tag

    def opening(self) -> tuple[str, str]:
        """Returns a reply with one call, up to the tool's name and from there to its first argument."""
        before, after, _ = _between(self.render(_PAIRS[0]), _NAME, _KEY)
        return before, after

    def round_trips(self, form: Form, arguments: dict[str, Json]) -> bool:
        with suppress(Malformed):
            return form.read(self.render(arguments))[1] == [{"name": _NAME, "arguments": arguments}]
        return False

    def malformed(self) -> Malformed:
        return Malformed(f"a call is written {self.call.replace('probe_', '')}")


def form_of(chat: ChatFormat, tools: Sequence[Json]) -> Form:
    """Returns the first parser that round-trips the template's calls. One that does not fit raises `ValueError`."""
    kinds: list[Callable[[Probe], Form]] = [Harmony, Objects, PythonCalls, Delimited, Tagged]
    with suppress(ValueError):
        probe = Probe(chat, tools)
        for kind in kinds:
            with suppress(ValueError):
                form = kind(probe)
                if all(probe.round_trips(form, each) for each in ({_KEY: "a b", _OTHER_KEY: 2.5}, {_KEY: 3}, {})):
                    return form
    raise LeftOut("the form of its tool calls cannot be read off the chat template")


class Harmony:
    """gpt-oss names the tool before or after the channel, and may name a format too."""

    _HEADER = re.compile(r"(?:<\|channel\|>\w+)?\s*to=functions\.([\w.-]+).{0,200}?<\|message\|>")

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def read(self, text: str) -> tuple[int, list[Function]]:
        found = list(self._HEADER.finditer(text))
        if not found and re.search(r"to=functions\.", text.partition("<|message|>")[0]):
            raise self._probe.malformed()
        calls = [as_function({"name": each[1], "arguments": _value_at(text, each.end())[0]}) for each in found]
        return found[0].start() if found else 0, calls


class Objects:
    """A call is a JSON object that includes the tool's name. It follows a tag, or is bare as in Llama 3."""

    _OBJECT = re.compile(r"""\{\s*["'](?:name|type|function|arguments|parameters)["']""")

    def __init__(self, probe: Probe) -> None:
        if not (found := re.match(r'(?s)(.*?)(\[\s*)?\{[^{}]*(\{[^{}]*)?"' + _NAME, probe.call)):
            raise ValueError
        self._probe, self._opening = probe, found[1].strip()
        self._marker = re.compile(_loose(tag[0] if (tag := _TAG.match(self._opening)) else self._opening))

    def read(self, text: str) -> tuple[int, list[Function]]:
        if not self._opening:
            return self._read_bare(text)
        first, calls, at = self._marker.search(text), list[Function](), 0
        while marker := self._marker.search(text, at):
            if not (opening := re.compile(_loose(self._opening)).match(text, marker.start())):
                raise self._probe.malformed()
            gap: re.Match[str] | None = opening
            while gap:
                value, at = _value_at(text, gap.end())
                calls += map(as_function, value if isinstance(value, list) else [value])
                gap = re.compile(r"[\s,;]*(?=\{)").match(text, at)
        return first.start() if first else 0, calls

    def _read_bare(self, text: str) -> tuple[int, list[Function]]:
        """An answer may hold JSON too. A call has arguments, and either names a tool or opens the reply."""
        start, calls, at = 0, list[Function](), 0
        while found := self._OBJECT.search(text, at):
            opens, at = not _TAG.sub("", text[: found.start()]).strip("[ \n"), found.end()
            try:
                value, at = _value_at(text, found.start())
                call = as_function(value)
            except Malformed:
                if opens and any(f'"{name}"' in text[at : at + 200] for name in self._probe.schemas):
                    raise
                continue
            has_arguments = bool(value.keys() & {*_ARGUMENT_KEYS, "function"})
            is_known = call["name"] in self._probe.schemas
            if (has_arguments and (opens or is_known)) or (opens and is_known and value.keys() <= {"name", "type"}):
                start, calls = start if calls else found.start(), [*calls, call]
        return start, calls


class PythonCalls:
    """Calls look like `f(a=1)`, in a list or one per line, either between tags or as the entire reply."""

    def __init__(self, probe: Probe) -> None:
        if not (found := re.fullmatch(rf"(?s)(.*?)\[?\s*{_NAME}\({_KEY}=.*\)\s*\]?(.*)", probe.call)):
            raise ValueError
        self._probe, self._is_bare = probe, not found[1].strip()
        opening, closing = (re.escape(part.strip()) or "(?!)" for part in found.groups())
        bare = r"\A\s*(?:<[^<>]+>\s*)?(\[\s*[\w.]+\(.*\)\s*\])\s*(?:<[^<>]+>\s*)*\Z"
        self._span = re.compile(bare if self._is_bare else rf"{opening}(.*?)(?:{closing}|(?:<[^<>]+>)?\Z)", re.DOTALL)

    def read(self, text: str) -> tuple[int, list[Function]]:
        spans, calls = list(self._span.finditer(text)), []
        try:
            for statement in (statement for span in spans for statement in ast.parse(span[1].strip()).body):
                value = getattr(statement, "value", None)
                for call in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
                    if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                        raise ValueError
                    arguments = {each.arg: _evaluated(each.value) for each in call.keywords}
                    calls.append(Function(name=ast.unparse(call.func), arguments=arguments))
        except _UNREADABLE:
            raise self._probe.malformed() from None
        return spans[0].start() if spans else 0, calls


class Delimited:
    """Gemma's objects have bare keys, and strings delimited by special tokens. transformers parses them."""

    def __init__(self, probe: Probe) -> None:
        if not (
            found := re.fullmatch(rf"(?s)(.+?){_NAME}\{{{_KEY}:(<[^<>]+>){_TEXTS[0]}.*\}}(<[^<>]+>).*", probe.call)
        ):
            raise ValueError
        self._probe, self._marker = probe, tag[0] if (tag := _TAG.match(found[1])) else found[1]
        calls = {
            "open_pattern": re.escape(found[1]) + r"(?P<name>[\w.-]+)",
            "close": found[3],
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [[found[2], found[2]]]},
            "transform": {"name": "{name}", "arguments": "{content}"},
        }
        self._template = {"start_anchor": _ID, "fields": {"tool_calls": calls, "content": {"content": "text"}}}

    def read(self, text: str) -> tuple[int, list[Function]]:
        from transformers.utils.chat_parsing import parse_response

        if self._marker not in text:
            return 0, []
        try:
            calls = parse_response(text, self._template, prefix=_ID).get("tool_calls", [])
        except _UNREADABLE as error:
            raise Malformed(brief(error)) from None
        if not calls:
            raise self._probe.malformed()
        return text.index(self._marker), list(map(as_function, calls))


class Tagged:
    """`opening NAME arguments`, then `link NAME arguments` for each further call, and then `closing`.

    The arguments are a JSON object, or pairs of a key and a value between other fixed texts.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe, with_texts = probe, probe.render(_PAIRS[0])
        opening, head, *_ = _between(probe.call, _NAME, _KEY)
        if not (opening := opening.strip()):
            raise ValueError
        self._marker = re.compile(_loose(tag[0] if (tag := _TAG.match(opening)) else opening))
        self._opening = re.compile(_loose(opening) + _WORD)
        self._is_json = bool(found := re.search(_loose(json.dumps(_PAIRS[0])), with_texts))
        if found:
            self._head = re.compile(_loose(with_texts[: found.start()].partition(_NAME)[2]))
            closing = with_texts[found.end() :]
        else:
            closing = self._learn_pairs(head, with_texts, probe.render(_PAIRS[1]))
        self._closing, self._link = re.compile(_loose(closing)), re.compile("(?!)")
        with suppress(LeftOut, ValueError):  # some templates allow one call in a turn
            first = probe.render(_PAIRS[0], _PAIRS[0]).partition(_OTHER_NAME)[0]
            if len(first) > (end := len(with_texts) - len(closing)) and first[end:].strip() != closing.strip():
                self._link = re.compile(_loose(first[end:]) + _WORD)
        self._end = f"(?={self._closing.pattern}|{self._link.pattern})"
        for self._escapes in (False, True):
            if probe.round_trips(self, {_KEY: _NEEDS_ESCAPING, _OTHER_KEY: 2.5}):
                return
        raise ValueError

    def read(self, text: str) -> tuple[int, list[Function]]:
        first, calls, at = self._marker.search(text), [], 0
        while marker := self._marker.search(text, at):
            if not (found := self._opening.match(text, marker.start())):
                raise self._probe.malformed()
            while found:
                arguments, at = self._arguments(found[1], text, found.end())
                calls.append(Function(name=found[1], arguments=arguments))
                found = self._link.match(text, at)
            if not (closing := self._closing.match(text, at)):
                raise self._probe.malformed()
            at = closing.end()
        return first.start() if first else 0, calls

    def _learn_pairs(self, head: str, with_texts: str, with_numbers: str) -> str:
        """Learns the key-value syntax, in which only strings may be quoted. Returns the text that closes a call."""
        _, before_text, _, _, after_text = _between(with_texts, _KEY, _TEXTS[0], _OTHER_KEY, _TEXTS[1])
        _, before_number, separator, _, after = _between(with_numbers, _KEY, _NUMBERS[0], _OTHER_KEY, _NUMBERS[1])
        empty = self._probe.render({}).partition(_NAME)[2]
        closing = commonprefix([after[::-1], empty[::-1]])[::-1]  # noqa: RUF071
        self._head, self._no_arguments = (re.compile(_loose(part)) for part in (head, empty.removesuffix(closing)))
        self._values = [(before_text, after_text.removesuffix(closing)), (before_number, after.removesuffix(closing))]
        self._separator = _loose(separator.removeprefix(self._values[1][1]))
        return closing

    def _arguments(self, name: str, text: str, at: int) -> tuple[dict[str, Json], int]:
        """Returns a call's arguments, and the offset at which they end."""
        head = self._head.match(text, at)
        if self._is_json:
            if head and isinstance((found := _value_at(text, head.end()))[0], dict):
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
        raise self._probe.malformed()

    def _pair(self, name: str, text: str, at: int) -> tuple[str, Json, int, int] | None:
        """Returns a key, its value, the offset at which the value ends, and the offset of the next key."""
        next_key = f"{self._separator}(?=[\\w.-]+(?:{'|'.join(_loose(before) for before, _ in self._values)}))"
        for is_text, (before, after) in zip((True, False), self._values, strict=True):
            quote = (r"(?<!\\)" if self._escapes and after else "") + _exact(after)
            pattern = re.compile(f"{_WORD}{_exact(before)}(.*?){quote}()(?:{next_key}|{self._end})", re.DOTALL)
            if found := pattern.match(text, at):
                key, value = found[1], found[2]
                is_marked = is_text and self._values[0] != self._values[1]
                types = types_of(self._probe.schemas.get(name, {}).get(key, {}))
                is_none = "null" in types and value.strip() in ("None", "null")
                if is_marked or ("string" in types and not is_none):
                    return key, _unescaped(value, after) if self._escapes else value, found.end(3), found.end()
                return key, literal(value), found.end(3), found.end()
        return None


def as_function(call: Json) -> Function:
    """Normalizes a call object, which may be bare or nested as by OpenAI, with its arguments as an object or text."""
    call = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
    if isinstance(call, dict):
        name, arguments = (
            next((call[key] for key in keys if key in call), None) for keys in (_NAME_KEYS, _ARGUMENT_KEYS)
        )
        arguments = {} if arguments in (None, "") else literal(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return Function(name=name, arguments=arguments)
    raise Malformed("a call needs a name, and its arguments as an object")


def types_of(schema: Json) -> set[str]:
    """Returns the names of the types that a JSON schema allows."""
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    return types.union(["null"] if schema.get("nullable") else [], *map(types_of, schema.get("anyOf", ())))


def literal(text: str) -> Json:
    """Parses a JSON or Python literal, or else returns the text."""
    for read in (json.loads, lambda text: _evaluated(ast.parse(text, mode="eval").body)):
        with suppress(*_UNREADABLE):
            return read(text.strip())
    return text


def _evaluated(node: ast.expr) -> Json:
    """Evaluates a Python literal that may use JSON's true, false and null. Non-JSON types, such as sets, raise."""

    class Words(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(json.loads(name.id))

    return json.loads(json.dumps(ast.literal_eval(Words().visit(node))))


def _value_at(text: str, at: int) -> tuple[Json, int]:
    """Parses the object or list that starts at `at`, and returns it with its end offset."""
    at = len(text) - len(text[at:].lstrip())
    with suppress(*_UNREADABLE):
        return json.JSONDecoder(strict=False).raw_decode(text, at)
    depth = 0
    for token in re.compile(r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | [][{}] """, re.VERBOSE).finditer(text, at):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth <= 0:
            if isinstance(value := literal(text[at : token.end()]), dict | list):
                return value, token.end()
            break
    raise Malformed("its JSON is not valid")


def _between(text: str, *marks: object) -> list[str]:
    """Returns the text before, between and after `marks`."""
    parts = []
    for mark in map(str, marks):
        parts.append(text[: text.index(mark)])
        text = text.partition(mark)[2]
    return [*parts, text]


def _loose(text: str) -> str:
    """Returns a pattern for `text` that allows any whitespace around tags and punctuation, and any call id or name."""
    words = re.findall(rf"{_TAG.pattern}|\w+|\S", text)
    return r"\s*".join(
        ["", *(r"[\w.-]*" if word in (_ID, _NAME, _OTHER_NAME) else re.escape(word) for word in words), ""]
    )


def _exact(text: str) -> str:
    """Returns a pattern for the text next to a value, where whitespace matters. Models may omit the line breaks."""
    return "\n?".join(map(re.escape, text.split("\n")))


def _unescaped(text: str, quote: str) -> str:
    quoted = quote + text + quote
    return text if (value := literal(quoted)) == quoted else str(value)
