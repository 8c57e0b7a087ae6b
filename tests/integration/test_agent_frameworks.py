"""Agents as each framework's own manual writes them, with only the address changed. `make test-long` installs them."""

import pytest
from agent_kit import CALL, play, succeed, trained_texts

pytestmark = pytest.mark.long

ROOM = {"max_episode_tokens": 20_000}  # a token is one byte here
THINKS = "keeps the last reasoning"


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def adds_then_answers(prompt):
    return "<think>So.</think>It is 5." if "tool\n5" in prompt else f"<think>Hm.</think>{CALL}"


def check_one_segment_each(transcripts):
    for transcript in transcripts:
        assert not transcript.sample.failure, transcript.sample.failure
        assert transcript.sample.turns.agent_reward == {"score": True}
        assert trained_texts(transcript) == [f"<think>Hm.</think>{CALL}<think>So.</think>It is 5."]


@pytest.mark.parametrize("api", ["responses", "chat"])
@pytest.mark.parametrize("style", ["await", "stream", "plain"])
def test_openai_agents(api, style):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    def settings(base_url, api_key):
        provider = OpenAIProvider(base_url=base_url, api_key=api_key, use_responses=api == "responses")
        return {"run_config": RunConfig(model_provider=provider, tracing_disabled=True)}

    helper = Agent(name="Helper", instructions="Use your tools.", model="policy", tools=[function_tool(add)])

    async def awaits(base_url, api_key, prompt):
        if style == "await":
            return (await Runner.run(helper, prompt, **settings(base_url, api_key))).final_output == "It is 5."
        result = Runner.run_streamed(helper, prompt, **settings(base_url, api_key))
        return bool([event async for event in result.stream_events()]) and result.final_output == "It is 5."

    def plain(base_url, api_key, prompt):
        return Runner.run_sync(helper, prompt, **settings(base_url, api_key)).final_output == "It is 5."

    check_one_segment_each(play(plain if style == "plain" else awaits, adds_then_answers, 32, THINKS, **ROOM))


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"use_responses_api": True}])
@pytest.mark.parametrize("is_async", [False, True])
def test_langgraph(options, is_async):
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import create_react_agent

    def graph(base_url, api_key):
        return create_react_agent(ChatOpenAI(model="gpt-4o", base_url=base_url, api_key=api_key, **options), [add])

    def plain(base_url, api_key, messages):
        return graph(base_url, api_key).invoke({"messages": messages})["messages"][-1].text == "It is 5."

    async def awaits(base_url, api_key, messages):
        return (await graph(base_url, api_key).ainvoke({"messages": messages}))["messages"][-1].text == "It is 5."

    check_one_segment_each(play(awaits if is_async else plain, adds_then_answers, 32, THINKS, **ROOM))


def test_langchain_recognises_a_prompt_that_is_too_long():
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    def agent(base_url, api_key):
        model = ChatOpenAI(model="policy", base_url=base_url, api_key=api_key)
        with pytest.raises(ContextOverflowError):
            model.invoke("Hi " * 2000)
        model.invoke("Hi")

    assert succeed(agent, max_episode_tokens=3000).sample.finished


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", ["CodeAgent", "ToolCallingAgent"])
def test_smolagents(kind, streams):
    import smolagents

    def agent(base_url, api_key, model, prompt):
        llm = smolagents.OpenAIServerModel(model, api_base=base_url, api_key=api_key)
        helper = getattr(smolagents, kind)([smolagents.tool(add)], llm, verbosity_level=0, stream_outputs=streams)
        return str(helper.run(prompt)) == "5"

    script = {  # a `ToolCallingAgent` requires a call, so each reply is begun for it
        "CodeAgent": ["<code>x = add(2, 3)</code>", "<code>final_answer(x)</code>"],
        "ToolCallingAgent": ['add", "arguments": {"a": 2, "b": 3}}', 'final_answer", "arguments": {"answer": "5"}}'],
    }[kind]
    transcript = succeed(agent, script, **ROOM)
    assert transcript.sample.turns.agent_reward == {"score": True}
    assert "".join(trained_texts(transcript)) == "".join(script)
