from collections import Counter

import kit
import pytest
from conversations import CHAT, DIALOGUE, assistant, user

from rlhf.data.encoding import Encoder
from rlhf.data.parsing.records import Tally
from rlhf.data.readers.cells import LeftOut
from rlhf.types import Record


def test_truncation_keeps_the_end_and_is_counted():
    cut = Counter()
    (prompt,) = Encoder(CHAT, "rl", 6)(Record(DIALOGUE), cut)
    (tokens,) = Encoder(CHAT, "sft", 8)(Record([*DIALOGUE, assistant("zz")]), cut)
    assert CHAT.tokenizer.decode(prompt.ids) == f"<|prompter|>q2{kit.EOS}<|assistant|>"
    assert CHAT.tokenizer.decode(tokens.ids[tokens.targets]) == f"zz{kit.EOS}"
    assert cut.total() == 2


def test_long_plain_text_is_split_with_no_token_lost():
    text = " ".join(kit.PROMPTS)
    examples = Encoder(CHAT, "sft", 16)(Record([user(text)], plain=True), Counter())
    assert [i for tokens in examples for i in tokens.ids[tokens.targets]] == CHAT.tokenizer(text + kit.EOS)[
        "input_ids"
    ][1:]
    assert max(map(len, examples)) == 16


def test_batches_give_what_single_records_give(monkeypatch):
    monkeypatch.setattr("rlhf.data.encoding._BATCH_CHARACTERS", 300)
    records = [Record([user(prompt + kit.EOS * (n % 5 == 0)), assistant("a")]) for n, prompt in enumerate(kit.PROMPTS)]
    refused = Record([user("q"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": {}}}])])
    encoder, tally, cut, notes = Encoder(CHAT, "sft", 24), Tally("rows"), Counter(), Counter()
    together = encoder.encode_all((record, tally) for record in [*records[:9], refused, *records[9:]])
    alone = [tokens for record in records for tokens in encoder(record, cut, notes)]
    assert [(list(t.ids), list(t.targets)) for t, _ in together] == [(list(t.ids), list(t.targets)) for t in alone]
    assert (tally.cut, tally.notes, tally.dropped.total()) == (cut, notes, 1) and cut and notes


@pytest.mark.parametrize("limit", range(11, 60, 3))
def test_ranked_replies_keep_the_same_prompt_when_it_is_cut(limit):
    record = Record([*DIALOGUE, assistant("a2"), user("z" * 20)], ["zz", "z" * 14])
    ((short, long),) = (ranking.replies for ranking in Encoder(CHAT, "rm", limit)(record, Counter()))
    prompts = [CHAT.tokenizer.decode(tokens.ids).rpartition("<|assistant|>")[0] for tokens in (short, long)]
    assert prompts[0] == prompts[1] and len(long) <= limit
    assert CHAT.tokenizer.decode(short.ids[short.targets]) == f"zz{kit.EOS}"


def test_replies_that_differ_only_past_the_limit_are_left_out():
    with pytest.raises(LeftOut, match="the same in the tokens that are kept"):
        Encoder(CHAT, "rm", 16, side="right")(Record([user("q")], ["z" * 30 + "a", "z" * 30 + "b"]), Counter())
