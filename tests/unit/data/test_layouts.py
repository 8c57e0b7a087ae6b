"""Columns and shapes that public data sets have."""

import json
from pathlib import Path

import kit
import pytest
import templates
from conversations import assistant, read, user

from rlhf.config.schema import Dataset
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError

CALL = {"type": "function", "function": {"name": "clock", "arguments": {}}}


def shown(rows, purpose, shape="plain turns"):
    """Each sequence's text, and the part of it that is trained."""
    chat = ChatFormat(templates.tokenizer(shape))
    corpus = Corpus([Source(Dataset(path=kit.write_lines(Path("rows.jsonl"), rows), use="train"))], purpose)
    (example,) = corpus.split(Encoder(chat, purpose, 1000))[0]
    if purpose == "rl":
        return chat.decode(example.ids, keep_special=True)
    return [chat.decode(tokens.ids[tokens.targets].tolist()) for tokens in getattr(example, "replies", [example])]


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"context": "Ann is 3."}, "Ann is 3.\n\nWho?"),
        ({"passage": ["One.", "Two."]}, "One.\n\nTwo.\n\nWho?"),
        ({"options": ["A) Ann", "B) Bo"]}, "Who?\n\nA) Ann\nB) Bo"),
        ({"choices": ["Ann", 2]}, "Who?\n\nA. Ann\nB. 2"),
        ({"choices": '["Ann", "Bo"]'}, "Who?\n\nA. Ann\nB. Bo"),
        ({"choices": {"text": ["Ann", "Bo"], "label": ["1", "2"]}}, "Who?\n\n1. Ann\n2. Bo"),
        ({"options": {"A": "Ann", "B": "Bo", "C": None}}, "Who?\n\nA. Ann\nB. Bo"),
        ({"options": [{"key": "A", "value": "Ann"}, {"key": "B", "value": "Bo"}]}, "Who?\n\nA. Ann\nB. Bo"),
        ({"options": ["W", "o"]}, "Who?\n\nA. W\nB. o"),  # in the question only by chance
        ({"options": {"strict": True}, "context": None, "history": []}, "Who?"),
        ({"question": "Who? (A) Ann (B) Bo", "options": ["Ann", "Bo"]}, "Who? (A) Ann (B) Bo"),
    ],
)
def test_what_belongs_to_a_question_is_in_its_prompt(columns, prompt):
    (record,), _ = read([{"question": "Who?", "answer": "A"} | columns])
    assert record.messages == [user(prompt)]


@pytest.mark.parametrize("history", [[["2 + 3?", "5"]], [user("2 + 3?"), assistant("5")]])
def test_a_history_becomes_earlier_turns(history):
    (record,), _ = read([{"query": "Doubled?", "response": "10", "history": history}], "sft")
    assert record.messages == [user("2 + 3?"), assistant("5"), user("Doubled?"), assistant("10")]


@pytest.mark.parametrize(
    "row",
    [{"messages": [user("Who?")], "context": "Ann."}, {"prompt": "Who?", "context": {"title": ["Ann"]}}],
)
def test_a_part_with_no_clear_place_is_refused_until_it_is_settled(row):
    with pytest.raises(InputError, match=r"`columns: {context: null}`"):
        read([row])
    (record,), _ = read([row], columns={"context": None})
    assert record.messages == [user("Who?")] and record.columns["context"] == row["context"]


@pytest.mark.parametrize(
    ("replies", "labels", "kept"),
    [
        (["no", "yes", "No, it is not."], [0, 1, 0], 3),
        (["no", "yes"], [False, True], 2),
        (["ham", "spam", "ham", "spam", "spam"], [0, 1, 0, 1, 1], 5),
        (["Go away.", "Gladly.", "No."], [False, True, False], 1),
    ],
)
def test_a_label_that_is_a_class_removes_no_reply(replies, labels, kept):
    rows = [{"prompt": f"q{n}", "completion": r, "label": label} for n, (r, label) in enumerate(zip(replies, labels))]  # noqa: B905
    assert len(read(rows, "sft")[0]) == kept


def test_a_label_that_could_be_either_is_refused_until_it_is_settled():
    rows = [{"prompt": "q", "completion": "Go away.", "label": 0}, {"prompt": "q", "completion": "Gladly.", "label": 1}]
    with pytest.raises(InputError, match=r"label: null.*label: label"):
        read(rows, "sft")
    assert [len(read(rows, "sft", columns={"label": name})[0]) for name in (None, "label")] == [2, 1]


def test_a_folder_whose_names_leave_a_doubt_is_refused():
    Path("set").mkdir()
    for name in ("train", "cars"):
        kit.write_lines(Path(f"set/{name}.jsonl"), [name])
    with pytest.raises(InputError, match=r"cars.jsonl says nothing. Set `split: train`"):
        read("set")


def test_a_video_is_left_out_and_a_containers_name_is_no_image():
    media = [{"images": ["a.png"]}, {"image": "a.JPG"}, {"image": {"bytes": "x", "path": None}}, {"videos": ["v"]}]
    records, tally = read([{"prompt": "q"} | each for each in (*media, {"images": []}, {"image": "python:3.11"})])
    assert [len(record.images) for record in records] == [1, 1, 1, 0, 0]
    assert tally.dropped == {"audio or video": 1}


def test_a_flat_tool_schema_is_nested():
    flat = {"name": "clock", "parameters": {}}
    (record,), _ = read([{"prompt": "q", "tools": [{"type": "function"} | flat, flat]}])
    assert record.tools == [{"type": "function", "function": flat}] * 2


@pytest.mark.parametrize("value", [False, "false"])
def test_a_column_switches_thinking_off(value):
    assert shown([{"prompt": "q", "enable_thinking": value}], "rl", "keeps the last reasoning").endswith("</think>")


@pytest.mark.parametrize("key", ["step_loss_mask", "loss_weight", "loss_scale", "loss_mask"])
def test_a_turn_is_masked_under_other_names(key):
    turns = [user("Fruit?"), assistant("Granite") | {key: 0}, user("Again."), assistant("Plum") | {key: 1}]
    assert shown([{"messages": turns}], "sft") == ["Plum"]


@pytest.mark.parametrize(
    "part",
    [{"type": "tool_call", "value": json.dumps(CALL["function"])}, {"type": "tool_use", "name": "clock", "input": {}}],
)
def test_a_call_that_is_a_typed_part_is_trained(part):
    turns = [user("Time?"), assistant([{"type": "reasoning", "value": "Hm."}, part])]
    assert shown([{"messages": turns}], "sft") == [f"<think>Hm.</think>CALL {json.dumps(CALL['function'])}"]


def test_a_side_of_several_turns_trains_its_own_and_not_the_results():
    chosen = [assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "09:30"}, assistant("Half nine.")]
    sides = shown([{"prompt": [user("Time?")], "chosen": chosen, "rejected": [assistant("Noon.")]}], "rm")
    assert sides == [f"CALL {json.dumps(CALL['function'])}Half nine.", "Noon."]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Fruit?"), assistant("Plum")], "rejected_response": "Granite"},
        {"query": "Fruit?", "response": "Plum", "rejected_response": "Granite"},
        {"chosen": [user("Fruit?"), assistant("Plum")], "rejected": "Granite"},
        {
            f"{side}_messages": [user("Fruit?"), assistant(r)]
            for side, r in (("chosen", "Plum"), ("rejected", "Granite"))
        },
    ],
)
def test_the_sides_of_a_pair_have_other_names_too(row):
    (record,), tally = read(kit.write_lines(Path("a.jsonl"), [row]), "rm")
    assert (record.messages, record.replies, tally.dropped) == ([user("Fruit?")], ["Plum", "Granite"], {})


def test_a_problems_solution_is_its_reply():
    row = {"problem": "6 x 7?", "solution": "It is 42.", "answer": "42"}
    assert read([row], "sft")[0][0].messages == [user("6 x 7?"), assistant("It is 42.")]
    assert read([row])[0][0].columns["answer"] == "42"


def test_with_no_model_named_a_call_is_still_shown(cli):
    turns = [user("Time?"), assistant("") | {"tool_calls": [CALL]}]
    printed = cli("data", kit.write_lines(Path("a.jsonl"), [{"messages": turns}]), "--for", "sft")
    assert "1 records" in printed and '[[[call] {"name": "clock"' in printed


def test_options_that_have_no_place_in_the_prompt_are_refused():
    listed = {"messages": [user("Who?"), assistant("A) Ann or B) Bo")], "options": ["Ann", "Bo"]}
    for row in (listed, {"question": "Who?", "options": [{"name": "Ann"}, {"name": "Bo"}]}):
        with pytest.raises(InputError, match=r"columns: \{options: null\}"):
            read([row])


@pytest.mark.parametrize("first", [0, 1])
def test_an_answer_that_counts_the_options_becomes_their_letter(first):
    rows = [{"question": f"Which {n}?", "choices": ["w", "x", "y"], "Answer": n + first} for n in range(3)]
    assert [record.columns["Answer"] for record in read(rows, "rl")[0]] == list("ABC")
    assert [record.messages[-1]["content"] for record in read(rows, "sft")[0]] == list("ABC")
    with pytest.raises(InputError, match="from 0 or from 1"):
        read(rows[1:2])


def test_an_answer_stays_a_number_where_it_is_an_option_or_the_question_has_the_options():
    for row in ({"question": "1 + 1?", "choices": [4, 2, 3]}, {"question": "0) w 1) x 2) y", "choices": list("wxy")}):
        assert read([row | {"answer": 2}], "rl")[0][0].columns["answer"] == 2


@pytest.mark.parametrize("names", [("yes", "no"), ("spam", "ham")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_is_sorted_by_its_class_keeps_both(names, order):
    rows = [{"prompt": f"q{n}", "completion": names[n >= 300], "label": n < 300} for n in range(600)]
    assert len(read(rows[::order], "sft")[0]) == 600


def test_a_run_of_the_last_release_reads_what_it_read_then():
    messages = [user("q"), assistant("a") | {"loss_scale": 0.5}]
    Path("data").mkdir()
    kit.write_lines(Path("data/trains.jsonl"), [{"messages": messages, "enable_thinking": "auto"}])
    kit.write_lines(Path("data/extra.jsonl"), [{"messages": [user("other"), assistant("b")]}])
    assert [record.opening for record in Corpus([Source(Dataset(path="data"))], "sft", 1).first_records(9)] == ["q"]
    assert len(read([{"messages": messages}], "rl")[0]) == 1  # RL reads no weights
    with pytest.raises(InputError, match=r"weight is 0\.5"):
        read([{"messages": messages}], "sft")
