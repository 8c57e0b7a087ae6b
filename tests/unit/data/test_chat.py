import functools
import re
from collections import Counter

import kit
import numpy as np
import pytest
import templates
from conversations import CHAT, DIALOGUE, assistant, system, user
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.config.schema import Dataset
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.parsing.records import Tally, read_records
from rlhf.data.templates.chat import ChatFormat
from rlhf.types import Record

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "000"}}]


@functools.cache
def chat_of(shape):
    return ChatFormat(templates.tokenizer(shape))


def encoded(rows, shape="plain turns", purpose="sft", limit=999, side="left", chat=None):
    """The text of each sequence with [[what is trained]], and the tally."""
    chat = chat or chat_of(shape)
    corpus = Corpus([Source(Dataset(path="rows", use="train"), rows)], purpose)
    examples = corpus.split(Encoder(chat, purpose, limit, side=side))[0].first(99)
    texts = [
        "".join(
            ("[[{}]]" if index in getattr(tokens, "targets", ()) else "{}").format(chat.tokenizer.decode(token))
            for index, token in enumerate(tokens.ids)
        ).replace("]][[", "")
        for example in examples
        for tokens in getattr(example, "replies", [example])
    ]
    return texts, corpus.tallies[0]


@st.composite
def conversations(draw):
    """Others write only the digits 0 to 4, and the assistant 5 to 9, so that each token shows whose it is."""

    def text(digits):
        return (
            draw(st.sampled_from(["", " ", "\n"]))
            + draw(st.text(digits + " é", max_size=3))
            + digits[0]
            + draw(st.sampled_from(["", "\n"]))
        )

    def reply(**fields):
        form = draw(st.sampled_from(["none", "field", "inline"]))
        inline = f"<think>{text('56')}</think>" * (form == "inline")
        return assistant(
            inline + text("789"), **fields, **({"reasoning_content": text("56")} if form == "field" else {})
        )

    messages = [system(text("01"))] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(text("123")))
        for _ in range(draw(st.integers(0, 2))):
            call = {"type": "function", "function": {"name": "tide", "arguments": {"port": text("9")}}}
            messages += [reply(tool_calls=[call]), {"role": "tool", "content": text("4")}]
        messages.append(reply())
    return messages


@pytest.mark.parametrize("shape", templates.SHAPES)
@settings(max_examples=25)
@given(conversations())
def test_exactly_the_replies_are_trained_under_every_template(shape, messages):
    chat = chat_of(shape)
    (tokens,) = Encoder(chat, "sft", 9999)(Record(messages, tools=TOOLS), Counter())
    expected = chat.tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=False)
    assert tokens.ids.tolist() == expected + chat.tokenizer("<|human|>")["input_ids"][1:] * (shape == "no turn end")
    trained, rest = (
        chat.tokenizer.decode(ids) for ids in (tokens.ids[tokens.targets], np.delete(tokens.ids, tokens.targets))
    )
    assert not re.search(r"[0-4]|user|tool|system|assistant|\[/?Q", trained) and not re.search("[5-9]|CALL", rest)
    answers = [m["content"].rpartition("</think>")[2].strip() for m in messages if m["role"] == "assistant"]
    assert re.search(".*".join(map(re.escape, answers)), trained, re.DOTALL)
    turns = np.split(tokens.targets, np.flatnonzero(np.diff(tokens.targets) > 1) + 1)
    assert len(turns) == len(answers) and all(tokens.ids[turn[-1]] in chat.control_ids.values() for turn in turns)
    assert tokens.ids[tokens.targets[-1]] in chat.turn_end_ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("purpose", ["rl", "sft"])
@settings(max_examples=25)
@given(conversations(), st.integers(1, 200))
def test_truncation_keeps_the_system_message_and_whole_frames(side, purpose, messages, excess):
    rows = [{"messages": [system("Be brief."), *(m for m in messages if m["role"] != "system")]}]
    (record,) = read_records(Dataset(path="rows"), purpose, Tally("rows"), rows)
    whole = len(Encoder(chat_of("plain turns"), purpose, 9999)(record, Counter())[0])
    texts, tally = encoded(rows, purpose=purpose, limit=max(2, whole - excess), side=side)
    assert tally.cut.total() + tally.dropped.total() == 1
    for text in texts:
        turn = r"<\|open\|>(user|assistant|tool)\n[^|]*<\|close\|>\n"
        frame = rf"<\|open\|>system\nBe brief.<\|close\|>\n({turn})+" + r"<\|open\|>assistant\n" * (purpose == "rl")
        assert re.fullmatch(frame, text.replace("[[", "").replace("]]", ""))


def test_what_truncation_removes():
    rows = [{"messages": [system("s"), user("first"), assistant("one"), user("second"), assistant("two")]}]
    start, reply = "<|open|>system\ns<|close|>\n<|open|>user\n", "<|close|>\n<|open|>assistant\n"
    assert encoded(rows, limit=60)[0] == [f"{start}second{reply}[[two<|close|>]]\n"]
    assert encoded(rows, limit=39)[0] == [f"{start}cond{reply}[[two<|close|>]]\n"]
    assert encoded(rows, limit=39, side="right")[0] == [f"{start}first{reply}[[on]]<|close|>\n"]
    assert encoded(rows, purpose="rl", limit=33)[0] == [f"{start}ond{reply}"]
    assert "leave no room in 30 tokens" in str(encoded(rows, purpose="rl", limit=30)[1])


@pytest.mark.parametrize(
    ("shape", "eos", "ends"),
    [
        ("plain turns", "<|eod|>", ["<|close|>"]),
        ("two closing tokens", "<|close|>", ["<|close|>"]),
        ("closes its reasoning like a turn", "<|eod|>", ["<|done|>"]),
        ("no turn end", "<|eod|>", ["<|human|>", "<|result|>"]),
    ],
)
def test_the_tokens_that_end_a_turn(shape, eos, ends):
    chat = ChatFormat(templates.tokenizer(shape, eos))
    assert chat.tokenizer.convert_ids_to_tokens(chat.turn_end_ids) == ends


def test_a_template_of_words_alone_gets_an_eos():
    words = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    words += "{{ 'assistant: ' if add_generation_prompt }}"
    assert encoded([{"messages": [*DIALOGUE, assistant("a2")]}], words)[0] == [
        "user: q1\n\nassistant: [[a1]]\n\nuser: q2\n\nassistant: [[a2\n\n<|close|>]]"
    ]


def trained(rows, *arguments, **options):
    return [re.findall(r"\[\[(.*?)]]", text, re.DOTALL) for text in encoded(rows, *arguments, **options)[0]]


@pytest.mark.parametrize("shape", ["plain turns", "own marks"])
def test_masked_turns_and_the_prompts_turns_are_not_trained(shape):
    masked = {"messages": [user("q1"), assistant("a1", weight=0), user("q2"), assistant("a2", weight=1)]}
    assert trained([masked], shape) == trained([{"prompt": DIALOGUE, "completion": "a2"}], shape) == [["a2<|close|>"]]
    pair = {"chosen": [*DIALOGUE, assistant("good")], "rejected": [*DIALOGUE, assistant("bad")]}
    assert trained([pair], shape, "rm") == [["good<|close|>"], ["bad<|close|>"]]


def test_replies_with_no_question_before_them():
    rows = [{"messages": [assistant("hello"), user("q"), assistant("assistant"), assistant("more")]}]
    assert trained(rows) == [["hello<|close|>", "assistant<|close|>", "more<|close|>"]]


def test_a_prefill_ends_the_prompt_and_is_not_trained():
    row = {"prompt": [user("q"), assistant("Step one:")]}
    assert encoded([row], purpose="rl")[0][0].endswith("<|open|>assistant\nStep one:")
    assert encoded([row | {"completion": " add"}])[0][0].endswith("Step one:[[ add<|close|>]]\n")
    assert trained([row | {"chosen": " add", "rejected": " no"}], purpose="rm") == [[" add<|close|>"], [" no<|close|>"]]


def test_tools_and_options_reach_the_template(caplog):
    shape = "keeps the last reasoning"
    (text,), _ = encoded(
        [{"prompt": "q", "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}], shape, "rl"
    )
    assert "tide" in text and text.endswith("<think></think>")
    chat = ChatFormat(templates.tokenizer(shape), template_options={"enable_thinking": False, "thinkng": 1})
    assert trained([{"prompt": "q", "completion": "a"}], chat=chat) == [["a<|close|>"]]
    assert "template_options.thinkng` has no effect" in caplog.text and "enable_thinking" not in caplog.text


SIMPLE = "{% for m in messages if m.role != 'tool' %}<|open|>{{ m.content }}<|close|>{% endfor %}"
SIMPLE += "{{ '<|open|>' if add_generation_prompt }}"
CALL = assistant("", tool_calls=[{"name": "tide"}])


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        (
            "{{ raise_exception('no systems') if messages[0].role == 'system' }}" + SIMPLE,
            [system("s"), user("q"), assistant("a")],
            "refuses it: no systems",
        ),
        (SIMPLE, [user("q"), CALL], "does not render tool calls"),
        (SIMPLE, [user("q"), {"role": "tool", "content": "q"}, assistant("a")], "does not render tool messages"),
        (
            SIMPLE.replace("m.content", "m.content if m.content | length < 3"),
            [user("q"), assistant("long")],
            "the reply",
        ),
        (
            "{{ messages[0].content | length if messages | length > 2 }}" + SIMPLE,
            [*DIALOGUE, assistant("a")],
            "told apart",
        ),
    ],
)
def test_a_record_that_cannot_be_verified_is_left_out_and_counted(template, messages, reason):
    texts, tally = encoded([{"messages": messages}, {"messages": [user("?"), assistant("ok")]}], template)
    assert texts == ["<|open|>?<|close|><|open|>[[ok<|close|>]]"]
    ((found, count),) = tally.dropped.items()
    assert reason in found and count == tally.records == 1


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"messages": [user("q"), assistant("a", reasoning="why")]}, "format would drop their reasoning"),
        ({"messages": [user("q"), assistant("a", reasoning="why"), user("r"), assistant("b")]}, "is not trained"),
        ({"messages": [user("q"), assistant("a")], "tools": TOOLS}, "format would drop their tools"),
        ({"text": "<|open|>q<|close|>"}, "chat_format: raw"),
    ],
)
def test_the_user_is_told_what_the_template_passes_over(row, note, caplog):
    encoded([row], SIMPLE)[1].report()
    assert note in caplog.text


def test_raw_text_keeps_its_one_start_token():
    chat = ChatFormat(templates.tokenizer(), "raw")
    assert {chat.tokenizer.decode(chat.document(text)) for text in ("a", "<|go|>a<|close|>")} == {"<|go|>a<|close|>"}


def test_added_tokens_are_tokens_in_messages_and_text_to_rewards():
    chat = ChatFormat(templates.tokenizer(), added_tokens=["<ans>"])
    tokens = chat.encode([chat.draft(Record([user("q"), assistant("<ans>7")]))])[0].tokens(10**6)
    assert (
        tokens.ids[tokens.targets].tolist() == chat.tokenizer("<ans>7<|close|>", add_special_tokens=False)["input_ids"]
    )
    assert len(tokens.targets) == 3 and chat.decode(tokens.ids[tokens.targets].tolist()) == "<ans>7"


pieces = st.lists(
    st.sampled_from([kit.EOS, "<|assistant|>", "<|", " ", "\n", "\U0010fffd"]) | st.text(max_size=4), max_size=5
).map("".join)


@given(pieces, pieces, pieces)
def test_typed_control_tokens_stay_text_and_only_replies_are_trained_on(first, reply, second):
    record = Record([user(first), assistant(reply), user(second), assistant("end")])
    tokens = CHAT.encode([CHAT.draft(record)])[0].tokens(10**6)
    controls = [CHAT.tokenizer.decode([i]) for i in tokens.ids if i in CHAT.control_ids.values()]
    assert controls == ["<|prompter|>", kit.EOS, "<|assistant|>", kit.EOS] * 2
    assert CHAT.decode(tokens.ids.tolist()) == first + reply + second + "end"
    assert CHAT.decode(tokens.ids[tokens.targets].tolist(), keep_special=True) == f"{reply}{kit.EOS}end{kit.EOS}"
