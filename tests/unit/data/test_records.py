import json

import pytest
from conversations import DIALOGUE, assistant, read, user

from rlhf.errors import InputError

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
    rows = [{"question": "q", "working": "a"}]
    with pytest.raises(InputError, match="completion: working"):
        read(rows, "sft")
    assert read(rows, "sft", columns={"text": "question"})[0][0].plain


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


def test_a_column_like_a_prompt_is_used_or_refused():
    (record,), tally = read([{"system_prompt": "s", "question": "q", "response": "a"}], "sft")
    assert [message["content"] for message in record.messages] == ["s", "q", "a"] and not tally.notes
    assert read([{"input": "q", "chosen": "a", "rejected": "b"}], "rm")[0][0].messages == [user("q")]
    rows = [{"prompt": "Translate", "input": "hello", "output": "salut"}]
    with pytest.raises(InputError, match=r"`columns: {instruction: prompt, input: input}`.*`columns: {input: null}`"):
        read(rows, "sft")
    (record,), _ = read(rows, columns={"input": None})
    assert (record.opening, record.columns["input"]) == ("Translate", "hello")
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


def test_a_question_is_never_trained_in_place_of_its_answer():
    rows = [{"question": "q", "answer": value} for value in (True, ["Paris"], {"age": 3})] + [{"question": "q"}]
    records, tally = read(rows, "sft")
    assert [record.messages for record in records] == [[user("q"), assistant("true")]]
    assert list(tally.dropped.values()) == [2, 1] and "a dotted name in `columns`" in str(tally)


@pytest.mark.parametrize(
    "reply", ['[{"name": "Ann", "age": 3}]', '{"from": "Paris", "to": "Rome"}', '{"role": "CEO", "name": "Ann"}']
)
def test_a_reply_in_json_is_not_taken_for_messages(reply):
    assert read([{"prompt": "q", "completion": reply}], "sft")[0][0].messages[-1] == assistant(reply)
    assert read([{"prompt": "q", "answer": json.loads(reply)}], "rl")[0][0].columns == {"answer": json.loads(reply)}


def test_a_conversations_last_reply_may_have_its_own_column():
    assert read([{"messages": DIALOGUE, "completion": "a2"}], "sft")[0][0].messages == [*DIALOGUE, assistant("a2")]


def test_pairs_whose_prompt_has_an_unknown_name_are_refused_with_the_line_that_settles_it():
    rows = [{"id": "7", "task": "What is 0+1?", "chosen": "1", "rejected": "0"}]
    with pytest.raises(InputError, match=r"columns: \{prompt: task\}.*columns: \{prompt: null\}"):
        read(rows, "rm")
    assert read(rows, "rm", columns={"prompt": "task"})[0][0].messages == [user("What is 0+1?")]
    assert read(rows, "rm", columns={"prompt": None})[0][0].messages == []
    assert read([{"chosen": "good", "rejected": "bad"}], "rm")[0][0].replies == ["good", "bad"]


@pytest.mark.parametrize("weight", [0, 1])
def test_a_sharegpt_call_keeps_its_weight_and_its_reasoning(weight):
    call = {"from": "function_call", "value": '<think>Why.</think>{"name": "f", "arguments": {}}', "weight": weight}
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "Let me see."}, call]
    *_, last = messages = read([{"conversations": turns}], "sft")[0][0].messages
    assert (last.get("weight", 1), last["reasoning_content"], len(messages)) == (weight, "Why.", 3 - weight)
