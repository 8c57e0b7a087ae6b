"""Reasoning and tool calls as models write them, under templates with marks of their own."""

import json

import pytest
import templates
from agent_kit import HI, ask, succeed
from conversations import assistant, user

from rlhf.data.templates.call_forms import Malformed
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.tool_calls import call_parser
from rlhf.rollout.stops import StopRules
from rlhf.rollout.tools import schema_of
from rlhf.types import Record

MARKS = (
    """<|start|> <|channel|> <|message|> <|end|> <|call|> <|constrain|> [THINK] [/THINK] <|channel> <channel|> <|"|>"""
)
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|close|>' if loop.last else '<|end|>' }}{% endif %}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
EACH = "{% for key, value in f.arguments.items() %}"
CALLS = {
    "json": "<call>\n{{ f | tojson }}\n</call>",
    "bare": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "python": "<calls>[{{ f.name }}("
    + EACH
    + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})]</calls>",
    "pairs": "<call={{ f.name }}>" + EACH + "<arg={{ key }}>\n{{ value }}\n</arg>{% endfor %}</call>",
    "gemma": "<call>call:{{ f.name }}{{ '{' }}"
    + EACH
    + """{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}"""
    "{{ ',' if not loop.last }}{% endfor %}}</call>",
}


def chat_of(template, marks=MARKS):
    tokenizer = templates.tokenizer(template)
    tokenizer.add_special_tokens({"extra_special_tokens": marks.split()}, replace_extra_special_tokens=False)
    return ChatFormat(tokenizer)


def ids_of(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


def thinks_in(opening, closing, opens=False):
    thought = f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
    return templates._turns(thought + "{{ m.content }}", opening=opening * opens)


ANALYSIS, FINAL = "<|channel|>analysis<|message|>Maybe 5.<|end|><|start|>assistant", "<|channel|>final<|message|>8"


@pytest.mark.parametrize(
    ("template", "marks", "written", "read"),
    [
        (HARMONY, MARKS, ANALYSIS + FINAL, "<think>Maybe 5.</think>8"),
        (HARMONY, MARKS, FINAL, "8"),
        (HARMONY, MARKS, "<|channel|>final <|constrain|>json<|message|>8", "8"),
        (HARMONY, MARKS, "<|channel|>analysis<|message|>Maybe 5", "<think>Maybe 5"),
        (thinks_in("[THINK]", "[/THINK]"), MARKS, "[THINK]Maybe 5.[/THINK]8", "<think>Maybe 5.</think>8"),
        (thinks_in("[THINK]", "[/THINK]", opens=True), MARKS, "Maybe 5.[/THINK]8", "Maybe 5.</think>8"),
        (thinks_in("<|a|>", "<|b|>"), "<|a|> <|b|>", "<|a|>Maybe 5.<|b|>8", "<think>Maybe 5.</think>8"),
        (
            templates._turns("{{ m.content }}"),
            "<|channel> <channel|>",
            "<|channel>thought\nMaybe 5.\n<channel|>8",
            "<think>Maybe 5.</think>8",
        ),
    ],
)
def test_a_reward_reads_reasoning_in_think_tags(template, marks, written, read):
    chat = chat_of(template, marks)
    ids = ids_of(chat, written + "<|close|>")
    assert StopRules(chat, (ids[-1],), [], 0, 999).text(chat.prompt([user("q")]), ids, "eos") == read


@pytest.mark.parametrize(
    "reply", [assistant("<think>Maybe 5.</think>8"), assistant("8") | {"reasoning_content": "Maybe 5."}]
)
def test_reasoning_in_the_data_is_trained_in_the_templates_own_marks(reply):
    chat = chat_of(HARMONY)
    tokens = chat.encode([chat.draft(Record([user("q"), reply]))])[0].tokens(10**6)
    assert chat.decode(tokens.ids[tokens.targets].tolist(), keep_special=True) == ANALYSIS + FINAL + "<|close|>"


def find(
    town: str | None = None, name: str = "", count: int = 1, stops: list[int] | None = None, more: dict | None = None
):
    """Finds trains.

    Args:
        town: Where to.
        name: Which.
        count: How many.
        stops: At which.
        more: Anything else.
    """


def chat_with(form):
    loop = "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + CALLS.get(form, "") + "{% endfor %}"
    return (
        chat_of(HARMONY) if form == "harmony" else chat_of(templates._turns().replace(templates._CALLS, loop), '<|"|>')
    )


def calls_in(form, text):
    chat = chat_with(form)
    found = call_parser(chat, [schema_of(find)])(chat.prompt([user("q")]), ids_of(chat, text)).calls
    assert all(call["name"] == "find" for call in found)
    return [call["arguments"] for call in found]


ONE = '<call>{"name": "find", "arguments": {"count": 1}}</call>'


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("json", '<call>{"arguments": {"count": 3}, "name": "find"}</call>', [{"count": 3}]),
        ("json", '<call>{"type": "function", "name": "find", "arguments": {"count": 3}}</call>', [{"count": 3}]),
        ("json", '<call>{"function": {"name": "find", "arguments": "{\\"count\\": 3}"}}</call>', [{"count": 3}]),
        ("json", f"{ONE} And also: {ONE}", [{"count": 1}] * 2),
        ("json", ONE.removesuffix("</call>"), [{"count": 1}]),
        (
            "json",
            "<call>{'name': 'find', 'arguments': {'town': None, 'name': 'a}'}}</call>",
            [{"town": None, "name": "a}"}],
        ),
        (
            "json",
            '<call>{"name": "find", "arguments": {"count": "3", "stops": ["1", 2.0], "name": 7}}</call>',
            [{"count": 3, "stops": [1, 2], "name": "7"}],
        ),
        (
            "json",
            '<call>{"name": "find", "arguments": {"count": "many", "town": "None"}}</call>',
            [{"count": "many", "town": "None"}],
        ),
        ("bare", '{"type": "function", "name": "find", "parameters": {"count": "3"}}', [{"count": 3}]),
        ("bare", 'The record is {"name": "Ann", "age": 3}.', []),
        ("bare", '{"name": "Ann"}', []),
        (
            "python",
            "<calls>[find(name='a, b', more={'x': true}), find(town=None)]</calls>",
            [{"name": "a, b", "more": {"x": True}}, {"town": None}],
        ),
        (
            "pairs",
            "<call=find><arg=town>None</arg></call> and <call=find><arg=town>\nnull\n</arg></call>",
            [{"town": None}] * 2,
        ),
        ("pairs", "<call=find><arg=name>None</arg><arg=count>3</arg></call>", [{"name": "None", "count": 3}]),
        (
            "gemma",
            '<call>call:find{more:{a:[<|"|>x, y<|"|>,1]},count:2}</call>',
            [{"more": {"a": ["x, y", 1]}, "count": 2}],
        ),
        (
            "harmony",
            ANALYSIS + '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"count":3}<|call|>',
            [{"count": 3}],
        ),
        ("harmony", " to=functions.find<|channel|>commentary json<|message|>{}<|call|>", [{}]),
        ("harmony", "<|channel|>analysis<|message|>Maybe to=functions.find<|message|>{}", []),
    ],
)
def test_calls_are_read_as_models_write_them(form, text, arguments):
    assert calls_in(form, text) == arguments


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("bare", '{"name": "find", "parameters": {"count": }}'),
        ("gemma", "<call>call:find{count:}</call>"),
        ("harmony", "<|channel|>commentary to=functions.find<|message|>three<|call|>"),
    ],
)
def test_a_broken_call_is_told_as_one(form, text):
    with pytest.raises(Malformed):
        calls_in(form, text)


@pytest.mark.parametrize("form", [*CALLS, "harmony"])
@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "find"}}])
def test_an_agents_call_is_the_templates_own_text_in_each_form_even_if_it_is_forced(form, choice):
    chat, tools = chat_with(form), [schema_of(find)]
    call = {"type": "function", "id": "call00000", "function": {"name": "find", "arguments": {"count": 2}}}
    whole = chat.template.render([*HI, assistant("") | {"tool_calls": [call]}], {"tools": tools})
    whole = whole.removesuffix("<|close|>\n").removesuffix("<|call|>")

    def agent(base_url, api_key):
        reply = ask(base_url, api_key, tools=tools, tool_choice=choice)
        assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"count": 2} and not reply["content"]
        ask(base_url, api_key, [*HI, reply, {"role": "tool", "tool_call_id": "call00000", "content": "2"}], tools=tools)

    transcript = succeed(agent, lambda prompt: whole.removeprefix(prompt) * whole.startswith(prompt), shape=chat)
    (segment,) = transcript.segments
    assert chat.decode(segment.tokens.ids.tolist(), keep_special=True).startswith(whole)


def test_an_agent_gets_reasoning_apart_from_the_answer_whatever_its_marks():
    def agent(base_url, api_key):
        reply = ask(base_url, api_key)
        assert (reply["reasoning_content"], reply["content"]) == ("Maybe 5.", "8")
        ask(base_url, api_key, [*HI, assistant("8"), *HI])

    assert len(succeed(agent, lambda prompt: ANALYSIS + FINAL, shape=chat_of(HARMONY)).segments) == 1
