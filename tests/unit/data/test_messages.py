import pyarrow.parquet
import pytest
from conversations import assistant, read, user

from rlhf.errors import InputError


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
