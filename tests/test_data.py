import csv
import gzip
import io
import json
import re
import tracemalloc
from collections import Counter
from pathlib import Path

import datasets
import kit
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.config.schema import Dataset
from rlhf.data import json_rows
from rlhf.data.chat import ChatFormat
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.records import Tally, read_records
from rlhf.errors import InputError
from rlhf.models.descriptions import describe
from rlhf.types import Record

TEXTS = ["007", "NA", "null", 'a "quoted", café; two\nlines', " padded ", "1.50"]
CHAT = ChatFormat(kit.make_tokenizer(), "open_assistant")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def read(source, purpose="rl", **options):
    tally, is_path = Tally("test"), isinstance(source, str | Path)
    spec = Dataset(path=str(source) if is_path else "rows", **options)
    return list(read_records(spec, purpose, tally, None if is_path else source)), tally


def table(delimiter, header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *zip(TEXTS, reversed(TEXTS), strict=True)]
    )
    return text.getvalue()


ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(TEXTS, reversed(TEXTS), strict=True)]
FILES = {
    "a.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "a.csv": table(","),
    "A.CSV": "My prompts;\n\n" + table(";", (" Prompt", "ANSWER ")) + ";\n\n",
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "Prompt\n" + table(","),
    "a.tsv": table("\t"),
}
SAVINGS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(name, saving, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    path = Path(name + ".gz" * (saving == "gzip"))
    path.write_bytes(SAVINGS[saving](FILES[name]))
    records, tally = read(path)
    assert [(record.opening, *record.columns.values()) for record in records] == [tuple(row.values()) for row in ROWS]
    assert not tally.dropped


def test_parquet_text_folders_and_saved_data_sets():
    Path("folder").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "folder/train-0.parquet")
    Path("folder/test.txt").write_text("007\r\n\r\nNA\r\n")
    datasets.DatasetDict({"train": datasets.Dataset.from_list(ROWS)}).save_to_disk("saved")
    for source in ("folder", "folder/train-0.parquet", "saved"):
        assert [record.opening for record in read(source)[0]] == TEXTS
    assert [record.opening for record in read("folder", split="test")[0]] == ["007", "NA"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"ok"\n\n{"prompt": "x",}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.json", b'[\n"ok",\n"also"', "a.json, line 3: expected `,` or `]`"),
        ("a.jsonl", b'{"prompt": "x", "prompt": "y"}', "line 1: the key `prompt` is given twice"),
        ("a.jsonl", b'{"prompt": "x"}\n{"promt": "y"}', "line 2: `prompt` is missing"),
        ("a.jsonl", b'{"prompt": {"a": 1}}', "`prompt` should be text"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "half a character"),
        ("a.jsonl", b'["q", "a"]\n["q", "a"]', "line 1: a bare list is not a record"),
        ("a.csv", b'"prompt" ,"answer"\nq,a', "broken quoting in the header"),
        ("a.jsonl", b'{"body": "x"}', "no known layout has the fields ['body']"),
        ("a.jsonl", b'{"messages": [{"role": "usr", "content": "x"}]}', "unknown role 'usr'. Did you mean `user`?"),
        ("a.jsonl", b'{"prompt": "x", "a": ' + b"[" * 300 + b"]" * 300 + b"}", "deeper than the limit of 200"),
        ("a.jsonl", b'{"a": ' * 100_000, "deeper than the limit of 200"),
        ("a.jsonl", b'"' + b"x" * 17_000_000, "over the limit of 16,000,000"),
        ("a.txt", b"x" * 17_000_000, "over the limit of 16,000,000"),
        ("a.txt", "é\nb\n".encode() + b"\xe9", "line 3: holds bytes that are not valid utf-8"),
        ("a.csv", b"prompt\nfine\none, two\n", "a.csv, line 3: 2 cells under a header of 1"),
        ("a.csv", b'prompt,answer\n"open,1\nnext,2\n', "line 2: broken quoting"),
        ("a.csv", b"prompt,Prompt\na,b\n", "`prompt` appears twice"),
        ("a.csv", b"What is it?,4\n", "no header with a known column"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "damaged or cut short"),
        ("a.parquet", b"nothing", "not a readable Parquet file"),
        ("a.xlsx", b"PK", "unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read(name)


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


def test_a_prompt_that_looks_like_a_header_is_a_prompt():
    Path("a.csv").write_text("prompt\nHello\nMake a table: Input | Output\n")
    assert len(read("a.csv")[0]) == 2


def test_a_folders_readme_is_not_data(caplog):
    Path("README.txt").write_text("About")
    kit.write_lines(Path("prompts.jsonl"), ["q"])
    assert [record.opening for record in read(Path())[0]] == ["q"] and "not README.txt" in caplog.text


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


def test_a_file_does_not_have_to_fit_in_memory():
    Path("large.json").write_text(json.dumps([{"prompt": f"{number} " + "word " * 2000} for number in range(3000)]))
    tracemalloc.start()
    corpus = Corpus([Source(Dataset(path="large.json"))], "rl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.tallies[0].records == 3000 and peak < Path("large.json").stat().st_size / 5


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
