"""Records as the examples that each trainer takes. Whatever is cut to fit is counted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data.cells import LeftOut
from rlhf.data.chat import ChatFormat, Draft, Encoded
from rlhf.data.truncation import Side
from rlhf.types import Prompt, Purpose, Ranking, Record, Tokens, as_reply


@dataclass(frozen=True)
class Encoder:
    chat: ChatFormat
    purpose: Purpose
    max_tokens: int
    max_replies: int | None = None
    side: Side = "left"  # where a sequence that is too long is cut
    scores: bool = False  # a classifier reads the template's text as it is, with no stop token added

    def __call__(self, record: Record, cut: Counter[str], notes: Counter[str] | None = None) -> list[Any]:
        """Returns `Prompt`s for rl, `Tokens` for sft and `Ranking`s for rm."""
        return self.finish(record, self.chat.encode(self.drafts(record)), cut, Counter() if notes is None else notes)

    def drafts(self, record: Record) -> list[Draft]:
        if self.purpose == "rl":
            return [self.chat.draft_prompt(record)]
        if self.purpose == "sft":
            return [self.chat.draft_document(record.opening) if record.plain else self.chat.draft(record)]
        last_only = replace(record, context=len(record.messages))
        return [
            self.chat.draft(last_only.answered(as_reply(reply) | {"weight": 1}), not record.plain, not self.scores)
            for reply in record.replies[: self.max_replies]
        ]

    def finish(self, record: Record, encoded: Sequence[Encoded], cut: Counter[str], notes: Counter[str]) -> list[Any]:
        examples: list[Any]
        if self.purpose == "sft" and record.plain:
            ids, size = encoded[0].ids, self.max_tokens
            # Pieces overlap by one token, so that every token but the first is predicted once.
            examples = [Tokens.of(ids[at : at + 1], ids[at + 1 : at + size]) for at in range(0, len(ids) - 1, size - 1)]
        else:
            examples = [sequence.tokens(self.max_tokens, self.side) for sequence in encoded]
        if self.purpose == "rl":
            if not len(examples[0]):
                raise LeftOut("no tokens")
            examples = [Prompt(examples[0].ids.tolist(), record)]
        elif self.purpose == "rm":
            if not all(len(tokens.targets) or self.scores for tokens in examples):
                raise LeftOut("the reply does not fit")
            if len(examples) < len(record.replies):
                cut["more replies than rm.max_replies"] += 1
            examples = [Ranking(examples, [len(as_reply(r)["content"]) for r in record.replies[: len(examples)]])]
        elif not any(len(example.targets) for example in examples):
            raise LeftOut("no tokens to learn from")
        if not (self.purpose == "sft" and record.plain) and any(len(e.ids) > self.max_tokens for e in encoded):
            cut[f"{'start' if self.side == 'left' else 'end'} removed to fit {self.max_tokens} tokens"] += 1
        notes.update({note for sequence in encoded for note in sequence.draft.notes})
        return examples
