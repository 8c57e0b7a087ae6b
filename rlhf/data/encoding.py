"""Records as the examples that each trainer takes. Whatever is cut to fit is counted."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhf.data.cells import LeftOut
from rlhf.data.chat import ChatFormat
from rlhf.types import Message, Prompt, Purpose, Ranking, Record, Tokens


@dataclass(frozen=True)
class Encoder:
    chat: ChatFormat
    purpose: Purpose
    max_tokens: int
    max_replies: int | None = None
    side: str = "left"  # where a sequence that is too long is cut

    def __call__(self, record: Record, cut: Counter[str]) -> list[Any]:
        """Returns `Prompt`s for rl, `Tokens` for sft and `Ranking`s for rm."""
        if self.purpose == "rl":
            ids = self.chat.prompt(record.messages)
            if not ids:
                raise LeftOut("no tokens")
            self._count([len(ids)], cut)
            return [Prompt(self._fit(Tokens.of(ids)).ids.tolist(), record)]
        if self.purpose == "rm":
            return [self._ranking(record, cut)]
        if record.plain:
            ids = self.chat.document(record.opening)
            # Pieces overlap by one token, so that every token but the first is predicted once.
            pieces = [ids[start : start + self.max_tokens] for start in range(0, len(ids) - 1, self.max_tokens - 1)]
            examples = [Tokens.of(piece[:1], piece[1:]) for piece in pieces]
        else:
            whole = self.chat.conversation(record.messages)
            self._count([len(whole)], cut)
            examples = [self._fit(whole)]
        if not any(len(example.targets) for example in examples):
            raise LeftOut("no tokens to learn from")
        return examples

    def _ranking(self, record: Record, cut: Counter[str]) -> Ranking:
        replies = record.replies[: self.max_replies]
        if len(replies) < len(record.replies):
            cut["more replies than rm.max_replies"] += 1
        sequences = [
            self.chat.conversation([*record.messages, Message(role="assistant", content=reply)], not record.plain)
            for reply in replies
        ]
        self._count([len(sequence) for sequence in sequences], cut)
        return Ranking([_last_turn(self._fit(sequence)) for sequence in sequences], [len(reply) for reply in replies])

    def _fit(self, tokens: Tokens) -> Tokens:
        if self.side == "right":
            return Tokens(tokens.ids[: self.max_tokens], tokens.targets[tokens.targets < self.max_tokens])
        ids = self.chat.keep_end(tokens.ids.tolist(), self.max_tokens)
        targets = tokens.targets - (len(tokens) - len(ids))
        return Tokens(np.array(ids, np.int32), targets[targets > 0])

    def _count(self, lengths: list[int], cut: Counter[str]) -> None:
        if max(lengths) > self.max_tokens:
            cut[f"{'start' if self.side == 'left' else 'end'} removed to fit {self.max_tokens} tokens"] += 1


def _last_turn(tokens: Tokens) -> Tokens:
    """Only the last reply is being ranked."""
    if not len(tokens.targets):
        raise LeftOut("the reply does not fit")
    gaps = np.flatnonzero(np.diff(tokens.targets) > 1)
    return Tokens(tokens.ids, tokens.targets[gaps[-1] + 1 :]) if len(gaps) else tokens
