"""Aligns per-token scores with the sampled tokens, even if the scorer tokenized the text differently."""

from collections.abc import Sequence

import numpy as np

from rlhf.data.templates.chat import ChatFormat
from rlhf.types import Floats


def align(scores: Floats, ids: Sequence[int], text: str, chat: ChatFormat, sees_ids: bool) -> Floats | None:
    """Returns one score per id, with the same sum, or None if `scores` fits no tokenization of the response."""
    if sees_ids and len(scores) == len(ids):
        return scores
    ends = [end for _, end in chat.literal(text).offsets]
    if len(scores) != len(ends) and len(scores) == len(ids):
        return scores
    adds_bos = [chat.tokenizer.bos_token_id] == chat.literal("", framed=True).ids[:1]
    extra = len(scores) - len(ends)
    if not 0 <= extra <= 1 + adds_bos:
        return None
    # The scorer's tokenizer may have put a start token before the text, and the scorer an EOS after it.
    leading = int(adds_bos and extra > 0)
    ends = [0] * leading + ends + [np.iinfo(np.int64).max] * (extra - leading)
    if not extra and chat.literal(text).ids == list(ids[: len(scores)]):
        return np.pad(scores, (0, len(ids) - len(scores)))
    sampled_ends = [len(chat.reply_text(ids[: count + 1]).rstrip("\ufffd")) for count in range(len(ids))]
    # A score goes to the sampled token that completes its text.
    owners = np.searchsorted(np.maximum.accumulate(sampled_ends), ends).clip(max=len(ids) - 1)
    return np.bincount(owners, scores, len(ids)).astype(np.float64)
