"""Turns an agent's request into prompt ids, and the sampled ids into its reply."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.between_turns import BetweenTurns
from rlhf.data.templates.call_forms import Malformed
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.reasoning import CLOSE, OPEN
from rlhf.data.templates.rendering import LOST_SYSTEM
from rlhf.data.templates.tool_calls import Parse, call_opening, call_parser, check_takes_tools
from rlhf.errors import InputError
from rlhf.rollout.agents.requests import ApiError, Reply, Request, unsupported
from rlhf.rollout.sampling import Response
from rlhf.types import Function, Images, Json, Message, Record, call_id, numbered_calls


class Prompter:
    """All of a run's rollouts share it."""

    def __init__(self, chat: ChatFormat, max_tokens: int) -> None:
        """`max_tokens` is the limit on a prompt with its reply."""
        self.chat, self.max_tokens, self._between = chat, max_tokens, BetweenTurns(chat)
        # Each of these renders the template many times. They take the tools as JSON, which can be a cache's key.
        self._parser = functools.lru_cache(256)(self._make_parser)
        self._opening = functools.lru_cache(256)(lambda tools, name: call_opening(chat, json.loads(tools), name))
        self._can_append = functools.lru_cache(256)(self._check_appending)

    def check(self, request: Request) -> None:
        for name in request.options:
            if not (self.chat.templated and self.chat.template.reads(name)):
                raise unsupported(name, f"`{name}` with this model, whose chat template does not read it")
        if request.tools:
            try:
                self._parser(json.dumps(request.tools))
            except LeftOut as cause:
                raise ApiError(
                    f"{self.chat.tokenizer.name_or_path} cannot use tools: {cause}. Give `model.tokenizer` a chat "
                    "template with tools; docs/episodes.md shows how.",
                    "tools",
                ) from None

    def rendered(self, record: Record) -> tuple[list[int], Images]:
        try:
            draft = self.chat.draft_prompt(record)
            if LOST_SYSTEM in draft.notes:
                raise LeftOut("the chat template leaves out system messages")
            if not (encoded := self.chat.encode([draft])[0]).ids:
                raise LeftOut("they hold no text")
            return encoded.ids, encoded.images
        except (LeftOut, InputError) as cause:
            raise ApiError(f"The messages cannot be used: {str(cause).rstrip('.')}.", "messages") from None

    def extended(self, earlier: Response, record: Record, added: Sequence[Message]) -> tuple[list[int], Images] | None:
        """Returns the earlier turn's ids and then those of the `added` messages, if the template can append them."""
        roles = tuple(message["role"] for message in added)
        with suppress(LeftOut, InputError):  # `rendered` then says what is wrong
            if self._can_append(json.dumps(record.tools), roles):
                return self._between.extend(record, [*earlier.prompt, *earlier.ids], earlier.images, added)
        return None

    def forced_start(self, request: Request, prompt: Sequence[int]) -> list[int]:
        """Returns the ids that make a reply a call. The policy does not choose them, so they go in its prompt."""
        if request.tool_choice != "required":
            return []
        try:
            opening = self._opening(json.dumps(request.tools), request.forced_tool)
        except (LeftOut, ValueError):
            raise unsupported("tool_choice", "forcing a call with this model's chat template") from None
        closing = self.chat.template.reasoning.closing if self.chat.opens_reasoning(prompt) else ""
        return [*self.chat.with_control_tokens(closing).ids, *opening]

    def reply(self, request: Request, turn: Response, forced: int, events: Counter[str]) -> tuple[Message, Reply]:
        """Returns the turn as rewards read it, and as the agent gets it. Counts its calls in `events`."""
        cut = len(turn.prompt) - forced
        prompt, start = turn.prompt[:cut], turn.prompt[cut:]
        text, functions = self.chat.reply_text(start, prompt) + turn.text, list[Function]()
        if request.tools and request.tool_choice != "none" and turn.ending != "length":
            try:
                content, functions = self._calls(request, prompt, [*start, *turn.ids])
                text = content if functions else text
            except (Malformed, UnicodeEncodeError):
                events.update(["calls", "malformed"])
        names = [tool["function"]["name"] for tool in request.tools]
        calls = numbered_calls(functions, events["calls"])
        events.update(calls=len(calls), unknown=sum(function["name"] not in names for function in functions))
        message = Message(role="assistant", content=text) | (Message(tool_calls=calls) if calls else {})
        reasoning, answer = self.split(OPEN + text if self.chat.opens_reasoning(prompt) else text)
        thought = min(len(self.chat.literal(reasoning).ids), len(turn.ids))
        return message, Reply(
            answer, reasoning, calls, turn.ending == "length", len(turn.prompt), len(turn.ids), thought
        )

    def split(self, text: str) -> tuple[str, str]:
        """Returns a reply's reasoning and its answer. To a template with no place for reasoning, tags are just text."""
        if not (self.chat.templated and self.chat.template.reasons and text.lstrip().startswith(OPEN)):
            return "", text
        thought, _, answer = text.lstrip().removeprefix(OPEN).partition(CLOSE)
        return thought.strip(), answer.lstrip()

    def _calls(self, request: Request, prompt: Sequence[int], reply: Sequence[int]) -> tuple[str, list[Function]]:
        content, calls = self._parser(json.dumps(request.tools))(prompt, reply)
        json.dumps(calls, ensure_ascii=False).encode()  # the agent could not send half a character back
        functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
        for call in calls:
            function = functions.get(call["name"], {})
            if request.forced_tool not in (None, call["name"]) or not _fits_if_strict(call["arguments"], function):
                raise Malformed
        return content, calls if request.allows_parallel_calls else calls[:1]

    def _make_parser(self, tools: str) -> Parse:
        check_takes_tools(self.chat)
        for function in (tool["function"] for tool in json.loads(tools) if tool["function"].get("strict")):
            try:
                Draft202012Validator.check_schema(function.get("parameters", {}))
            except SchemaError as error:
                raise ApiError(f"The schema of `{function['name']}` is not valid: {error.message}.", "tools") from None
        return call_parser(self.chat, json.loads(tools))

    def _check_appending(self, tools: str, roles: tuple[str, ...]) -> bool:
        added = [Message(role=role, content=f"Message {index}.") for index, role in enumerate(roles)]
        for index, message in enumerate(added):
            message |= Message(name="tool", tool_call_id=call_id(index)) if message["role"] == "tool" else {}
        with suppress(LeftOut):
            self._between.check(record := Record([], tools=json.loads(tools)), added)
            text = self.chat.decode(self._between.tokens(record, -1, added)[0])
            return all(message["content"] in text for message in added)  # a template may move a system message up
        return False


def _fits_if_strict(arguments: Json, function: dict[str, Json]) -> bool:
    """`strict` promises the agent that no call breaks the schema."""
    if not function.get("strict"):
        return True
    # With an empty registry, a reference to a URL is never fetched.
    return Draft202012Validator(function.get("parameters", {}), registry=Registry()).is_valid(arguments)
