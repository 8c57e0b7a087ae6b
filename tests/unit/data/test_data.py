import json
from collections import Counter
from pathlib import Path

import kit
import pyarrow.parquet
import pytest

from rlhf.config.schema import Dataset
from rlhf.data.chat import ChatFormat
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.records import Tally, read_records
from rlhf.errors import InputError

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


@pytest.mark.parametrize(
    "turns",
    [
        [assistant(None) | {"tool_calls": [{"function": {"name": "tide", "arguments": '{"port": "Hull"}'}}]}],
        [{"role": "assistant", "function_call": {"name": "tide", "arguments": {"port": "Hull"}}}],
        [{"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Hull"}}'}],
        [assistant(""), {"role": "tool_call", "content": '[{"name": "tide", "arguments": {"port": "Hull"}}]'}],
    ],
)
@pytest.mark.parametrize(
    "result", [{"role": "tool", "content": {"at": 6}}, {"from": "observation", "value": '{"at": 6}'}]
)
def test_tool_calls_in_every_form(turns, result):
    row = {"messages": [user("q"), *turns, result, assistant("a")], "tools": '[{"name": "tide"}]'}
    (record,), _ = read([row], "sft")
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
    assert record.messages[1:3] == [assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": '{"at": 6}'}]
    assert record.tools == [{"type": "function", "function": {"name": "tide"}}]


def test_arrows_nulls_are_not_arguments():
    def row(**arguments):
        return {"messages": [user("q"), assistant("") | {"tool_calls": [{"name": "f", "arguments": arguments}]}]}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row(a=1), row(b=2)]), "a.parquet")
    for source, expected in (("a.parquet", [{"a": 1}, {"b": 2}]), ([row(a=None)], [{"a": None}])):
        assert [r.messages[1]["tool_calls"][0]["function"]["arguments"] for r in read(source, "sft")[0]] == expected


@pytest.mark.parametrize(
    "reply",
    [
        *(assistant("a") | {key: "why"} for key in ("reasoning_content", "reasoning", "thinking")),
        assistant([{"type": "thinking", "thinking": "why"}, {"type": "text", "value": "a"}]),
        assistant([{"type": "reasoning", "text": "why"}, {"type": "output_text", "text": "a"}]),
    ],
)
def test_reasoning_in_every_form(reply):
    expected = assistant("a") | {"reasoning_content": "why"}
    assert read([{"messages": [user("q"), reply]}], "sft")[0][0].messages[1] == expected
    assert read([{"prompt": "q", "chosen": [reply], "rejected": "a"}], "rm")[0][0].replies == [expected, "a"]


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (assistant([{"type": "text", "body": "a"}]), "part of a message has no `text`"),
        (assistant("a") | {"weight": 0.5}, "weight is 0.5"),
        (assistant("a") | {"tool_calls": [{"arguments": {}}]}, "a tool call needs a `name`"),
    ],
)
def test_a_malformed_message_is_refused(message, error):
    with pytest.raises(InputError, match=error):
        read([{"messages": [user("q"), message]}], "sft")


def test_a_false_label_is_not_trained_but_a_class_of_zero_is():
    rows = [{"prompt": "q", "completion": "a", "label": label} for label in (False, "FALSE", 0, True, 1)]
    assert read(rows, "sft")[1].dropped == {"`label` is false": 3} and len(read(rows, "rl")[0]) == 5
    assert len(read([{"text": "dull", "label": 0}, {"text": "dire", "label": False}], "sft")[0]) == 2


def test_messages_as_pandas_writes_them_to_csv():
    row = {"chosen": repr([user("q"), assistant("it's")]), "rejected": repr([user("q"), assistant("no")])}
    assert read([row], "rm")[0][0].replies == ["it's", "no"]
    with pytest.raises(InputError, match="Save the data as JSONL"):
        read([{"prompt": f"[{user('q')}\n {assistant('a')}]"}])
    assert read([{"prompt": '{"value": 3}'}])[0][0].opening == '{"value": 3}'


def test_a_column_like_a_prompt_is_used_or_warned_of():
    (record,), tally = read([{"system_prompt": "s", "question": "q", "response": "a"}], "sft")
    assert [message["content"] for message in record.messages] == ["s", "q", "a"] and not tally.notes
    assert read([{"input": "q", "chosen": "a", "rejected": "b"}], "rm")[0][0].messages == [user("q")]
    rows = [{"prompt": "Translate", "input": "hello", "output": "salut"}]
    (note,) = read(rows, "sft")[1].notes
    assert "`columns: {instruction: prompt, input: input}`" in note
    (record,), tally = read(rows, "sft", columns={"instruction": "prompt", "input": "input"})
    assert record.opening == "Translate\n\nhello" and not tally.notes


def test_alpacas_list_of_outputs_is_a_ranking():
    rows = [{"instruction": "q", "output": ["good", "bad"]}]
    assert read(rows, "rm")[0][0].replies == ["good", "bad"]
    assert read(rows, "sft")[0][0].messages == [user("q"), assistant("good")]


def test_a_dotted_name_reaches_into_a_record():
    rows = [{"prompt": "q", "grader": {"truth": ["7"]}}, {"prompt": "q", "grader": '{"Truth": ["7"]}'}]
    assert [record.columns["answer"] for record in read(rows, columns={"answer": "grader.truth.0"})[0]] == ["7", "7"]
    with pytest.raises(InputError, match=r"Did you mean `grader\.truth`"):
        read(rows, columns={"answer": "grader.trut"})


def test_a_data_sets_system_message_goes_where_there_is_none():
    rows = [{"prompt": "q"}, {"prompt": [{"role": "system", "content": "own"}, user("q")]}]
    assert [[m["content"] for m in r.messages] for r in read(rows, system="ours")[0]] == [["ours", "q"], ["own", "q"]]


def test_escape_codes_in_a_column_name_do_not_reach_the_terminal(cli, tiny):
    printed = cli("data", kit.write_lines(Path("a.jsonl"), [{"prompt": "q", "\x1b[2Jx": 1}]), "--model", tiny())
    assert "[2Jx" in printed and "\x1b" not in printed
