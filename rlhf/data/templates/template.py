"""Wraps a tokenizer's chat template, and renders dummy conversations to learn how it opens and closes a turn."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Literal, cast

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.reasoning import CLOSE, OPEN, ReasoningMarks, known_marks, split_reasoning
from rlhf.errors import excerpt
from rlhf.images import with_parts
from rlhf.types import Image, Json, Message, ToolCall, with_openai_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Span = tuple[int, int]
Ending = Literal["closed", "new reply", "prefill"]

_QUESTION, _REPLY, _THOUGHT = "\U0010fff0", "\U0010fff1", "\U0010fff2"
IMAGE = "\U0010fff3"  # stands for an image in the content that is rendered
# The captured date format is empty if the call does not give it as a literal.
_STRFTIME = re.compile(r"""strftime_now(?!\s+is\b)(?:\(\s*['"]([^'"\\]+)['"]\s*\))?""")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Refused(LeftOut):
    """The template raised an error."""


@dataclass(frozen=True)
class Frame:
    """What a template writes around a reply."""

    optional_opening: str  # ends the generation prompt, but may be absent from a finished reply, like `<think>`
    stops: tuple[str, ...]  # the tokens that end a turn
    inner_stop: str  # ends an earlier turn, but also a part of one, such as the reasoning
    before_question: str  # the text between a reply and the next user message
    after_last_reply: str  # the text after the last reply
    missing_stop: str  # the stop to add to a last reply, if the template closes a turn only by opening the next
    missing_call_stop: str  # the same after a tool call

    @cached_property
    def any_stop(self) -> re.Pattern[str]:
        return any_of(self.stops)


class Template:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", options: Mapping[str, Json], ends: Collection[str]
    ) -> None:
        """`ends` are the tokens that the model is known to stop at."""
        self._tokenizer, self._ends = tokenizer, ends
        tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if self.reads(name)}
        self._variables = {**tokens, **options}
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
        self._token = any_of(added)
        self._frames: dict[str, Frame] = {}
        self.has_generation_tags = bool(_GENERATION_TAG.search(str(tokenizer.chat_template)))
        self._shows_images: bool | None = None
        self._needs_parts = False
        # Some vision models' templates skip a content that is a string.
        if "image" in str(tokenizer.chat_template) and not self._shows(_QUESTION):
            self._needs_parts = True
            self._needs_parts = self._shows(_QUESTION)

    def inputs(self) -> list[object]:
        """Returns the cache key's inputs: all that determines the text, including the date as it is printed."""
        source = str(self._tokenizer.chat_template)
        dates = [datetime.now().strftime(form) if form else None for form in _STRFTIME.findall(source)]
        return [(source, self._variables, sorted(self._ends), self._token.pattern, self._tokenizer.eos_token), *dates]

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", str(self._tokenizer.chat_template)))

    @cached_property
    def own_tokens(self) -> list[str]:
        """The added tokens that the template writes, special or not."""
        return sorted(set(self._token.findall(str(self._tokenizer.chat_template))))

    def render(self, messages: Sequence[Message], options: Mapping[str, Json], ending: Ending = "closed") -> str:
        return self.render_with_spans(messages, options, ending, with_spans=False)[0]

    def render_with_spans(
        self, messages: Sequence[Message], options: Mapping[str, Json], ending: Ending, with_spans: bool
    ) -> tuple[str, list[Span]]:
        """Returns the text of `apply_chat_template`, and optionally the spans of its `{% generation %}` blocks."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables, messages = {**self._variables, **options}, list(map(self._with_reasoning, messages))
        if self._needs_parts or any("images" in message for message in messages):
            messages = list(map(self._with_parts, messages))

        def attempt(conversation: Sequence[Message]) -> tuple[str, list[Span]]:
            (text,), spans = render_jinja_template(
                [conversation],
                chat_template=self._tokenizer.get_chat_template(tools=variables.get("tools")),
                return_assistant_tokens_mask=with_spans,
                add_generation_prompt=ending == "new reply",
                continue_final_message=ending == "prefill",
                **variables,
            )
            return text, spans[0] if with_spans else []

        try:
            try:
                return attempt(messages)
            except TypeError:  # DeepSeek's templates take a call's arguments as OpenAI writes them
                return attempt([with_openai_calls(message) for message in messages])
        except Exception as error:  # a template is a program, and can raise anything
            raise Refused(f"the chat template refuses it: {excerpt(' '.join(str(error).split()), 90)}") from None

    @cached_property
    def reasoning(self) -> ReasoningMarks:
        return self._written_marks or known_marks(self._tokenizer.get_added_vocab())

    @property
    def reasons(self) -> bool:
        source = str(self._tokenizer.chat_template)
        return bool(self._written_marks) or self.reasoning.closing in source or self.reasoning.opening in source

    @cached_property
    def _written_marks(self) -> ReasoningMarks | None:
        """The markers that the template writes around a reply's `reasoning_content`, or None if it omits that."""
        question, reply = Message(role="user", content=_QUESTION), Message(role="assistant", content=_REPLY)
        if not self._tokenizer.chat_template:
            return None
        try:
            prompt, plain, reasoned = (
                self.render([question, *replies], {}, "closed" if replies else "new reply").rpartition(_QUESTION)[2]
                for replies in ([], [reply], [reply | {"reasoning_content": _THOUGHT}])
            )
        except Refused:
            return None
        before, thought, rest = reasoned.partition(_THOUGHT)
        between, plain = rest.partition(_REPLY)[0], plain.partition(_REPLY)[0]
        if not thought or _REPLY not in rest or not between.strip():
            return None
        if CLOSE in between:
            return ReasoningMarks()
        # A generation prompt may open the reasoning, which a plain reply then does not repeat.
        start = len(re.sub(r"<[^<>]*$", "", commonprefix([prompt, plain, before])))  # noqa: RUF071
        opening, answer_opening = before[start:].strip(), plain[start:].strip()
        closing = next(iter(self._token.findall(between)), between.strip())
        if not opening:
            return None
        header = between.partition(closing)[2].strip().removesuffix(answer_opening).strip()
        return ReasoningMarks(opening, closing, header, "" if opening in answer_opening else answer_opening)

    def shows_images(self, placeholder: str) -> bool:
        if self._shows_images is None:
            message, self._shows_images = Message(role="user", content=IMAGE, images=[Image("", "")]), False
            with suppress(Refused):
                self._shows_images = placeholder in self.render([message], {})
        return self._shows_images

    def _shows(self, text: str) -> bool:
        with suppress(Refused):
            return text in self.render([Message(role="user", content=text)], {})
        return False

    def _with_parts(self, message: Message) -> Message:
        if message.get("images") and IMAGE in message["content"]:
            return cast(Message, with_parts(message, lambda _: {"type": "image"}, IMAGE))
        parts = [{"type": "text", "text": message["content"]}]
        return cast(Message, {**message, "content": parts}) if self._needs_parts else message

    def _with_reasoning(self, message: Message) -> Message:
        """Moves reasoning to where this template looks for it. One with its own markers would treat tags as text."""
        is_tagged = message["role"] == "assistant" and message["content"].lstrip().startswith(OPEN)
        if is_tagged and self._written_marks and not self.reasoning.are_tags:
            thought, answer = split_reasoning(message["content"])
            message = message | Message(content=answer, reasoning_content=thought) if thought else message
        if "reasoning_content" not in message or self.reads("reasoning_content"):
            return message
        return message | dict.fromkeys(["thinking", "reasoning"], message["reasoning_content"])  # type: ignore[return-value]

    def frame(self, options: Mapping[str, Json]) -> Frame:
        options = {name: value for name, value in options.items() if isinstance(value, bool | str)}
        if (key := repr(options)) not in self._frames:
            try:
                self._frames[key] = self._find_frame([], options)
            except Refused:
                self._frames[key] = self._find_frame([Message(role="system", content="Be brief.")], options)
        return self._frames[key]

    def _find_frame(self, system: list[Message], options: Mapping[str, Json]) -> Frame:
        question, reply = Message(role="user", content=_QUESTION), Message(role="assistant", content=_REPLY)

        def after_questions(*messages: Message, ending: Ending = "closed") -> list[str]:
            parts = self.render([*system, question, *messages], options, ending).split(_QUESTION)[1:]
            if not parts:
                raise Refused("the chat template does not render a message's text")
            return parts

        opening, last = after_questions(ending="new reply")[-1], after_questions(reply)[-1]
        earlier = reasoned = last
        with suppress(Refused):
            earlier = after_questions(reply, question, reply)[0]
        with suppress(Refused):
            reasoned = after_questions(reply | {"reasoning_content": _THOUGHT})[-1]
        optional_opening = opening[len(commonprefix([opening, earlier, last, reasoned])) :]  # noqa: RUF071

        inner = self._token.findall(reasoned.partition(_THOUGHT)[2].partition(_REPLY)[0])
        between, after = earlier.partition(_REPLY)[2], last.partition(_REPLY)[2]
        always = self._stop_among(commonprefix([between, after]), inner)  # noqa: RUF071
        final_stop, earlier_stop = always or self._stop_among(after, inner), always or self._stop_among(between, ())
        missing = "" if final_stop else earlier_stop or self._tokenizer.eos_token or ""
        stops = [stop for stop in (final_stop, earlier_stop, missing) if stop and stop not in inner]

        call_stop = ""
        call = ToolCall(type="function", id="a1b2c3d4e", function={"name": _REPLY, "arguments": {}})
        caller = Message(role="assistant", content="", tool_calls=[call])
        with suppress(Refused):
            called = after_questions(caller)[-1].partition(_REPLY)[2]
            result = Message(role="tool", content=_QUESTION, name="tool", tool_call_id=call["id"])
            answered = after_questions(caller, result)[0].partition(_REPLY)[2]
            if not any(stop in called for stop in stops):
                found = self._token.findall(answered.removeprefix(called))[:1] if missing else []
                call_stop = "".join(found or ([] if missing else self._token.findall(called)[-1:]))
        return Frame(
            optional_opening,
            tuple(dict.fromkeys(filter(None, [*stops, call_stop]))),
            earlier_stop if earlier_stop in inner else "",
            between,
            after,
            missing,
            missing and (call_stop or missing),
        )

    def _stop_among(self, text: str, inner: Collection[str]) -> str:
        """Returns the closing token in `text` that the model stops at, or else the first one."""
        tokens = [token for token in self._token.findall(text) if token not in inner]
        return next((token for token in tokens if token in self._ends), tokens[0] if tokens else "")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")
