"""Renders one conversation with a chat template, and locates each message in the text.

Templates rewrite replies, so a reply is never searched for or marked: it is the text between the generation prompt and
the end-of-turn token. The other messages are located by inserting marks, which must change nothing else.
"""

import bisect
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import TypeVar

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.images import TextParts, for_rendering
from rlhf.data.templates.template import IMAGE, Ending, Refused, Span, Template
from rlhf.data.templates.truncation import Content
from rlhf.types import Json, Message, Record

T = TypeVar("T")

TYPED_CONTROL = "hold control tokens, which stay text. If you formatted the text yourself, set `model.chat_format: raw`"
DROPPED_REASONING = "hold reasoning that the chat format leaves out, so it is not trained"
# Without these parts, a reply answers a different prompt, or skips the reasoning that the data should teach.
LOST_SYSTEM = "have a system message that the chat template leaves out"
LOST_TOOLS = "have tools, which the chat format leaves out"
LOST_REASONING = "hold reasoning in their last reply that the chat format leaves out, so it is not trained"
LOST_PARTS = {LOST_SYSTEM: "system message", LOST_TOOLS: "tools", LOST_REASONING: "reasoning"}
_RECENT_MESSAGES = 8
_UNCLEAR = "its turns cannot be told apart in the chat template's text"


class Rendering:
    def __init__(self, template: Template, record: Record, ending: Ending, control: re.Pattern[str]) -> None:
        self.template, self.ending, self.notes = template, ending, set[str]()
        options = record.options | ({"tools": record.tools} if record.tools else {})
        messages = list(map(for_rendering, record.messages))
        everything = _all_text([*messages, options])
        unused = (mark for mark in map(chr, range(0x10FFFD, 0xF0000, -1)) if mark not in everything)
        self.escape, self._mark = next(unused), next(unused)
        self.messages, self.options, self.prefill = messages, options, record.prefill
        if control.search(everything):
            self.notes.add(TYPED_CONTROL)
            self.messages, self.options, self.prefill = self._escaped((messages, options, record.prefill), control)
        spans = template.has_generation_tags and ending == "closed"
        self.text, self._generation_spans = template.render_with_spans(self.messages, self.options, ending, spans)
        self._rendered = self.text  # `text` may gain a missing stop token

    def check_complete(self) -> None:
        """Checks that nothing is missing from the text, since templates silently skip what they do not support."""
        messages = self.messages
        if any("tool_calls" in m for m in messages) and self._ignores([_without(m, "tool_calls") for m in messages]):
            raise LeftOut("the chat template does not render tool calls")
        for role in ("user", "tool", "system"):
            own = [message["content"].strip() for message in messages if message["role"] == role]
            suspect = own and (role == "tool" or not self._contains_in_order(own))
            if suspect and self._ignores([m | {"content": self._mark} if m["role"] == role else m for m in messages]):
                if role != "system":
                    raise LeftOut(f"the chat template does not render {role} messages")
                self.notes.add(LOST_SYSTEM)
        for name in self.options:
            if not self.template.reads(name):
                self.notes.add(
                    LOST_TOOLS if name == "tools" else f"have `{name}`, which the chat template does not read"
                )

    def reply(self, index: int, close: bool) -> tuple[list[Span], Content] | None:
        """Returns a reply's trained spans, and its text without the end-of-turn token. `close` adds a missing one."""
        message = self.messages[index]
        start, limit = self._region(index)
        begin = bisect.bisect(self._generation_spans, start, key=itemgetter(1))
        end = bisect.bisect_left(self._generation_spans, limit, key=itemgetter(0))
        own = [(first, last) for first, last in self._generation_spans[begin:end] if first < last]
        if self.template.has_generation_tags and not own:  # the reply is in no generation block
            return None
        if own and not (self._previous_message_end(start) <= own[0][0] and own[-1][1] <= limit):
            raise LeftOut(_UNCLEAR)
        start = own[0][0] if own else start
        stop, end = self._stop(index, start, limit, close)
        spans = [*own[:-1], (own[-1][0], max(own[-1][1], end))] if own else [(start, end)]
        self._check_reply(index, "".join(self.text[first:last] for first, last in spans))
        if self.prefill.strip() and message is self.messages[-1]:
            begun = self.prefill.strip()
            if (found := self.text.find(begun, max(0, start - len(begun)), stop)) < 0:
                raise LeftOut("the chat template rewrites its prefill")
            start = found + len(begun)
            if self.text.startswith(trail := self.prefill.partition(begun)[2], start):
                start += len(trail)
            spans = [(max(first, start), last) for first, last in spans if last > start]
        return spans, Content("assistant", start, stop)

    def around(self, index: int) -> tuple[str, str, str]:
        """Returns a reply's text, the token that ends its turn, and everything after that."""
        start, limit = self._region(index)
        stop, end = self._stop(index, start, limit, close=False)
        return self.text[start:stop], self.text[stop:end], self.text[end:]

    def contents(self) -> list[Content]:
        """Locates the text of each user and tool message."""
        offsets = {code: offset for offset, code in self._marks}
        return [
            Content(message["role"], offsets[2 * index], offsets[2 * index + 1], index)
            for index, message in enumerate(self.messages)
            if message["role"] in ("user", "tool") and {2 * index, 2 * index + 1} <= offsets.keys()
        ]

    def _region(self, index: int) -> Span:
        """Returns the span from the start of a reply to the start of the next message's text."""
        if self._lacks_generation_prompt(index):
            if not (indices := self._mark_indices.get(2 * index)) or self.messages[index].get("reasoning_content"):
                raise LeftOut(_UNCLEAR)
            later = (self._marks[mark_index] for mark_index in range(indices[0], len(self._marks)))
            return self._marks[indices[0]][0], next((at for at, code in later if code > 2 * index + 1), len(self.text))
        if index == len(self.messages) - 1 and not self._generation_spans:
            prompt = self.template.render(self.messages[:index], self.options, "new reply")
            if self.text.startswith(prompt):
                return len(prompt), len(self.text)
        if len(recent := self._recent(index)) < index:
            with suppress(LeftOut):  # the template may count the turns, and then needs all of them
                return self._region_after([self._marked[each] for each in recent])
        return self._region_after(self._marked[:index])

    def _region_after(self, marked: list[Message]) -> Span:
        *before, opening = self.template.render(marked, self.options, "new reply").split(self._mark)
        if before and int(before[-1]) not in self._mark_indices:
            raise LeftOut(_UNCLEAR)
        mark_index = self._mark_indices[int(before[-1])][-1] if before else -1
        start = self._marks[mark_index][0] if before else 0
        limit = self._marks[mark_index + 1][0] if mark_index + 1 < len(self._marks) else len(self.text)
        for candidate in (opening, opening.removesuffix(self.template.frame(self.options).optional_opening)):
            if self.text.startswith(candidate, start, limit):
                return start + len(candidate), limit
        raise LeftOut(_UNCLEAR)

    def _recent(self, index: int) -> list[int]:
        """Returns the first messages and those just before `index`, since rendering all for each reply is quadratic.

        An even number of messages is skipped, between two replies, so that the roles still alternate as they did.
        """
        first = next(at for at, message in enumerate(self.messages) if message["role"] == "assistant")
        for resume in range(index - _RECENT_MESSAGES, max(first, index - 4 * _RECENT_MESSAGES), -1):
            if self.messages[resume]["role"] == "assistant" and not (resume - first) % 2:
                return [*range(first), *range(resume, index)]
        return list(range(index))

    def _previous_message_end(self, start: int) -> int:
        earlier = reversed(range(bisect.bisect(self._marks, start, key=itemgetter(0))))
        return next((self._marks[mark_index][0] for mark_index in earlier if self._marks[mark_index][1] % 2), 0)

    def _stop(self, index: int, start: int, limit: int, close: bool) -> Span:
        """Returns the span of the token that ends a turn."""
        message, frame = self.messages[index], self.template.frame(self.options)
        answer = _answer(message)
        after = found + len(answer) if (found := self.text.find(answer, start, limit)) >= 0 else start
        if stop := frame.any_stop.search(self.text, after, limit):
            return stop.span()
        if frame.inner_stop and (found := self.text.rfind(frame.inner_stop, after, limit)) >= 0:
            return found, found + len(frame.inner_stop)
        if frame.missing_stop and index == len(self.messages) - 1:
            if close:
                self.text += frame.missing_call_stop if "tool_calls" in message else frame.missing_stop
            return limit, len(self.text)
        if frame.missing_stop and (found := self.text.rfind(frame.before_question, after, limit)) >= 0:
            return found, found  # the turns are separated only by plain text
        raise LeftOut("the chat template does not end its turn")

    def _check_reply(self, index: int, trained: str) -> None:
        message = self.messages[index]
        names = Counter(call["function"]["name"] for call in message.get("tool_calls", []))
        if any(trained.count(name) < count for name, count in names.items()):
            raise LeftOut("the chat template does not render tool calls")
        inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
        if any(thought.strip() not in trained for thought in (inline, message.get("reasoning_content", ""))):
            self.notes.add(LOST_REASONING if index == len(self.messages) - 1 else DROPPED_REASONING)
        if _answer(message) in trained:
            return
        is_ignored = self._ignores_reply(index)
        if is_ignored and names:
            self.notes.add("hold text beside a tool call, which the chat template leaves out")
        elif is_ignored or self._generation_spans:
            raise LeftOut("the chat template does not render or mark the reply")

    def _contains_in_order(self, texts: list[str]) -> bool:
        position = 0
        return all((position := self.text.find(text, position)) >= 0 for text in texts)

    def _ignores_reply(self, index: int) -> bool:
        """Whether editing a reply leaves the text unchanged. Renders only nearby messages if the template allows."""
        message, end = self.messages[index], min(index + _RECENT_MESSAGES, len(self.messages))
        changed = message | {"content": message["content"] + "x"}
        before, after = [self.messages[each] for each in self._recent(index)], self.messages[index + 1 : end]
        with suppress(Refused):
            texts = {
                self.template.render([*before, own, *after], self.options, self.ending) for own in (message, changed)
            }
            return len(texts) == 1
        return self._ignores([*self.messages[:index], changed, *self.messages[index + 1 :]])

    def _ignores(self, changed: list[Message]) -> bool:
        try:
            return self.template.render(changed, self.options, self.ending) == self._rendered
        except Refused:
            return False

    def _lacks_generation_prompt(self, index: int) -> bool:
        return index == 0 or self.messages[index - 1]["role"] == "assistant"

    @cached_property
    def _marked(self) -> list[Message]:
        """Wraps message i in the codes 2i and 2i + 1, inside its outer whitespace, which a template may trim."""
        marked = []
        for index, message in enumerate(self.messages):
            if message["role"] != "assistant" or (self._lacks_generation_prompt(index) and self.ending != "prefill"):
                head, text, tail = TextParts.of(message, IMAGE) if "images" in message else ("", message["content"], "")
                if (head or tail) and not text.strip():  # a mark would add a part of text to these images
                    marked.append(message)
                    continue
                before, words, after = text.partition(text.strip()) if text.strip() else (text, "", "")
                first, last = (f"{self._mark}{code}{self._mark}" for code in (2 * index, 2 * index + 1))
                message = message | {"content": head + before + first + words + last + after + tail}
            marked.append(message)
        return marked

    @cached_property
    def _marks(self) -> list[tuple[int, int]]:
        """The position in `text` and the code of each mark, in order."""
        pieces = self.template.render(self._marked, self.options, self.ending).split(self._mark)
        if "".join(pieces[::2]) != self._rendered:
            raise LeftOut(_UNCLEAR)
        marks, position = [], 0
        for text, code in zip(pieces[::2], pieces[1::2], strict=False):
            marks.append((position := position + len(text), int(code)))
        return marks

    @cached_property
    def _mark_indices(self) -> dict[int, list[int]]:
        indices: dict[int, list[int]] = {}
        for mark_index, (_, code) in enumerate(self._marks):
            indices.setdefault(code, []).append(mark_index)
        return indices

    def _escaped(self, value: T, control: re.Pattern[str]) -> T:
        """Breaks up each typed control token with a character that is removed again during tokenization."""
        if isinstance(value, str):
            return control.sub(lambda found: found[0][0] + self.escape + found[0][1:], value)  # type: ignore[return-value]
        if isinstance(value, Mapping):
            return dict(self._escaped(list(value.items()), control))  # type: ignore[return-value]
        if isinstance(value, list | tuple):
            return type(value)(self._escaped(item, control) for item in value)
        return value


def _answer(message: Message) -> str:
    return message["content"].rpartition("</think>")[2].strip()


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}  # type: ignore[return-value]


def _all_text(value: Json) -> str:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    elif not isinstance(value, list | tuple):
        return ""
    return "".join([item if isinstance(item, str) else _all_text(item) for item in value])
