import json

import pytest
import templates
from hypothesis import given
from hypothesis import strategies as st
from sample_environments import echo

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.call_forms import Malformed
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.tool_calls import call_parser
from rlhf.rollout.tools import schema_of
from rlhf.types import Record

EACH = "{% for key, value in f.arguments.items() %}"
TEXT = "{{ value if value is string else value | tojson }}"
FORMS = {
    "object in tags": "<call>\n{{ f | tojson }}\n</call>\n",
    "name, then object": "[CALL]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "with an id": '[CALL]{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}',
    "nested tags": "<call>\n<function={{ f.name }}>\n"
    + EACH
    + "<key={{ key }}>\n"
    + TEXT
    + "\n</key>\n{% endfor %}</call>",
    "keys and values": "<call>{{ f.name }}" + EACH + "<k>{{ key }}</k><v>" + TEXT + "</v>{% endfor %}</call>",
    "as python": "{{ '<calls>[' if loop.first else ', ' }}{{ f.name }}(" + EACH + "{{ key }}={{ value | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ']</calls>' if loop.last }}",
}
USER = {"role": "user", "content": "Hi"}


def chat_with(form):
    calls = "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + form + "{% endfor %}"
    return ChatFormat(templates.tokenizer(templates.SHAPES["plain turns"].replace(templates._CALLS, calls)))


PARSERS = {name: (chat := chat_with(form), call_parser(chat, [schema_of(echo)])) for name, form in FORMS.items()}
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.text('ab1 \n"\\,(){}=:é'),
        "seconds": st.integers() | st.booleans() | st.lists(st.floats(-9, 9), max_size=2),
    },
)


@pytest.mark.parametrize("form", FORMS)
@given(calls=st.lists(ARGUMENTS, max_size=3), content=st.sampled_from(["", "Let me see.", "<think>so</think>"]))
def test_what_a_template_writes_is_read_back(form, calls, content):
    (chat, parse), functions = PARSERS[form], [{"name": "echo", "arguments": arguments} for arguments in calls]
    reply = {"role": "assistant", "content": content or "." * (not calls)}
    reply |= {"tool_calls": [{"id": "x7", "function": function} for function in functions]} if calls else {}
    tokens = chat.encode([chat.draft(Record([USER, reply]))])[0].tokens(10**6)
    parsed = parse(tokens.ids[: tokens.targets[0]].tolist(), tokens.ids[tokens.targets].tolist())
    assert parsed.calls == functions and (not calls or parsed.content == content)


def read(form, text):
    chat, parse = PARSERS[form]
    return parse([], chat.literal(text).ids).calls


def test_blanks_do_not_matter_and_a_call_in_the_reasoning_is_none():
    call = '<call>{"name":"echo",\n "arguments":{"text":"a"}} </call>'
    assert read("object in tags", call) == [{"name": "echo", "arguments": {"text": "a"}}]
    assert read("object in tags", f"<think>{call}</think>No.") == read("object in tags", f"<think>{call}") == []


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("object in tags", "<call>echo</call>"),
        ("object in tags", '<call>{"name": "echo", "arguments": {"text": }}</call>'),
        ("object in tags", '<call>{"name": "echo", "arguments": [1]}</call>'),
        ("object in tags", '<call>{"name": "echo", "arguments": {}}</call><call>and'),
        ("name, then object", "[CALL]echo[ARGS]" + "[" * 5000),
        ("keys and values", "<call>echo<k>text</k>a</call>"),
        ("as python", '<calls>[echo("a")]</calls>'),
    ],
)
def test_a_broken_call_is_not_taken_for_an_answer(form, text):
    with pytest.raises(Malformed):
        read(form, text)


@pytest.mark.parametrize("value", ["...", "{1, 2}", "2j", "b'a'"])
def test_a_value_that_json_cannot_hold_stays_text(value):
    (call,) = read("keys and values", f"<call>echo<k>seconds</k><v>{value}</v></call>")
    assert call["arguments"] == {"seconds": value}


def test_a_form_that_does_not_read_back_is_refused():
    with pytest.raises(LeftOut, match="cannot be read off"):
        call_parser(chat_with("<call>{{ f.name }} {{ f.arguments.values() | join(' ') }}</call>"), [])


def test_a_response_template_goes_to_transformers():
    chat = chat_with(FORMS["object in tags"])
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    chat.tokenizer.response_template = {
        "start_anchor": "<|open|>assistant\n",
        "fields": {"tool_calls": calls, "content": {"close": "<|close|>", "content": "text"}},
    }
    parse, prompt = call_parser(chat, [schema_of(echo)]), chat.prompt([USER])
    function = {"name": "echo", "arguments": {"text": "a"}}
    parsed = parse(prompt, chat.literal(f"So.<do>{json.dumps(function)}</do>").ids)
    assert (parsed.content, parsed.calls) == ("So.", [function])
    with pytest.raises(Malformed):
        parse(prompt, chat.literal("<do>{oops</do>").ids)
