"""What the endpoint answers to the real OpenAI client, and which ids it trains."""

import asyncio
import json
import os
import socket
import time
from urllib.parse import urlsplit

import aiohttp
import openai
import pytest
import templates
from agent_kit import ADD, CALL, CHATS, HI, ask, play, post, succeed, trained_texts

THINKS = "keeps the last reasoning"
FLAT_ADD = {"type": "function", **ADD["function"]}


def client_for(base_url, api_key):
    # The client checks each response against its own types.
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True)


@pytest.mark.parametrize("shape", templates.SHAPES)
def test_a_tool_loop_is_one_segment_of_the_sampled_ids(shape):
    script = [opening + text for text in (CALL, "Five.") for opening in ["</think>" * ("opens the" in shape)]]

    def agent(base_url, api_key, model, messages):
        create = client_for(base_url, api_key).chat.completions.create
        first = create(model=model, messages=messages, tools=[ADD], temperature=0).choices[0]
        (call,) = first.message.tool_calls
        assert first.finish_reason == "tool_calls" and json.loads(call.function.arguments) == {"a": 2, "b": 3}
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "5<|close|>"}]
        return float(create(model="gpt-4o", messages=messages, tools=[ADD]).choices[0].message.content == "Five.")

    transcript = succeed(agent, script, shape=shape)
    assert trained_texts(transcript, shape) == ["".join(script)]
    assert [message["role"] for message in transcript.sample.messages] == ["user", "assistant", "tool", "assistant"]
    assert transcript.sample.turns.agent_reward == {"score": 1} and transcript.sample.finished
    assert "5<|close|>" in CHATS[shape].decode(transcript.turns[1].prompt)  # it stayed text


def test_chat_streams_reasoning_text_calls_and_usage():
    def agent(base_url, api_key):
        options = {"tools": [ADD], "stream_options": {"include_usage": True}, "n": 2}
        chunks = list(
            client_for(base_url, api_key).chat.completions.create(model="m", messages=HI, stream=True, **options)
        )
        first, second = (chunk.choices[0].delta for chunk in chunks[:4:2])
        assert (first.reasoning_content, first.content, first.tool_calls[0].function.name) == ("Hm.", "So:", "add")
        assert [chunk.choices[0].finish_reason for chunk in chunks[:4]] == [None, "tool_calls", None, "stop"]
        assert second.content == "No." and chunks[-1].usage.completion_tokens == len(script[0] + script[1]) + 2

    script = [f"<think>Hm.</think>So:{CALL}", "No."]
    assert trained_texts(succeed(agent, script, shape=THINKS)) == script


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_the_responses_api(streams, by_id):
    def agent(base_url, api_key):
        def create(**fields):
            responses = client_for(base_url, api_key).responses
            if not streams:
                return responses.create(model="m", instructions="Be brief.", tools=[FLAT_ADD], **fields)
            with responses.stream(model="m", instructions="Be brief.", tools=[FLAT_ADD], **fields) as stream:
                deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
                assert "".join(deltas) == stream.get_final_response().output_text
                return stream.get_final_response()

        first = create(input="Hi")
        thought, _, call = first.output
        assert (thought.content[0].text, first.output_text, call.name) == ("Hm.", "So:", "add")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
        history = {"previous_response_id": first.id, "input": [result]}
        second = create(**history if by_id else {"input": [*HI, *first.output, result]})
        assert (second.output_text, second.status) == ("Five.", "completed")

    script = [f"<think>Hm.</think>So:{CALL}", "Five."]
    assert trained_texts(succeed(agent, script, shape=THINKS)) == ["".join(script)]


@pytest.mark.parametrize(
    ("change", "segments"),
    [
        (lambda reply: {"role": "assistant", "content": [{"type": "text", "text": "Yes.\n"}]}, 1),
        (lambda reply: {"role": "assistant", "content": "<think>Hm.</think>Yes."}, 1),
        (lambda reply: reply | {"content": "No."}, 2),
        (lambda reply: reply | {"reasoning_content": "Other."}, 2),
    ],
)
def test_only_a_real_edit_of_the_reply_starts_a_segment(change, segments):
    def agent(base_url, api_key):
        ask(base_url, api_key, [*HI, change(ask(base_url, api_key)), *HI])

    transcript = succeed(agent, ["<think>Hm.</think>Yes.", "Bye."], shape=THINKS)
    assert len(transcript.segments) == segments and len(transcript.sample.turns.earlier) == segments - 1


def test_a_sub_agent_is_a_segment_and_the_main_conversation_goes_on():
    def agent(base_url, api_key):
        plan = ask(base_url, api_key)
        found = ask(base_url, api_key, [{"role": "user", "content": "Look it up."}])
        ask(base_url, api_key, [*HI, plan, {"role": "user", "content": found["content"]}])

    transcript = succeed(agent, ["Plan.", "Found.", "Done."])
    assert trained_texts(transcript) == ["Found.", "Plan.Done."]
    assert [message["content"] for message in transcript.sample.messages] == ["Hi", "Plan.", "Found.", "Done."]
    assert [message["content"] for message in transcript.sample.turns.earlier[0]] == ["Look it up.", "Found."]


@pytest.mark.parametrize("shape", ["plain turns", "system in the last question"])
@pytest.mark.parametrize("change", ["tools", "system"])
def test_the_policy_sees_new_tools_and_a_late_system_message_or_the_request_is_refused(shape, change):
    def agent(base_url, api_key):
        added = [{"role": "system", "content": "Hurry."}] if change == "system" else []
        body = {"messages": [*HI, ask(base_url, api_key), *added, *HI], "tools": [] if added else [ADD]}
        return post(base_url, api_key, body)[0]

    transcript = succeed(agent, shape=shape)
    if (shape, change) == ("system in the last question", "system"):
        assert transcript.sample.turns.agent_reward == {"score": 400}
    else:
        assert {"tools": "Adds.", "system": "Hurry."}[change] in CHATS[shape].decode(transcript.turns[1].prompt)


def test_a_reply_as_short_as_the_agent_asked_for_is_not_cut():
    sample = succeed(lambda base_url, api_key: ask(base_url, api_key, max_tokens=1) and None).sample
    assert (sample.output, sample.finished, sample.turns.ending) == ("H", True, "answered")


def test_a_request_may_stop_sooner():
    def agent(base_url, api_key):
        create = client_for(base_url, api_key).chat.completions.create
        fields = [{"stop": "lo"}, {"max_tokens": 2}, {"max_completion_tokens": 100}]
        choices = [create(model="m", messages=HI, **each).choices[0] for each in fields]
        found = [(choice.message.content, choice.finish_reason) for choice in choices]
        assert found == [("Hel", "stop"), ("He", "length"), ("Hello ", "length")]

    transcript = succeed(agent, lambda text: "Hello there.", max_new_tokens=6)
    assert trained_texts(transcript) == ["Hello", "He", "Hello "] and transcript.sample.turns.ending == "max_new_tokens"


@pytest.mark.parametrize("shape", ["plain turns", "opens the reasoning and drops it"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_required_call_is_begun_for_the_policy_and_that_part_is_not_trained(choice, shape):
    whole = 'CALL {"name": "add", "arguments": {"a": 2, "b": 3}}'

    def agent(base_url, api_key):
        reply = ask(base_url, api_key, tools=[ADD], tool_choice=choice)
        assert reply["tool_calls"][0]["function"]["name"] == "add" and not reply["content"]

    transcript = succeed(agent, lambda text: whole[len(text) - text.rindex("CALL") :], shape=shape)
    assert trained_texts(transcript) == [whole.partition('"name": "' if choice == "required" else '"add"')[2]]


@pytest.mark.parametrize(
    ("fields", "said", "calls"),
    [
        ({}, CALL * 2, 2),
        ({"parallel_tool_calls": False}, CALL * 2, 1),
        ({"tool_choice": "none"}, CALL, 0),
        ({}, CALL[:-1], 0),
        ({}, CALL.replace('"b"', '"c"'), 1),
        ({"tools": [FLAT_ADD | {"strict": True}]}, CALL.replace('"b"', '"c"'), 0),
        ({"tools": [FLAT_ADD | {"strict": True}]}, CALL, 1),
    ],
)
def test_a_reply_has_only_the_calls_that_the_request_allows(fields, said, calls):
    def agent(base_url, api_key):
        reply = ask(base_url, api_key, **{"tools": [ADD]} | fields)
        assert len(reply.get("tool_calls", [])) == calls and (calls or reply["content"] == said)

    assert trained_texts(succeed(agent, [said])) == [said]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
CHAT_REFUSALS = [
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
    ({"guided_regex": "a+"}, "guided_regex"),
    ({"logprobs": True}, "logprobs"),
    ({"enable_thinking": False}, "enable_thinking"),
    ({"logit_bias": {"1": 5}}, "logit_bias"),
    ({"functions": [ADD["function"]]}, "functions"),
    ({"reasoning_effort": "low"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"tools": [{"type": "web_search"}]}, "tools"),
    ({"tools": [{"type": "function", "function": {"name": "f", "parameters": 3}}]}, "tools"),
    ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": 3}}}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"max_tokens": 0}, "max_tokens"),
    *(({"messages": bad}, "messages") for bad in ([], "Hi", IMAGE, [{"role": "robot", "content": ""}], [{}])),
    ({"messages": [{"role": "tool", "content": "5"}]}, "messages"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, None),
]
RESPONSES_REFUSALS = [
    ({"text": {"format": {"type": "json_schema"}}}, "text"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"input": [{"type": "computer_call"}]}, "input"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "messages"),
    ({"truncation": "auto"}, "truncation"),
    ({"background": True}, "background"),
]


def test_what_cannot_be_honoured_is_refused_in_openais_form():
    def agent(base_url, api_key):
        cases = [({"messages": HI} | fields, "/chat/completions", param) for fields, param in CHAT_REFUSALS]
        cases += [({"input": "Hi"} | fields, "/responses", param) for fields, param in RESPONSES_REFUSALS]
        for body, path, param in [*cases, (b"{", "/responses", None), (b"[]", "/chat/completions", None)]:
            status, result = post(base_url, api_key, body, path)
            assert (status, result["error"]["param"], result["error"]["type"]) == (400, param, "invalid_request_error")
        status, result = post(base_url, api_key, {}, "/embeddings")
        assert status == 404 and "chat/completions" in result["error"]["message"]
        ask(base_url, api_key, logprobs=False, response_format={"type": "text"}, user="me", tools=[], seed=1)

    assert len(succeed(agent).turns) == 1


@pytest.mark.parametrize("limit", ["max_episode_tokens", "max_turns"])
def test_an_agent_that_talks_on_is_refused_at_the_limits(limit):
    def agent(base_url, api_key, messages):
        create = client_for(base_url, api_key).chat.completions.create
        with pytest.raises(openai.BadRequestError) as caught:
            for _ in range(20):
                messages += [create(model="m", messages=messages).choices[0].message, *HI]
        assert caught.value.code == ("max_turns" if limit == "max_turns" else "context_length_exceeded")
        assert limit == "max_turns" or "maximum context length is 100 tokens" in str(caught.value)
        return 0

    limits = {"max_turns": 3} if limit == "max_turns" else {"max_episode_tokens": 100, "max_prompt_tokens": 50}
    transcript = succeed(agent, **limits)
    assert (transcript.sample.turns.ending, transcript.sample.finished, len(transcript.turns)) == (limit, False, 3)


def test_a_key_works_only_during_its_rollout_and_the_endpoint_only_during_the_run():
    seen = []

    def agent(base_url, api_key):
        assert [model.id for model in client_for(base_url, api_key).models.list()] == ["policy"]
        for key in ["", "sk-other", *(key for _, key in seen)]:
            with pytest.raises(openai.AuthenticationError, match="Incorrect API key"):
                client_for(base_url, key or "x").models.list()
            assert post(base_url, key, {"messages": HI})[0] == 401
        seen.append((base_url, api_key))
        ask(base_url, api_key)

    assert [transcript.sample.failure for transcript in play(agent, count=2, max_environments=1)] == ["", ""]
    address = urlsplit(seen[0][0])
    assert seen[0][1] != seen[1][1] and address.hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))


def test_a_proxy_in_the_environment_gets_no_request(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        monkeypatch.setattr(os, "environ", variables | {"http_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}"})

        def agent(base_url, api_key):
            client_for(base_url, api_key).chat.completions.create(model="m", messages=HI, timeout=5)

        assert trained_texts(succeed(agent)) == ["Hello."]


def test_a_slow_sampler_uses_up_neither_the_clients_nor_the_agents_time(monkeypatch):
    monkeypatch.setattr("rlhf.rollout.agents.endpoint._KEEP_ALIVE_SECONDS", 0.05)

    def agent(base_url, api_key):
        client_for(base_url, api_key).chat.completions.create(model="m", messages=HI, timeout=0.7)

    assert trained_texts(succeed(agent, lambda text: time.sleep(1.2) or "Late.", agent_timeout=1)) == ["Late."]


def test_the_endpoint_holds_a_thousand_open_requests():
    async def agent(base_url, api_key):
        connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {api_key}"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            response = await session.post(f"{base_url}/chat/completions", json={"messages": HI})
            return float((await response.json())["choices"][0]["message"]["content"] == "Hello.")

    # In lockstep, the sampler starts only once every rollout has a request open.
    transcripts = play(agent, count=1000, values={"train": {"deterministic": True}})
    assert play.sampler.batches == [1000]
    assert all(each.sample.turns.agent_reward == {"score": 1} for each in transcripts)


def test_a_reply_that_nobody_waits_for_does_not_hold_up_the_batch():
    async def agent(base_url, api_key):
        await asyncio.to_thread(ask, base_url, api_key)
        asyncio.get_running_loop().run_in_executor(None, post, base_url, api_key, {"messages": HI})
        await asyncio.sleep(0.05)

    script = iter([0, 0.3])
    assert trained_texts(succeed(agent, lambda text: time.sleep(next(script)) or "Hello.")) == ["Hello."]
