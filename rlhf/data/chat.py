"""Conversations as tokens, in the format of one tokenizer."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from rlhf.errors import InputError, excerpt
from rlhf.types import Message, Tokens

OPEN_ASSISTANT_TOKENS = ["<|system|>", "<|prefix_begin|>", "<|prefix_end|>", "<|prompter|>", "<|assistant|>"]
OPEN_ASSISTANT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': '<|system|>', 'user': '<|prompter|>', 'assistant': '<|assistant|>'}[message['role']] }}"
    "{{ message['content'] }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class _Marks:
    """Characters that the conversation does not hold, which carry its structure through the template."""

    escape: str
    reply_start: str
    reply_end: str

    @classmethod
    def absent_from(cls, messages: Sequence[Message]) -> "_Marks":
        text = "".join(message["content"] for message in messages)
        unused = (mark for mark in map(chr, range(0x10FFFD, 0xF0000, -1)) if mark not in text)
        return cls(next(unused), next(unused), next(unused))


def add_control_tokens(tokenizer: Any, tokens: Sequence[str]) -> None:
    vocabulary = tokenizer.get_vocab()
    if missing := [token for token in tokens if token not in vocabulary]:
        tokenizer.add_special_tokens({"extra_special_tokens": missing}, replace_extra_special_tokens=False)


class ChatFormat:
    """Installs the chosen format in `tokenizer`, so that a saved tokenizer formats prompts as training did."""

    def __init__(
        self,
        tokenizer: Any,
        choice: str = "auto",
        has_conversations: bool = False,
        added_tokens: Sequence[str] = (),
        template_options: Any = None,
    ) -> None:
        if choice == "auto":
            takes_open_assistant = "<|prompter|>" in tokenizer.get_vocab() or (
                has_conversations and tokenizer.eos_token
            )
            choice = "template" if tokenizer.chat_template else "open_assistant" if takes_open_assistant else "plain"
        if choice == "template" and not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path} has no chat template. Set `model.chat_format: auto`.")
        if choice == "open_assistant":
            if not tokenizer.eos_token:
                raise InputError(f"{tokenizer.name_or_path} has no EOS token, which Open-Assistant's format needs.")
            add_control_tokens(tokenizer, OPEN_ASSISTANT_TOKENS)
            tokenizer.chat_template = OPEN_ASSISTANT_TEMPLATE
        self.tokenizer, self.name = tokenizer, choice
        self.templated = choice in ("template", "open_assistant")
        # Offsets must cover every character, blanks too, for spans of text to map to tokens.
        untrimmed = tokenizer.backend_tokenizer.to_str().replace('"trim_offsets":true', '"trim_offsets":false')
        self._backend = Tokenizer.from_str(untrimmed)
        self._backend.no_truncation()
        self._backend.no_padding()
        controls = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = {text: index for index, text in controls.items()}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
        self._starts = {tokenizer.bos_token_id, tokenizer.cls_token_id} - {tokenizer.eos_token_id}

    def end_ids(self, declared: Sequence[int]) -> tuple[int, ...]:
        return ()

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens after which the assistant speaks."""
        if self.templated:
            return self._templated(messages, open_reply=True)[0]
        return self.literal(self._joined(messages, apart=False), framed=True).ids

    def conversation(self, messages: Sequence[Message], apart: bool = False) -> Tokens:
        """A finished conversation. Its targets are the assistant's words and the token that ends each of its turns.

        With no template, a reply continues a lone prompt directly, unless `apart` puts a blank line between them.
        """
        if self.templated:
            ids, targets = self._templated(messages, open_reply=False)
            return Tokens(np.array(ids, np.int32), np.array(targets, np.int32))
        encoding = self.literal(self._joined(messages[:-1], apart) + messages[-1]["content"], framed=True)
        ids, start = self._closed(encoding.ids), 0
        ends = np.array([end for _, end in encoding.offsets] + [0] * (len(ids) - len(encoding.ids)))
        trained = np.zeros(len(ids), bool)
        for message in messages:
            end = start + len(message["content"])
            trained |= (message["role"] == "assistant") & (start < ends) & (ends <= end)
            start = end + len(self._separator(messages[:-1], apart))
        trained[0], trained[-1] = False, len(ids) > 1
        return Tokens(np.array(ids, np.int32), np.flatnonzero(trained).astype(np.int32))

    def document(self, text: str) -> list[int]:
        return self._closed(self.literal(text, framed=True).ids)

    def literal(self, text: str, pair: str | None = None, framed: bool = False) -> Any:
        """Encodes a user's text, in which a control token is only text unless the format is `raw`."""
        self._backend.encode_special_tokens = self.name != "raw"
        return self._backend.encode(text, pair, add_special_tokens=framed)

    def keep_end(self, ids: Sequence[int], limit: int) -> list[int]:
        """Truncates on the left. A start-of-text token stays."""
        if len(ids) <= limit:
            return list(ids)
        return [ids[0], *ids[len(ids) - limit + 1 :]] if ids[0] in self._starts and limit > 1 else list(ids[-limit:])

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), keep_special: bool = False) -> str:
        """Some tokenizers drop a leading space unless they see the tokens that came before."""
        decode = functools.partial(self._backend.decode, skip_special_tokens=not keep_special)
        context = [] if self.templated else list(after[-4:])
        head, whole = decode(context), decode([*context, *ids])
        return whole[len(head) :] if whole.startswith(head) else decode(list(ids))

    def _closed(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _separator(self, context: Sequence[Message], apart: bool) -> str:
        return "\n\n" if self.name != "raw" and (apart or len(context) > 1) else ""

    def _joined(self, context: Sequence[Message], apart: bool) -> str:
        return "".join(message["content"] + self._separator(context, apart) for message in context)

    def _templated(self, messages: Sequence[Message], open_reply: bool) -> tuple[list[int], list[int]]:
        marks = _Marks.absent_from(messages)
        marked = self._render([self._mark(message, marks) for message in messages], open_reply)
        spans, text = [], ""
        for index, piece in enumerate(re.split(f"[{marks.reply_start}{marks.reply_end}]", marked)):
            if index % 2:
                spans.append((len(text), len(text) + len(piece)))
            text += piece
        ids, ends = self._encode_rendered(text, marks.escape)
        targets: list[int] = []
        control_ids = set(self.control_ids.values())
        for start, end in spans:
            first, last = np.searchsorted(ends, start, "right"), int(np.searchsorted(ends, end, "left"))
            last -= last < len(ends) and ends[last] > end and ids[last] in control_ids
            # The turn ends with the next control token, if only blanks stand before it.
            closing = next((i for i in range(last + 1, len(ids)) if ids[i] in control_ids), None)
            if closing is not None and not text[end : ends[closing - 1]].strip():
                last = closing
            targets += range(max(int(first), 1, *(target + 1 for target in targets[-1:])), min(last + 1, len(ids)))
        return ids, targets

    @functools.cached_property
    def _trims(self) -> bool:
        """Whether the template strips replies. If so the marks go inside the blanks, so that it still does."""
        probe = [Message(role="user", content="?"), Message(role="assistant", content=" \t!\t ")]
        return probe[1]["content"] not in self._render(probe, open_reply=False)

    def _mark(self, message: Message, marks: _Marks) -> Message:
        text = self._control.sub(lambda found: found[0][0] + marks.escape + found[0][1:], message["content"])
        if message["role"] == "assistant":
            words = text.strip() if self._trims else text
            before, words, after = text.partition(words) if words else ("", "", text)
            text = before + marks.reply_start + words + marks.reply_end + after
        return Message(role=message["role"], content=text)

    def _render(self, messages: list[Message], open_reply: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_reply)
        except TemplateError as error:
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} refuses the conversation that starts "
                f"{excerpt(messages[0]['content'], 60)!r}: {error}. Mend the data, or set `model.chat_format`."
            ) from None

    def _encode_rendered(self, text: str, escape: str) -> tuple[list[int], list[int]]:
        """The ids, and where in `text` each token ends."""
        if escape not in text:
            self._backend.encode_special_tokens = False
            encoding = self._backend.encode(text, add_special_tokens=False)
            return encoding.ids, [end for _, end in encoding.offsets]
        ids: list[int] = []
        ends: list[int] = []
        offset = 0
        for index, piece in enumerate(self._control.split(text)):
            if index % 2:
                ids.append(self.control_ids[piece])
                ends.append(offset + len(piece))
            else:
                encoding = self.literal(piece.replace(escape, ""))
                ends_at = [0] + [i + 1 for i, character in enumerate(piece) if character != escape]
                ids += encoding.ids
                ends += [offset + ends_at[end] for _, end in encoding.offsets]
            offset += len(piece)
        return ids, ends


class Seq2SeqFormat(ChatFormat):
    """The encoder gets the conversation so far, and the decoder the last reply, each framed by the tokenizer."""

    def conversation(self, messages: Sequence[Message], apart: bool = False) -> Tokens:
        return Tokens.of(self.prompt(messages[:-1]), self.document(messages[-1]["content"]))

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), keep_special: bool = False) -> str:
        return super().decode(ids, (), keep_special)
