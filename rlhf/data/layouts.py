"""The layouts in which one row makes one record."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf.data.cells import LeftOut, as_list, as_messages, as_text, holds_messages
from rlhf.data.rows import Row
from rlhf.types import Message, Record

Fields = dict[str, Any]

PROMPT_NAMES = ("prompt", "question", "instruction", "query")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
COMPLETION_NAMES = ("completion", "response", "answer", "output")
CONTEXT_NAMES = (*CONVERSATION_NAMES, *PROMPT_NAMES)
KNOWN_NAMES = frozenset([*CONTEXT_NAMES, *COMPLETION_NAMES, "chosen", "rejected", "replies", "text", "message_id"])
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    name: str
    parse: Callable[[Fields, Row], Record]
    needs: tuple[str, ...]


def detect(fields: Fields) -> Layout | None:
    context = _first(fields, CONTEXT_NAMES)
    if "chosen" in fields and "rejected" in fields:
        if not context and isinstance(fields["chosen"], str) and _SPEAKER.match(fields["chosen"]):
            return Layout("hh", _transcripts, ("chosen", "rejected"))
        return Layout("preferences", _preferences, ("chosen", "rejected"))
    if context and "replies" in fields:
        return Layout("ranked", _ranked, (context, "replies"))
    if context in CONVERSATION_NAMES:
        return Layout("messages" if context == "messages" else "sharegpt", _prompt, (context,))
    if context == "instruction":
        return Layout("alpaca", _completion, (context,))
    if context:
        has_completion = _first(fields, COMPLETION_NAMES)
        return Layout("prompt_completion" if has_completion else "prompts", _completion, (context,))
    return Layout("text", _text, ("text",)) if "text" in fields else None


def _first(fields: Fields, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in fields), "")


def _user(text: str) -> Message:
    return Message(role="user", content=text)


def _text(fields: Fields, row: Row) -> Record:
    return Record([_user(as_text(fields["text"], "text", row))], plain=True)


def _prompt(fields: Fields, row: Row) -> Record:
    name = _first(fields, CONTEXT_NAMES)
    messages = []
    if system := as_text(fields.get("system"), "system", row):
        messages.append(Message(role="system", content=system))
    if not name:
        return Record(messages)
    if name in CONVERSATION_NAMES or holds_messages(fields[name]):
        return Record(messages + as_messages(fields[name], name, row))
    text = as_text(fields[name], name, row)
    if name == "instruction":
        for turn in as_list(fields.get("history"), "history", row):
            if not isinstance(turn, list) or len(turn) != 2:
                raise row.error("each item of `history` should be a pair, [instruction, response].")
            question, answer = (as_text(part, "history", row) for part in turn)
            messages += [_user(question), Message(role="assistant", content=answer)]
        text = "\n\n".join(filter(None, [text, as_text(fields.get("input", fields.get("context")), "input", row)]))
    return Record([*messages, _user(text)], plain=not messages and name != "instruction")


def _completion(fields: Fields, row: Row) -> Record:
    record = _prompt(fields, row)
    if name := _first(fields, COMPLETION_NAMES):
        value = fields[name]
        if holds_messages(value):
            record.messages += as_messages(value, name, row)
        elif not isinstance(value, list | dict | bool):  # such an `answer` is for a reward function, not a reply
            record.replies = [as_text(value, name, row)]
    return record


def _ranked(fields: Fields, row: Row) -> Record:
    record = _prompt(fields, row)
    record.replies = [as_text(reply, "replies", row) for reply in as_list(fields["replies"], "replies", row)]
    return record


def _preferences(fields: Fields, row: Row) -> Record:
    record = _prompt(fields, row)
    sides = []
    for name in ("chosen", "rejected"):
        if holds_messages(fields[name]):
            side = as_messages(fields[name], name, row)
        else:
            side = [Message(role="assistant", content=as_text(fields[name], name, row))]
        # Some sets repeat the prompt inside both sides.
        sides.append(side if any(message["role"] == "user" for message in side[:2]) else record.messages + side)
    return _pair(sides, plain=record.plain and isinstance(fields["chosen"], str))


def _transcripts(fields: Fields, row: Row) -> Record:
    sides = []
    for name in ("chosen", "rejected"):
        before, *turns = _SPEAKER.split(as_text(fields[name], name, row))
        if before or not turns:
            raise row.error(f"`{name}` should start with `Human:`, as the first record's does.")
        roles = ["user" if speaker.lower() == "human" else "assistant" for speaker in turns[::2]]
        sides.append([Message(role=role, content=text) for role, text in zip(roles, turns[1::2], strict=True)])
    return _pair(sides)


def _pair(sides: list[list[Message]], plain: bool = False) -> Record:
    chosen, rejected = sides
    if not chosen or not rejected or {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise LeftOut("no reply")
    if chosen[:-1] != rejected[:-1]:
        raise LeftOut("the two sides differ before their last reply")
    return Record(chosen[:-1], [chosen[-1]["content"], rejected[-1]["content"]], plain=plain)
