"""Work and memory follow the size of the input, and input past a limit is refused by that limit's name."""

import gzip
import json
import random
from pathlib import Path

import kit
import pytest
import templates
import transformers
from conversations import assistant, read, system, user

from rlhf.data.readers import json_rows
from rlhf.data.readers.rows import MAX_MESSAGES
from rlhf.data.templates import long_texts, rendering
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.template import Template
from rlhf.errors import InputError
from rlhf.types import Record

NUMBERED = (
    "{% for m in messages %}<|open|>{{ m.role }} {{ loop.index }}\n{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant {{ messages | length + 1 }}\n{% endif %}"
)


def conversation(exchanges):
    seeds, messages = random.Random(0), [system("Be brief.")]
    for index in range(exchanges):
        messages.append(user(f"q{index}"))
        for _ in range(seeds.choice([0, 0, 1, 2])):
            call = {"type": "function", "function": {"name": "f", "arguments": {}}}
            results = [{"role": "tool", "content": "r"}] * (count := seeds.choice([1, 2]))
            messages += [assistant("So.", tool_calls=[call] * count), *results]
        messages.append(assistant(f"<think>t</think>a{index}"))
    return Record(messages)


@pytest.mark.parametrize("shape", [*templates.SHAPES, NUMBERED], ids=[*templates.SHAPES, "numbers its turns"])
def test_a_long_conversation_trains_what_rendering_each_whole_prefix_would(shape, monkeypatch):
    chat, record = ChatFormat(templates.tokenizer(shape)), conversation(20)
    if shape == NUMBERED:
        record = Record([m for m in record.messages if m["role"] != "tool" and "tool_calls" not in m])
    ours = chat.draft(record)
    monkeypatch.setattr(rendering, "_RECENT_MESSAGES", 10**6)
    right = chat.draft(record)
    assert (ours.text, ours.trained, ours.notes) == (right.text, right.trained, right.notes) and len(ours.trained) >= 20


@pytest.mark.parametrize("shape", ["plain turns", "own marks", "keeps the last reasoning", "no turn end"])
def test_the_messages_that_are_rendered_grow_with_the_turns_and_not_their_square(shape, monkeypatch):
    chat, render, counts = ChatFormat(templates.tokenizer(shape)), Template.render_with_spans, []

    def counted(template, messages, *rest, **options):
        counts[-1] += len(messages)
        return render(template, messages, *rest, **options)

    monkeypatch.setattr(Template, "render_with_spans", counted)
    for exchanges in (20, 200):
        counts.append(0)
        chat.draft(conversation(exchanges))
    assert counts[1] < 13 * counts[0]


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        (None, "plain"),
        (None, "open_assistant"),
        *kit.long(("HuggingFaceTB/SmolLM2-135M-Instruct", "template"), ("google/flan-t5-small", "plain")),
        *kit.long(("EleutherAI/pythia-14m", "plain"), ("FacebookAI/xlm-roberta-base", "plain")),
    ],
)
@pytest.mark.parametrize("typed_control", ["", kit.EOS])
def test_a_long_text_gets_the_same_tokens_from_windows_that_are_far_shorter(name, choice, typed_control, monkeypatch):
    chat = ChatFormat(transformers.AutoTokenizer.from_pretrained(name) if name else kit.make_tokenizer(), choice)
    seeds = random.Random(0)
    pieces = [*kit.PROMPTS, " ", "\n\n", "你好", "🙂", "é", "1234567" * 30, "a" * 700, " " * 300, typed_control]
    record = Record([user("".join(seeds.choices(pieces, k=1500))), assistant("".join(seeds.choices(pieces, k=300)))])
    draft, sizes, windows = chat.draft(record), [], long_texts.encode_in_windows
    (right,) = chat.encode([draft])

    def noted(text, encode):
        return windows(text, lambda window: sizes.append(len(window)) or encode(window))

    for target, value in {"chat.WINDOW": 4000, "long_texts.WINDOW": 4000, "long_texts._OVERLAP": 256}.items():
        monkeypatch.setattr(f"rlhf.data.templates.{target}", value)
    monkeypatch.setattr("rlhf.data.templates.chat.encode_in_windows", noted)
    (ours,) = chat.encode([draft])
    assert ours.ids == right.ids and max(sizes) < len(draft.text) / 2
    assert [ours.end_of(i) for i in range(len(ours.ids))] == [right.end_of(i) for i in range(len(right.ids))]


def test_too_many_messages_are_refused_by_the_limits_name():
    transcript = "\n\nHuman: a\n\nAssistant: b" * (MAX_MESSAGES // 2 + 2)
    for row in ({"messages": [user("a")] * (MAX_MESSAGES + 1)}, {"chosen": transcript, "rejected": transcript + "c"}):
        with pytest.raises(InputError, match=r"row 1: .* over the limit of 50,000"):
            read([row], "rm" if "chosen" in row else "sft")


def test_a_record_that_is_given_in_python_has_the_limit_of_a_files():
    with pytest.raises(InputError, match="limit of 16,000,000 characters"):
        read([{"prompt": "a" * 16_000_001}])


def test_a_table_in_one_object_is_measured_before_it_is_parsed(monkeypatch):
    text = json.dumps({"data": [{"prompt": "hi there"}] * 15_000})
    Path("big.json.gz").write_bytes(gzip.compress(text.encode()))
    Path("cut.json").write_text(text[:-9])
    monkeypatch.setattr(json_rows, "MAX_RECORD_CHARACTERS", 1000)
    assert len(read("big.json.gz")[0]) == 15_000
    with pytest.raises(InputError, match="not valid JSON"):
        read("cut.json")
    parsed, unique = [], json_rows._unique_keys
    monkeypatch.setattr(json_rows, "_unique_keys", lambda pairs: parsed.append(1) or unique(pairs))
    monkeypatch.setattr(json_rows, "MAX_BYTES", 10**5)
    with pytest.raises(InputError, match=r"over the limit of \d+ MB .* JSONL"):
        read("big.json.gz")
    assert not parsed
