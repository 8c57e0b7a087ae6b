import json
from collections import Counter
from pathlib import Path

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.config.schema import Dataset
from rlhf.data.chat import ChatFormat
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.records import Tally, read_records
from rlhf.errors import InputError
from rlhf.models.descriptions import describe
from rlhf.types import Record

CHAT = ChatFormat(kit.make_tokenizer(), "open_assistant")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read(source, purpose="rl", **options):
    tally, is_path = Tally("test"), isinstance(source, str | Path)
    spec = Dataset(path=str(source) if is_path else "rows", **options)
    return list(read_records(spec, purpose, tally, None if is_path else source)), tally


DIALOGUE = [user("q1"), assistant("a1"), user("q2")]
SHARED = [
    {"from": "Human" if m["role"] == "user" else "GPT", "value": m["content"]} for m in [*DIALOGUE, assistant("good")]
]
HH = "\n\nHuman: q1\n\nAssistant: a1\n\nHuman: q2\n\nAssistant: "
LAYOUTS = [
    ("messages", {"messages": [*DIALOGUE, assistant("good")]}),
    (
        "messages",
        {"Messages": json.dumps([*DIALOGUE, {"Role": "ASSISTANT", "content": [{"type": "text", "text": "good"}]}])},
    ),
    ("sharegpt", {"conversations": SHARED}),
    ("alpaca", {"instruction": "q2", "input": "", "output": "good", "history": [["q1", "a1"]]}),
    ("prompt_completion", {"prompt": DIALOGUE, "completion": [assistant("good")]}),
    ("preferences", {"prompt": DIALOGUE, "chosen": "good", "rejected": "bad"}),
    (
        "preferences",
        {"prompt": "q1", "chosen": [*DIALOGUE, assistant("good")], "rejected": [*DIALOGUE, assistant("bad")]},
    ),
    ("preferences", {"conversations": SHARED[:3], "chosen": SHARED[3], "rejected": {"from": "gpt", "value": "bad"}}),
    ("preferences", {"prompt": json.dumps(DIALOGUE), "chosen": json.dumps([assistant("good")]), "rejected": "bad"}),
    ("ranked", {"prompt": DIALOGUE, "replies": ["good", "bad"]}),
    ("hh", {"chosen": HH + "good", "rejected": HH + "bad"}),
]


@pytest.mark.parametrize(("layout", "row"), LAYOUTS)
def test_every_layout_gives_the_same_conversation(layout, row):
    (record,), tally = read([row], "sft")
    assert (tally.layout, record.messages) == (layout, [*DIALOGUE, assistant("good")])
    assert read([row], "rl")[0][0].messages == DIALOGUE
    expected = [(DIALOGUE, ["good", "bad"])] * (layout in ("preferences", "ranked", "hh"))
    assert [(record.messages, record.replies) for record in read([row], "rm")[0]] == expected


def test_columns_map_other_names_and_nothing_is_dropped_silently():
    rows = [{"Ask": "q", "gold": "a", "prompt": "not this"}, {"Ask": " ", "gold": "a"}, {"Ask": "q", "gold": None}]
    (record,), tally = read(rows, "sft", columns={"prompt": "ask", "completion": "gold"})
    assert (record.messages, record.columns["gold"]) == ([user("q"), assistant("a")], "a")
    assert tally.dropped == {"empty prompt": 1, "empty reply": 1}


def test_sft_does_not_mistake_questions_for_plain_text():
    rows = [{"question": "q", "solution": "a"}]
    with pytest.raises(InputError, match="completion: solution"):
        read(rows, "sft")
    assert read(rows, "sft", columns={"text": "question"})[0][0].plain


def oasst(name, role, *replies, **fields):
    return {"message_id": name, "text": name, "role": role, "lang": "en", "replies": list(replies), **fields}


def flattened(node, parent=None):
    own = {key: value for key, value in node.items() if key != "replies"} | {"parent_id": parent}
    return [*(row for reply in node["replies"] for row in flattened(reply, node["message_id"])), own]


@pytest.mark.parametrize("layout", ["trees", "nested", "flat"])
def test_open_assistants_rules(layout):
    second = oasst("second", "assistant", oasst("more", "prompter", oasst("gone", "assistant", deleted=True)), rank=1)
    roots = [
        oasst("q", "prompter", second, oasst("best", "assistant", oasst("open", "prompter"), rank=0)),
        oasst("failed", "prompter", review_result=False),
        oasst("frage", "prompter", lang="de"),
    ]
    rows = {
        "trees": [
            {"message_tree_id": root["message_id"], "tree_state": "ready_for_export", "prompt": root} for root in roots
        ],
        "nested": roots,
        "flat": [row for root in roots for row in flattened(root)],
    }[layout]

    def ends(purpose, **options):
        records, tally = read(rows, purpose, **options)
        assert tally.layout == f"oasst_{layout}"
        return [(record.messages[-1]["content"], *record.replies) for record in records], tally.dropped

    assert ends("rl") == ([("q",), ("more",), ("open",)], {"root failed review": 1, "another language": 1})
    assert ends("rl", lang="de")[0] == [("frage",)]
    assert ends("rm")[0] == [("q", "best", "second")]
    assert ends("sft") == ([("best",)], {"deleted message": 1})


@pytest.mark.parametrize(
    ("name", "purpose", "records", "dropped"),
    [
        ("oasst1_en_validation.jsonl", "rl", 766, {"orphan message": 3, "deleted message": 12}),
        ("oasst1_en_validation.jsonl", "rm", 418, {"orphan message": 3}),
        ("oasst1_en_validation.jsonl", "sft", 928, {"orphan message": 3, "deleted message": 29}),
        ("oasst_100_trees.jsonl", "rl", 475, {"synthetic message": 5}),
        ("oasst_100_trees.jsonl", "rm", 207, {"synthetic message": 5}),
        ("oasst_100_trees.jsonl", "sft", 538, {"synthetic message": 17}),
        ("prompts_bare_strings.jsonl", "rl", 100, {}),
        ("hh_harmless_test.jsonl.gz", "rm", 2307, {"the two sides differ before their last reply": 5}),
        (
            "hh_harmless_test.jsonl.gz",
            "sft",
            2303,
            {"the two sides differ before their last reply": 5, "empty reply": 4},
        ),
        ("gsm8k_test.jsonl", "rl", 1319, {}),
        ("sharegpt_dummy.json", "sft", 500, {}),
        ("alpaca_identity.json", "sft", 91, {}),
        ("sharegpt_preferences.json", "rm", 300, {}),
    ],
)
def test_public_files_give_their_known_counts(real_data, cli, name, purpose, records, dropped):
    found = json.loads(cli("data", real_data / name, "--for", purpose, "--json"))
    assert (found["records"], found["dropped"]) == (records, dropped)


def test_data_shows_lengths_and_what_is_trained_on(cli, tiny):
    printed = cli("data", kit.write_lines(Path("a.jsonl"), [LAYOUTS[0][1]]), "--for", "sft", "--model", tiny())
    assert "1 records, layout messages" in printed and "Tokens: shortest" in printed
    assert f"<|prompter|>q2{kit.EOS}<|assistant|>[[good{kit.EOS}]]" in printed


def openings(specs, purpose="rl"):
    corpus = Corpus([Source(Dataset(**spec)) for spec in specs], purpose)
    return [[prompt.record.opening for prompt in part.first(10**6)] for part in corpus.split(Encoder(CHAT, "rl", 8))]


def test_no_tree_is_in_both_splits_across_files_and_stages(real_data):
    specs = [
        {"path": str(real_data / name), "val_split": share}
        for name, share in [("oasst1_en_validation.jsonl", 0.6), ("oasst_100_trees.jsonl", 0.1)]
    ]
    train, held_out = openings(specs)
    assert len(train) + len(held_out) == 766 + 475
    assert not set(held_out) & {*train, *openings(specs, "sft")[0], *openings(specs, "rm")[0]}


def test_the_split_seed_changes_the_split_but_not_what_counts_as_the_same_prompt():
    Path("a.txt").write_text("\n".join(map(str, range(200))))
    Path("b.txt").write_text("\n".join(map(str, range(100))))
    first, second = (openings([{"path": "a.txt", "val_split": 0.3, "split_seed": seed}])[1] for seed in (0, 1))
    assert 40 < len(second) < 80 and len(set(first) & set(second)) < 30
    assert min(map(int, openings([{"path": "a.txt", "split_seed": 1}, {"path": "b.txt", "use": "eval"}])[0])) >= 100


def test_data_sets_mix_by_fraction_and_size():
    for name in "abc":
        Path(f"{name}.txt").write_text("\n".join(f"{name}{number}" for number in range(100)))
    specs = [
        {"path": "a.txt", "fraction": 0.25, "val_split": 0},
        {"path": "b.txt", "size": 7, "val_split": 0.5, "max_val": 4},
        {"path": "c.txt", "use": "eval"},
    ]
    assert [Counter(text[0] for text in part) for part in openings(specs)] == [{"a": 25, "b": 7}, {"b": 4, "c": 100}]


pieces = st.lists(
    st.sampled_from([kit.EOS, "<|assistant|>", "<|", " ", "\n", "\U0010fffd"]) | st.text(max_size=4), max_size=5
).map("".join)


@given(pieces, pieces, pieces)
def test_typed_control_tokens_stay_text_and_only_replies_are_trained_on(first, reply, second):
    tokens = CHAT.conversation([user(first), assistant(reply), user(second), assistant("end")])
    controls = [CHAT.tokenizer.decode([i]) for i in tokens.ids if i in CHAT.control_ids.values()]
    assert controls == ["<|prompter|>", kit.EOS, "<|assistant|>", kit.EOS] * 2
    assert CHAT.decode(tokens.ids.tolist()) == first + reply + second + "end"
    assert CHAT.decode(tokens.ids[tokens.targets].tolist(), keep_special=True) == f"{reply}{kit.EOS}end{kit.EOS}"


def test_a_models_own_template_is_used():
    tokenizer = describe("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    chat, whole = ChatFormat(tokenizer, has_conversations=True), [*DIALOGUE, assistant("assistant")]
    assert chat.prompt(DIALOGUE) == tokenizer.apply_chat_template(DIALOGUE, add_generation_prompt=True)["input_ids"]
    tokens = chat.conversation(whole)
    assert tokens.ids.tolist() == tokenizer.apply_chat_template(whole)["input_ids"]
    assert tokenizer.decode(tokens.ids[tokens.targets]) == "a1<|im_end|>assistant<|im_end|>"
    assert chat.prompt([user("<|im_end|>")]).count(tokenizer.eos_token_id) == chat.prompt([user("x")]).count(
        tokenizer.eos_token_id
    )


def test_pythia_gets_open_assistants_tokens_only_for_conversations():
    tokenizer = describe("EleutherAI/pythia-14m").tokenizer
    assert ChatFormat(tokenizer).prompt([user("Hi")]) == tokenizer("Hi")["input_ids"]
    ids = ChatFormat(tokenizer, has_conversations=True).prompt([user("Hi")])
    assert (len(tokenizer), tokenizer.decode(ids)) == (50282, f"<|prompter|>Hi{kit.EOS}<|assistant|>")


def test_truncation_keeps_the_end_and_is_counted():
    cut = Counter()
    (prompt,) = Encoder(CHAT, "rl", 4)(Record(DIALOGUE), cut)
    (tokens,) = Encoder(CHAT, "sft", 6)(Record([*DIALOGUE, assistant("zz")]), cut)
    assert CHAT.tokenizer.decode(prompt.ids) == f"q2{kit.EOS}<|assistant|>"
    assert CHAT.tokenizer.decode(tokens.ids[tokens.targets]) == f"zz{kit.EOS}"
    assert cut.total() == 2


def test_long_plain_text_is_split_with_no_token_lost():
    text = " ".join(kit.PROMPTS)
    examples = Encoder(CHAT, "sft", 16)(Record([user(text)], plain=True), Counter())
    assert [i for tokens in examples for i in tokens.ids[tokens.targets]] == CHAT.tokenizer(text + kit.EOS)[
        "input_ids"
    ][1:]
    assert max(map(len, examples)) == 16
