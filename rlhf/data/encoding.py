"""Encodes records as the examples that each trainer takes, and counts every truncation."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar, cast

from rlhf.data.parsing.records import Tally
from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.drafts import Draft, Encoded
from rlhf.data.templates.images import TextParts, without_exchanges
from rlhf.data.templates.rendering import LOST_PARTS
from rlhf.data.templates.truncation import Side, TooLong
from rlhf.types import Json, Labelled, Message, Prompt, Purpose, Ranking, Record, Tokens, as_turns

Example = Prompt | Tokens | Ranking  # for rl, sft and rm
E = TypeVar("E", bound=Example)

_Batch = list[tuple[Record, Tally, list[Draft] | LeftOut]]
_BATCH_CHARACTERS = 1 << 17
_REMOVED = {"left": "text", "right": "end", "none": "earlier exchanges"}


class Incomplete(LeftOut):
    """The chat format drops an essential part of the record."""


def sequences_of(example: Example) -> Sequence[Prompt | Tokens]:
    return example.replies if isinstance(example, Ranking) else [example]


@dataclass(frozen=True)
class Encoder(Generic[E]):
    chat: ChatFormat
    purpose: Purpose
    max_tokens: int
    max_replies: int | None = None
    side: Side = "left"  # the side on which an overlong sequence is truncated
    scores: bool = False  # for a classifier, which reads the template's text with no stop token added
    tools: Sequence[Json] = ()  # the schemas of the run's tools, which replace a prompt's own
    dataset_tools: Mapping[str, Sequence[Json]] = field(default_factory=dict)  # the same, if data sets differ

    def __call__(self, record: Record, cut: Counter[str], notes: Counter[str] | None = None) -> list[E]:
        return self.finish(record, self.chat.encode(self.drafts(record)), cut, Counter() if notes is None else notes)

    def inputs(self, has_images: bool = False) -> list[object]:
        """Returns the cache key's inputs: everything but the records that determines the examples."""
        images = self.chat.processor.inputs() if has_images and self.chat.processor else []
        return [*self.chat.inputs(), *images, {name: value for name, value in vars(self).items() if name != "chat"}]

    def encode_all(self, records: Iterable[tuple[Record, Tally]]) -> Iterator[tuple[E, Tally]]:
        """Tokenizes each batch in the background while this thread renders the next."""
        with ThreadPoolExecutor(1) as tokenizer:
            started = (
                (batch, tokenizer.submit(self.chat.encode, [d for *_, ds in batch if isinstance(ds, list) for d in ds]))
                for batch in self._batches(records)
            )
            for (batch, future), _ in itertools.pairwise(itertools.chain(started, [None])):  # type: ignore[misc]
                encoded = iter(future.result())
                for record, tally, drafts in batch:
                    try:
                        if isinstance(drafts, LeftOut):
                            raise drafts
                        for example in self.finish(record, [next(encoded) for _ in drafts], tally.cut, tally.notes):
                            yield example, tally
                        tally.encoded += 1
                    except LeftOut as reason:
                        tally.leave_out(str(reason))
                        tally.too_long += isinstance(reason, TooLong)
                        tally.incomplete += isinstance(reason, Incomplete)

    def _batches(self, records: Iterable[tuple[Record, Tally]]) -> Iterator[_Batch]:
        batch: _Batch = []
        size = 0
        for record, tally in records:
            try:
                batch.append((record, tally, drafts := self.drafts(record)))
                size += sum(len(draft.text) + len(draft.reply or "") + 1 for draft in drafts)
                size += sum(len(each.image.source) for each in drafts[0].images) if drafts[0].images else 0
            except LeftOut as reason:
                batch.append((record, tally, reason))
                size += _BATCH_CHARACTERS // 64
            if size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def drafts(self, record: Record) -> list[Draft]:
        if self.purpose == "rl":
            return [self.chat.draft_prompt(self._with_tools(record))]
        if self.purpose == "sft":
            return [self.chat.draft_document(record.opening) if record.plain else self.chat.draft(record)]
        last_only = replace(record, context=len(record.messages))
        sides = ([turn | {"weight": 1} for turn in as_turns(reply)] for reply in record.replies[: self.max_replies])
        return [self.chat.draft(last_only.answered(list(side)), not record.plain, not self.scores) for side in sides]

    def finish(self, record: Record, encoded: Sequence[Encoded], cut: Counter[str], notes: Counter[str]) -> list[E]:
        full, is_cut = record, any(len(sequence.ids) > self.max_tokens for sequence in encoded)
        if is_cut and any(each.draft.images for each in encoded) and (self.side != "right" or self.purpose == "rl"):
            record = without_exchanges(record, self._fits)
            encoded = self.chat.encode(self.drafts(record))
        lost = sorted({LOST_PARTS[note] for each in encoded for note in each.draft.notes if note in LOST_PARTS})
        if lost and record.must_be_complete and not (self.chat.is_chosen or self.scores):
            raise Incomplete(f"the {self.chat.name} format would drop their {' and '.join(lost)}")
        if is_document := self.purpose == "sft" and record.plain:
            ids, size = encoded[0].ids, self.max_tokens
            # Pieces overlap by one token, so that every token but the first is predicted once.
            pieces = [Tokens.of(ids[at : at + 1], ids[at + 1 : at + size]) for at in range(0, len(ids) - 1, size - 1)]
        else:
            longest = max(len(sequence.ids) for sequence in encoded)
            pieces = [each.tokens(self.max_tokens, self.side, longest - len(each.ids)) for each in encoded]
        examples: Sequence[Example] = pieces
        if self.purpose == "rl":
            if not len(pieces[0]):
                raise LeftOut("no tokens")
            ids = pieces[0].ids.tolist()
            truncated = self._kept_messages(record, encoded[0]) if is_cut else None
            opens_reasoning = self.chat.opens_reasoning(ids)
            examples = [Prompt(ids, self._with_tools(full), truncated, opens_reasoning, pieces[0].images)]
        elif self.purpose == "kto":
            if not all(len(tokens.targets) for tokens in pieces):
                raise LeftOut("the reply does not fit")
            examples = [Labelled([tokens], [], label) for tokens, label in zip(pieces, record.labels, strict=True)]
        elif self.purpose == "rm":
            if not all(len(tokens.targets) or self.scores for tokens in pieces):
                raise LeftOut("the reply does not fit")
            if len({(tokens.ids.tobytes(), tokens.images) for tokens in pieces}) == 1:
                raise LeftOut("replies that are the same in the tokens that are kept")
            if len(pieces) < len(record.replies):
                cut["more replies than rm.max_replies"] += 1
            sides = map(as_turns, record.replies[: len(pieces)])
            examples = [Ranking(pieces, [sum(len(turn["content"]) for turn in side) for side in sides])]
        elif not any(len(tokens.targets) for tokens in pieces):
            raise LeftOut("no tokens to learn from")
        if is_cut and not is_document:
            cut[f"{_REMOVED[self.side]} removed to fit {self.max_tokens} tokens"] += 1
        notes.update({note for sequence in encoded for note in sequence.draft.notes})
        return cast(list[E], examples)

    def _fits(self, record: Record) -> bool:
        return all(len(each.ids) <= self.max_tokens for each in self.chat.encode(self.drafts(record)))

    def _kept_messages(self, record: Record, encoded: Encoded) -> list[Message]:
        def shortened(message: Message, ids: list[int]) -> Message:
            before, _, after = TextParts.of(message)
            return message | {"content": before + self.chat.decode(ids) + after}

        if len(encoded.ids) <= self.max_tokens:
            return record.messages
        kept = encoded.kept_ids(self.max_tokens, self.side)
        questions = [index for index in sorted(kept) if record.messages[index]["role"] == "user"]
        resume = next((index for index in questions if kept[index] != []), 0)
        dropped = range(min(questions, default=0), resume)
        return [
            message if (ids := kept.get(index)) is None else shortened(message, ids)
            for index, message in enumerate(record.messages)
            if index not in dropped
        ]

    def _with_tools(self, record: Record) -> Record:
        tools = self.dataset_tools.get(record.dataset, self.tools)
        return replace(record, tools=list(tools)) if tools else record
