"""The layouts in which one row makes one record."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rlhf.data.cells import Fields, LeftOut, as_list, as_text, holds_messages
from rlhf.data.messages import as_messages
from rlhf.data.rows import Row
from rlhf.types import Json, Message, Record

PROMPT_NAMES = ("prompt", "question", "instruction", "query")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
COMPLETION_NAMES = ("completion", "response", "answer", "output")
CONTEXT_NAMES = (*CONVERSATION_NAMES, *PROMPT_NAMES)
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
KNOWN_NAMES = frozenset(
    [*CONTEXT_NAMES, *COMPLETION_NAMES, "chosen", "rejected", "replies", "text", "input", "message_id"]
)
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    name: str
    parse: Callable[[Fields, Row], Record]
    needs: tuple[str, ...]


def detect(fields: Fields) -> Layout | None:
    context = _context_name(fields)
    if "chosen" in fields and "rejected" in fields:
        if not context and isinstance(fields["chosen"], str) and _SPEAKER.match(fields["chosen"]):
            return Layout("hh", _transcripts, ("chosen", "rejected"))
        return Layout("preferences", _preferences, ("chosen", "rejected"))
    if context and "replies" in fields:
        return Layout("ranked", _ranked, (context, "replies"))
    if context in CONVERSATION_NAMES:
        return Layout("messages" if context == "messages" else "sharegpt", _conversation, (context,))
    if context == "instruction":
        return Layout("alpaca", _completion, (context,))
    if context:
        has_completion = _first(fields, COMPLETION_NAMES)
        return Layout("prompt_completion" if has_completion else "prompts", _completion, (context,))
    return Layout("text", _text, ("text",)) if "text" in fields else None


def _first(fields: Fields, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in fields), "")


def _context_name(fields: Fields) -> str:
    """`input` is the prompt only where nothing else could be."""
    alone = "text" not in fields and isinstance(fields.get("input"), str | list)
    return _first(fields, CONTEXT_NAMES) or "input" * alone


def _user(text: str) -> Message:
    return Message(role="user", content=text)


def _text(fields: Fields, row: Row) -> Record:
    return Record([_user(as_text(fields["text"], "text", row))], plain=True)


def _prompt(fields: Fields, row: Row) -> Record:
    name = _context_name(fields)
    messages = []
    if system := as_text(fields.get(_first(fields, SYSTEM_NAMES)), "system", row):
        messages.append(Message(role="system", content=system))
    if not name:
        return Record(messages)
    if name in CONVERSATION_NAMES or holds_messages(fields[name]):
        given = as_messages(fields[name], name, row)
        messages = given if given[:1] == messages else messages + given
        if name in CONVERSATION_NAMES:
            return Record(messages)
        started = bool(messages) and messages[-1].keys() == {"role", "content"} and messages[-1]["role"] == "assistant"
        prefill = messages.pop()["content"] if started else ""
        return Record(messages, context=len(messages), prefill=prefill)
    text = as_text(fields[name], name, row)
    if name == "instruction":
        for turn in as_list(fields.get("history"), "history", row):
            if not isinstance(turn, list) or len(turn) != 2:
                raise row.error("each item of `history` should be a pair, [instruction, response].")
            question, answer = (as_text(part, "history", row) for part in turn)
            messages += [_user(question), Message(role="assistant", content=answer)]
        text = "\n\n".join(filter(None, [text, as_text(fields.get("input", fields.get("context")), "input", row)]))
    return Record([*messages, _user(text)], plain=not messages and name != "instruction")


def _conversation(fields: Fields, row: Row) -> Record:
    """Its last reply may have a column of its own."""
    record = _prompt(fields, row)
    is_open = bool(record.messages) and record.messages[-1]["role"] == "user"
    return _answered(record, fields, row) if is_open and fields.get(_first(fields, COMPLETION_NAMES)) else record


def _completion(fields: Fields, row: Row) -> Record:
    return _answered(_prompt(fields, row), fields, row)


def _answered(record: Record, fields: Fields, row: Row) -> Record:
    if name := _first(fields, COMPLETION_NAMES):
        value = fields[name]
        if holds_messages(value):
            first, *others = as_messages(value, name, row) or [Message(role="assistant", content="")]
            if first["role"] == "assistant" and not others:
                record.replies = [_reply(first)]
            else:
                record = _with_whole_prefill(record)
                record.messages += [first, *others]
        elif "instruction" in fields and name == "output" and _are_texts(value):
            record.replies = list(value)
        elif isinstance(value, bool):
            record.replies = [str(value).lower()]
        elif not isinstance(value, list | dict):  # such an `answer` is for a reward function, not a reply
            record.replies = [as_text(value, name, row)]
    return record


def _ranked(fields: Fields, row: Row) -> Record:
    record = _prompt(fields, row)
    for reply in as_list(fields["replies"], "replies", row):
        whole = as_messages(reply, "replies", row) if holds_messages(reply) else []
        record.replies.append(_reply(whole[0]) if len(whole) == 1 else as_text(reply, "replies", row))
    return record


def _reply(message: Message) -> str | Message:
    return message["content"] if message.keys() == {"role", "content"} else message


def _with_whole_prefill(record: Record) -> Record:
    return replace(record.answered(""), prefill="", context=record.context + 1) if record.prefill else record


def _are_texts(value: Json) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _preferences(fields: Fields, row: Row) -> Record:
    record = _prompt(fields, row)
    sides = []
    for name in ("chosen", "rejected"):
        if holds_messages(fields[name]):
            side = as_messages(fields[name], name, row)
        else:
            side = [Message(role="assistant", content=as_text(fields[name], name, row))]
        # Some sets repeat the prompt inside both sides.
        if any(message["role"] == "user" for message in side[:2]):
            system = [m for m in record.messages[:1] if m["role"] == "system" and side[0]["role"] != "system"]
            sides.append(system + side)
            record.prefill = ""
        else:
            sides.append(record.messages + side)
    pair = _pair(sides, plain=record.plain and not holds_messages(fields["chosen"]))
    return replace(pair, prefill=record.prefill, context=min(record.context, len(pair.messages)))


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
    return Record(chosen[:-1], [_reply(chosen[-1]), _reply(rejected[-1])], plain=plain)
