"""The layouts in which one row makes one record."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from rlhf.data.parsing.messages import as_messages
from rlhf.data.readers.cells import Fields, LeftOut, as_list, as_text, holds_messages
from rlhf.data.readers.rows import Row
from rlhf.types import Json, Message, Purpose, Record, Reply

PROMPT_NAMES = ("prompt", "question", "instruction", "query")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
COMPLETION_NAMES = ("completion", "response", "answer", "output", "solution")
CONTEXT_NAMES = (*CONVERSATION_NAMES, *PROMPT_NAMES)
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_CHOSEN_NAMES, _REJECTED_NAMES = ("chosen_messages", "chosen_response"), ("rejected_messages", "rejected_response")
KNOWN_NAMES = frozenset(
    [*CONTEXT_NAMES, *COMPLETION_NAMES, "chosen", "rejected", "replies", "text", "input", "problem", "message_id"]
).union(_CHOSEN_NAMES, _REJECTED_NAMES)
_SPEAKER = re.compile(r"(?:^\s*|\r?\n\r?\n)(Human|Assistant): ?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    name: str
    parse: Callable[[Fields, Row], Record]
    needs: tuple[str, ...]


def with_named_sides(fields: Fields, purpose: Purpose) -> Fields:
    """Renames LLaMA-Factory's and ms-swift's preference columns to `chosen` and `rejected`."""
    if "chosen" in fields or not (rejected := _first(fields, _REJECTED_NAMES)):
        return fields
    if chosen := _first(fields, _CHOSEN_NAMES):
        return fields | {"chosen": fields[chosen], "rejected": fields[rejected]}
    if purpose in ("rm", "kto") and (chosen := _first(fields, (*CONVERSATION_NAMES, *COMPLETION_NAMES))):
        others = {name: value for name, value in fields.items() if name != chosen}
        return others | {"chosen": fields[chosen], "rejected": fields[rejected]}
    return fields


def detect(fields: Fields) -> Layout | None:
    context = context_name(fields)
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


def context_name(fields: Fields) -> str:
    """Returns the prompt column's name. `input` or `problem` is used only if there is no other candidate."""
    if (name := _first(fields, CONTEXT_NAMES)) or "text" in fields:
        return name
    return next((name for name in ("input", "problem") if isinstance(fields.get(name), str | list)), "")


def _completion_name(fields: Fields) -> str:
    """Beside a `problem`, the `answer` is the bare result, and the `solution` is what a model should write."""
    if context_name(fields) == "problem" and "solution" in fields:
        return _first(fields, ("completion", "response", "solution"))
    return _first(fields, COMPLETION_NAMES)


def last_reply(fields: Fields, row: Row) -> str:
    """Returns the text that a record ends with."""
    value = fields.get(_completion_name(fields) or context_name(fields))
    with suppress(LeftOut):
        return as_messages(value, "messages", row)[-1]["content"] if holds_messages(value) else str(value)
    return ""


def earlier_turns(history: Json, row: Row) -> list[Message]:
    if holds_messages(history):
        return as_messages(history, "history", row)
    messages = []
    for turn in as_list(history, "history", row):
        if not isinstance(turn, list) or len(turn) != 2:
            raise row.error(
                "each item of `history` should be a pair, [instruction, response]. If it is no part of the prompt, "
                "set `columns: {history: null}`."
            )
        question, answer = (as_text(part, "history", row) for part in turn)
        messages += [_user(question), Message(role="assistant", content=answer)]
    return messages


def _user(text: str) -> Message:
    return Message(role="user", content=text)


def _text(fields: Fields, row: Row) -> Record:
    return Record([_user(as_text(fields["text"], "text", row))], plain=True)


def _prompt(fields: Fields, row: Row) -> Record:
    name = context_name(fields)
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
        messages += earlier_turns(fields.get("history"), row)
        text = "\n\n".join(filter(None, [text, as_text(fields.get("input", fields.get("context")), "input", row)]))
    return Record([*messages, _user(text)], plain=not messages and name != "instruction")


def _conversation(fields: Fields, row: Row) -> Record:
    """Parses a conversation, whose last reply may be in a separate column."""
    record = _prompt(fields, row)
    is_open = bool(record.messages) and record.messages[-1]["role"] == "user"
    return _answered(record, fields, row) if is_open and fields.get(_first(fields, COMPLETION_NAMES)) else record


def _completion(fields: Fields, row: Row) -> Record:
    return _answered(_prompt(fields, row), fields, row)


def _answered(record: Record, fields: Fields, row: Row) -> Record:
    if name := _completion_name(fields):
        value = fields[name]
        if holds_messages(value):
            first, *others = as_messages(value, name, row) or [Message(role="assistant", content="")]
            if first["role"] == "assistant" and not others:
                record.replies = [_reply(first)]
            else:
                record = _prefill_as_message(record)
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
        messages = as_messages(reply, "replies", row) if holds_messages(reply) else []
        record.replies.append(_reply(messages[0]) if len(messages) == 1 else as_text(reply, "replies", row))
    return record


def _reply(message: Message) -> str | Message:
    return message["content"] if message.keys() == {"role", "content"} else message


def _prefill_as_message(record: Record) -> Record:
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
    if (start := after_last_question(sides[0])) and not after_last_question(sides[1]):
        sides[1] = sides[0][:start] + sides[1][len(record.messages) :]  # only the chosen side holds the prompt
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
    if chosen[:-1] == rejected[:-1]:
        return Record(chosen[:-1], [_reply(chosen[-1]), _reply(rejected[-1])], plain=plain)
    start = after_last_question(chosen)
    tails = [side[start:] for side in sides]
    roles = {message["role"] for tail in tails for message in tail}
    if chosen[:start] != rejected[:start] or roles != {"assistant", "tool"} or not all(tails):
        raise LeftOut("the two sides differ before their last reply")
    replies: list[Reply] = [tail if len(tail) > 1 else _reply(tail[0]) for tail in tails]
    return Record(chosen[:start], replies)


def after_last_question(messages: list[Message]) -> int:
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
