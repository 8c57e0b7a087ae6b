"""Tokenizes conversations in the chat format of one tokenizer."""

import bisect
import json
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from tokenizers import AddedToken, Encoding, Tokenizer

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.drafts import Draft, Encoded, Expansion
from rlhf.data.templates.images import TEXT_ONLY, BadImage, Processor, expanded, without_exchanges
from rlhf.data.templates.long_texts import WINDOW, encode_in_windows
from rlhf.data.templates.reasoning import CLOSE, OPEN
from rlhf.data.templates.rendering import DROPPED_REASONING, LOST_REASONING, LOST_TOOLS, TYPED_CONTROL, Rendering
from rlhf.data.templates.template import Refused, Span, Template, any_of
from rlhf.data.templates.truncation import Content
from rlhf.errors import InputError
from rlhf.types import Json, Message, Record, Tokens, images_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

log = logging.getLogger(__name__)

OPEN_ASSISTANT_TOKENS = ["<|system|>", "<|prefix_begin|>", "<|prefix_end|>", "<|prompter|>", "<|assistant|>"]
OPEN_ASSISTANT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': '<|system|>', 'user': '<|prompter|>', 'assistant': '<|assistant|>'}[message['role']] }}"
    "{{ message['content'] }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_REASONING_TAGS = (OPEN, CLOSE)  # kept as text even if special, since data and rewards use them
_MARK_TOKENS = 32
_tokenizer_lock = threading.Lock()  # guards the tokenizer's mode, since sampling and scoring may run in parallel


def add_control_tokens(tokenizer: "PreTrainedTokenizerFast", tokens: Sequence[str]) -> None:
    vocabulary = tokenizer.get_vocab() if tokens else {}
    if missing := [token for token in tokens if token not in vocabulary]:
        tokenizer.add_special_tokens({"extra_special_tokens": missing}, replace_extra_special_tokens=False)


class ChatFormat:
    """Installs the chosen format in `tokenizer`, so that a saved tokenizer formats prompts as training did."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        choice: str = "auto",
        has_conversations: bool = False,
        added_tokens: Sequence[str] = (),
        template_options: Mapping[str, Json] | None = None,
        end_ids: Sequence[int] = (),
        processor: Processor | None = None,
    ) -> None:
        """`end_ids` are the tokens at which the model is known to stop, besides the tokenizer's EOS.

        Only a model that sees images has a `processor`.
        """
        self.tokenizer, self.is_chosen, self.processor = tokenizer, choice != "auto", processor
        vocabulary = tokenizer.get_vocab()
        framing = f"{tokenizer.chat_template}{OPEN_ASSISTANT_TOKENS}"
        words = [token for token in added_tokens if choice != "raw" and token not in framing]
        for token in (token for token in added_tokens if token not in vocabulary):
            if token in words:
                tokenizer.add_tokens([AddedToken(token, normalized=False)])
            else:
                add_control_tokens(tokenizer, [token])
        if choice == "auto":
            takes_open_assistant = "<|prompter|>" in {*vocabulary, *added_tokens} or (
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
        self.name, self.templated = choice, choice in ("template", "open_assistant")
        self.control_ids = {t.content: index for index, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._backend = _private_backend(tokenizer, self.control_ids.keys() & {*words, *_REASONING_TAGS})
        for word in (*words, *_REASONING_TAGS):
            self.control_ids.pop(word, None)
        self._control = any_of(self.control_ids)
        self._starts = {tokenizer.bos_token_id, tokenizer.cls_token_id} - {tokenizer.eos_token_id}
        self._eos = tokenizer.eos_token_id
        ends = set(filter(None, [tokenizer.eos_token, *map(self._backend.id_to_token, end_ids)]))
        self.template = Template(tokenizer, template_options or {}, ends)
        for option in template_options or ():
            if not (self.templated and self.template.reads(option)):
                log.warning(
                    "`model.template_options.%s` has no effect: the %s format of %s does not read it.",
                    *(option, choice, tokenizer.name_or_path),
                )

    @property
    def turn_end_ids(self) -> tuple[int, ...]:
        """The tokens that end the assistant's turn."""
        with suppress(Refused):  # then each record fails too, and the error is reported there
            return tuple(self.tokenizer.convert_tokens_to_ids(self.template.frame({}).stops if self.templated else []))
        return ()

    def inputs(self) -> list[object]:
        """Returns the cache key's inputs: everything that determines the tokens of a text."""
        own = type(self).__name__, self.name, self.is_chosen, self._eos, sorted(self._starts, key=str), self.control_ids
        return [own, self._backend.to_str(), *self.template.inputs()]

    def draft_prompt(self, record: Record) -> Draft:
        """Renders the prompt, up to where the assistant starts to write."""
        if not self.templated:
            draft = self._draft_plain(replace(record, messages=record.answered("").messages), separate=False)
            return replace(draft, trained=[], add_eos=False, contents=lambda: draft.contents()[:-1])
        source = record.answered("") if record.prefill else record
        images = self.expansions(record)
        rendering = Rendering(self.template, source, "prefill" if record.prefill else "new reply", self._control)
        rendering.check_complete()
        return self.with_images(
            Draft(rendering.text, [], rendering.contents, rendering.notes, rendering.escape), images
        )

    def draft(self, record: Record, separate: bool = False, close: bool = True) -> Draft:
        """Renders a finished conversation. The assistant's text is trained, with the token that ends each turn.

        With no template, a reply directly continues a lone prompt, unless `separate` puts a blank line between them.
        With `close`, a template that leaves the last turn open gets the token that would end it.
        """
        if not self.templated:
            return self._draft_plain(record, separate)
        images = self.expansions(record)
        rendering = Rendering(self.template, record, "closed", self._control)
        rendering.check_complete()
        replies = [reply for index in _trained(record) if (reply := rendering.reply(index, close))]
        spans = [span for trained, _ in replies for span in trained]
        contents = [content for _, content in replies]
        draft = Draft(rendering.text, spans, lambda: rendering.contents() + contents, rendering.notes, rendering.escape)
        return self.with_images(draft, images)

    def expansions(self, record: Record) -> list[Expansion]:
        """Checks the images of a record's messages, and returns the text that stands for each."""
        if not (images := images_of(record.messages)):
            return []
        if not self.processor:
            raise LeftOut(TEXT_ONLY)
        try:
            found = list(map(self.processor.expansion, images))
        except BadImage as cause:
            raise BadImage(f"{record.where or 'A message'}: {cause}") from None
        if self.name != "template" or not self.template.shows_images(self.processor.placeholder):
            raise InputError(
                f"The {self.name} format of {self.tokenizer.name_or_path} has no place for images. Leave "
                "`model.chat_format` unset, and give `model.chat_template` a template that has one, such as a "
                "vision model's chat_template.json."
            )
        return found

    def with_images(self, draft: Draft, images: Sequence[Expansion]) -> Draft:
        return expanded(draft, self.processor.placeholder, images) if images and self.processor else draft

    def draft_document(self, text: str) -> Draft:
        return self._draft_plain(Record([Message(role="assistant", content=text)]), separate=False)

    def encode(self, drafts: Sequence[Draft]) -> list[Encoded]:
        short = [draft for draft in drafts if len(draft.text) <= WINDOW]
        unescaped = [draft.text for draft in short if draft.escape and draft.escape not in draft.text]
        with _tokenizer_lock:
            self._backend.encode_special_tokens = False
            rendered = iter(self._backend.encode_batch(unescaped, add_special_tokens=False))
            self._backend.encode_special_tokens = self.name != "raw"
            plain = iter(self._backend.encode_batch([draft.text for draft in short if not draft.escape]))
        encoded = []
        for draft in drafts:
            if draft.escape and draft.escape in draft.text:
                encoded.append(self._encode_escaped(draft))
            elif len(draft.text) > WINDOW:
                encoded.append(self._encode_long(draft))
            elif draft.escape:
                encoding = next(rendered)
                encoded.append(Encoded(draft, encoding.ids, partial(_end_of, encoding)))
            else:
                encoding = next(plain)
                ends = [end for _, end in encoding.offsets]
                encoded.append(self._finalize(draft, encoding.ids, ends, encoding.special_tokens_mask))
        return encoded

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self.encode([self.draft_prompt(Record(list(messages)))])[0].ids

    def document(self, text: str) -> list[int]:
        return self.encode([self.draft_document(text)])[0].ids

    def for_scoring(self, record: Record, limit: int, finished: bool = True) -> tuple[Tokens, bool]:
        """Returns a reward model's input, and whether it was truncated. An overlong record is never skipped.

        A reply that is not `finished` gets no end-of-turn token.
        """

        def ended(draft: Draft) -> Draft:
            if finished or not self.templated:
                return replace(draft, add_eos=draft.add_eos and finished)
            return replace(draft, text=draft.text.removesuffix(self.template.frame({}).after_last_reply))

        if self.templated:
            rendering = Rendering(self.template, record, "closed", self._control)
            draft = self.with_images(Draft(rendering.text, [], list, set(), rendering.escape), self.expansions(record))
        else:
            draft = self._draft_plain(record, separate=not record.plain, strict=False)
        ids = (encoded := self.encode([ended(draft)])[0]).ids
        if len(ids) <= limit:
            return Tokens.of(ids, images=encoded.images), False
        with suppress(LeftOut):
            if encoded.images:
                record = without_exchanges(record, lambda own: len(self.encode([self.draft(own)])[0].ids) <= limit)
            draft = self.draft(replace(record, context=len(record.messages) - 1), not record.plain, close=False)
            return self.encode([ended(draft)])[0].tokens(limit), True
        if encoded.images:
            raise InputError(
                f"{record.where}: its images leave no room in the {limit:,} tokens that a reward model reads. Raise "
                "that reward's `max_tokens`, or scale the images down."
            )
        return Tokens.of([*ids[: limit // 2], *ids[limit // 2 - limit :]]), True

    def literal(self, text: str, pair: str | None = None, framed: bool = False) -> Encoding:
        """Encodes a user's text, in which a control token is only text unless the format is `raw`."""
        with _tokenizer_lock:
            self._backend.encode_special_tokens = self.name != "raw"
            return self._backend.encode(text, pair, add_special_tokens=framed)

    def with_control_tokens(self, text: str) -> Encoding:
        """Encodes a template's text, in which a control token is that token."""
        with _tokenizer_lock:
            self._backend.encode_special_tokens = False
            return self._backend.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), keep_special: bool = False) -> str:
        """Some tokenizers drop a leading space unless they see the tokens that came before."""
        decode = partial(self._backend.decode, skip_special_tokens=not keep_special)
        is_new_reply = self.templated and (not after or after[-1] == self._last_prompt_token)  # and not a prefill
        # A context that starts inside a character would spoil the byte tokens that follow it.
        whole = (count for count in range(4, 8) if not decode(list(after[-count:])).startswith("\ufffd"))
        context = [] if is_new_reply or not after else list(after[-next(whole, 4) :])
        head, full = decode(context), decode([*context, *ids])
        return full[len(head) :] if full.startswith(head) else decode(list(ids))

    def reply_text(self, ids: Sequence[int], prompt: Sequence[int] = ()) -> str:
        """Decodes a reply for rewards: without control tokens, and with any reasoning in `<think>` tags."""
        if not self.templated or self.template.reasoning.are_tags:
            return self.decode(ids, prompt)
        return self.strip_markers(self.decode(ids, prompt, keep_special=True), self.opens_reasoning(prompt))

    def strip_markers(self, text: str, in_reasoning: bool = False) -> str:
        """Like `reply_text`, for text that was already decoded with its control tokens."""
        marks = self.template.reasoning
        text = marks.opening + text if in_reasoning else text
        tagged = text if marks.are_tags else marks.as_tags(text)
        return self._control.sub("", tagged.removeprefix(OPEN) if in_reasoning else tagged)

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends by opening the reply's reasoning block."""
        end = self._backend.decode(list(prompt[-_MARK_TOKENS:]), skip_special_tokens=False)
        return end.rstrip().endswith(self.template.reasoning.opening)

    @cached_property
    def _last_prompt_token(self) -> int | None:
        with suppress(LeftOut):
            return self.prompt([Message(role="user", content="?")])[-1]
        return None

    def _draft_plain(self, record: Record, separate: bool, strict: bool = True) -> Draft:
        """Joins the messages' texts without a template. The last one is followed by EOS."""
        messages, notes = record.messages, set()
        self.expansions(record)  # it raises if there are images
        if strict and any("tool_calls" in message for message in messages):
            raise LeftOut(f"the {self.name} format has no tool calls")
        separator = "\n\n" if self.name != "raw" and (separate or len(messages) > 2) else ""
        contents, start = [], 0
        for index, message in enumerate(messages):
            contents.append(Content(message["role"], start, start + len(message["content"]), index))
            start = contents[-1].end + len(separator)
        text = separator.join(message["content"] for message in messages)
        trained = [contents[index][1:3] for index in _trained(record)]
        if len(messages) - 1 in _trained(record):
            trained[-1] = (trained[-1][0] + len(record.prefill), len(text) + 1)
        if self.name != "raw" and self._control.search(text):
            notes.add(TYPED_CONTROL)
        if any("reasoning_content" in message for message in messages):
            notes.add(LOST_REASONING if "reasoning_content" in messages[-1] else DROPPED_REASONING)
        if record.tools:
            notes.add(LOST_TOOLS)
        if record.options:
            notes.add(f"have template options, which the {self.name} format leaves out")
        return Draft(text, trained, lambda: [c for c in contents if c.role != "system"], notes, add_eos=True)

    def _encode_long(self, draft: Draft) -> Encoded:
        ids, ends = encode_in_windows(draft.text, self.with_control_tokens if draft.escape else self.literal)
        if draft.escape:
            return Encoded(draft, ids, ends.__getitem__)
        frame = self.literal("a", framed=True)
        own = [index for index, is_added in enumerate(frame.special_tokens_mask) if not is_added]
        before, after = frame.ids[: own[0]], frame.ids[own[-1] + 1 :]
        added = [1] * len(before) + [0] * len(ids) + [1] * len(after)
        return self._finalize(draft, [*before, *ids, *after], [0] * len(before) + [*ends] + [0] * len(after), added)

    def _finalize(self, draft: Draft, ids: list[int], ends: list[int], added: list[int]) -> Encoded:
        """Tokens added before the text end at offset 0, and those added after it end one character past it."""
        after = len(draft.text) + 1
        ends = [after if index and added[index] else end for index, end in enumerate(ends)]
        if ids[1:2] == ids[:1] and added[:2] == [1, 0] and ids[0] in self._starts:  # raw text has its own BOS
            ids, ends = ids[1:], ends[1:]
        if draft.add_eos and self._eos is not None and ids[-1:] != [self._eos]:
            ids, ends = [*ids, self._eos], [*ends, after]
        return Encoded(draft, ids, ends.__getitem__)

    def _encode_escaped(self, draft: Draft) -> Encoded:
        """Encodes the template's control tokens as ids, and those typed inside a message as plain text."""
        ids: list[int] = []
        ends: list[int] = []
        offset = 0
        for index, piece in enumerate(self._control.split(draft.text)):
            if index % 2:
                ids.append(self.control_ids[piece])
                ends.append(offset + len(piece))
            else:
                own_ids, own_ends = encode_in_windows(piece.replace(draft.escape, ""), self.literal)
                escapes = [found.start() - n for n, found in enumerate(re.finditer(draft.escape, piece))]
                ids += own_ids
                ends += [offset + end + bisect.bisect_left(escapes, end) for end in own_ends]
            offset += len(piece)
        return Encoded(draft, ids, ends.__getitem__)


class Seq2SeqFormat(ChatFormat):
    """The encoder gets the conversation so far, and the decoder the last reply, each with its special tokens."""

    def draft(self, record: Record, separate: bool = False, close: bool = True) -> Draft:
        prompt = self.draft_prompt(replace(record, messages=record.messages[:-1], prefill=""))
        return replace(prompt, reply=record.messages[-1]["content"])

    def encode(self, drafts: Sequence[Draft]) -> list[Encoded]:
        return [self._with_reply(encoded) for encoded in super().encode(drafts)]

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), keep_special: bool = False) -> str:
        return super().decode(ids, (), keep_special)

    def _with_reply(self, prompt: Encoded) -> Encoded:
        if (text := prompt.draft.reply) is None:
            return prompt
        (reply,), start = super().encode([self.draft_document(text)]), len(prompt.draft.text) + 1
        content = Content("assistant", start + 1, start + 1 + len(text))
        trained = [(start, content.end + 1)]
        draft = replace(prompt.draft, trained=trained, contents=lambda: [*prompt.draft.contents(), content])
        ends = [*map(prompt.end_of, range(len(prompt.ids)))]
        ends += [content.start + reply.end_of(index) for index in range(len(reply.ids))]
        return Encoded(draft, prompt.ids + reply.ids, ends.__getitem__)


def _trained(record: Record) -> list[int]:
    return [
        index
        for index, message in enumerate(record.messages)
        if message["role"] == "assistant" and index >= record.context and message.get("weight", 1)
    ]


def _end_of(encoding: Encoding, token: int) -> int:
    return cast(Span, encoding.token_to_chars(token))[1]


def _private_backend(tokenizer: "PreTrainedTokenizerFast", not_special: set[str]) -> Tokenizer:
    # Offsets must cover every character, including whitespace, for spans of text to map to tokens.
    source = tokenizer.backend_tokenizer.to_str().replace('"trim_offsets":true', '"trim_offsets":false')
    if not_special:
        values = json.loads(source)
        for token in values["added_tokens"]:
            token["special"] &= token["content"] not in not_special
        source = json.dumps(values)
    backend = Tokenizer.from_str(source)
    backend.no_truncation()
    backend.no_padding()
    return backend
