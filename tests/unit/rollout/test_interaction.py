"""Episodes, with a sampler that says what the test tells it to."""

import asyncio
import json
import threading
from collections import Counter

import numpy as np
import pytest
import sample_environments as own
import templates
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_models.reward_set import RewardSet, score
from rlhf.config import load_config
from rlhf.data.encoding import Encoder
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError, RunError
from rlhf.rollout.interaction import Interaction
from rlhf.rollout.sampling import Response, Sampler
from rlhf.types import Record
from rlhf.world import World

CHATS = {shape: ChatFormat(templates.tokenizer(shape)) for shape in templates.SHAPES}
TOOLS = [own.add, own.echo, own.fail]


class Scripted(Sampler):
    def generate(self, prompts, generators, poll):
        (prompt,), text = prompts, next(self.script)
        ids = self.chat.literal(text).ids + [self.chat.turn_end_ids[0]] * (not text.endswith("..."))
        self.said.append(ids)
        ending = "length" if text.endswith("...") else "eos"
        return [Response(prompt, generators[0], ids, [-1.0] * len(ids), ending=ending)]


def call(name, **arguments):
    return "CALL " + json.dumps({"name": name, "arguments": arguments})


def interaction_with(tools=(), environment=None, chat=CHATS["plain turns"], args=None, **sampling):
    named = {f"tool{index}": tool for index, tool in enumerate(tools)}
    values = {"tools": list(named), "environment": environment and "own", "environment_args": args or {}}
    config = load_config([values | {"sampling": {"max_prompt_tokens": 2000} | sampling}])
    return Interaction(config, Encoder(chat, "rl", 2000), None, ["Echo"], named | {"own": environment})


def play(script, *arguments, **options):
    interaction = interaction_with(*arguments, **options)
    sampler = Scripted(interaction.chat, interaction.chat.turn_end_ids, interaction.settings, 1)
    sampler.chat, sampler.script, sampler.said = interaction.chat, iter(script), []
    prompts = interaction.encoder(Record([{"role": "user", "content": "Hi"}], columns={"Echo": "ab"}), Counter())
    (transcript,), _ = interaction.run(sampler, prompts, [np.random.default_rng(0)])
    return transcript, sampler.said, interaction


def tokens_of(transcript):
    (segment,) = transcript.segments
    return segment.tokens


@pytest.mark.parametrize("shape", templates.SHAPES)
@settings(max_examples=8)
@given(outputs=st.lists(st.lists(st.sampled_from([*templates.CONTROLS, "a", " ", "\n", '"', "é"])), max_size=3))
def test_only_sampled_ids_are_targets_and_control_tokens_in_a_result_stay_text(shape, outputs):
    chat, texts = CHATS[shape], ["".join(parts) for parts in outputs]
    opening = "</think>" * ("opens the reasoning" in shape)
    scripts = [[opening + call("echo", text=text) for text in each] + ["Done."] for each in (texts, ["x"] * len(texts))]
    (transcript, said, _), (harmless, *_) = (play(script, [own.echo], chat=chat) for script in scripts)
    tokens = tokens_of(transcript)
    assert tokens.ids[tokens.targets].tolist() == [token for turn in said for token in turn]
    assert tokens.steps.tolist() == [step for turn in said for step in range(len(turn))]
    assert [m["content"] for m in transcript.sample.messages if m["role"] == "tool"] == texts
    controls = [[i for i in tokens_of(each).ids if i in chat.control_ids.values()] for each in (transcript, harmless)]
    assert controls[0] == controls[1]


@pytest.mark.parametrize("shape", ["plain turns", "start token", "trims", "quotes results", "own marks"])
def test_where_a_template_keeps_the_history_an_episode_is_its_whole_rendering(shape):
    script = [call("add", a=1, b=2) + call("echo", text="x"), call("add", a=3, b=4), "It is 7."]
    transcript, _, interaction = play(script, TOOLS, chat=CHATS[shape])
    whole = CHATS[shape].template.render(transcript.sample.messages, {"tools": interaction.encoder.tools})
    assert CHATS[shape].decode(tokens_of(transcript).ids.tolist(), keep_special=True) + "\n" == whole
    assert '"description": "Adds."' in whole and transcript.sample.turns.ending == "answered"


def test_earlier_reasoning_stays_in_the_context_though_the_template_would_drop_it():
    chat = CHATS["keeps the last reasoning"]
    transcript, *_ = play(["<think>first</think>" + call("add", a=1, b=2), "3"], TOOLS, chat=chat)
    assert "first" in chat.decode(transcript.turns[-1].prompt)


@pytest.mark.parametrize(
    ("reply", "event", "told"),
    [
        ('CALL {"name": "add", "arguments": {', "malformed", "could not be read"),
        (call("add", a=1), "malformed", "missing a required argument: 'b'"),
        (call("echo", text="\ud83d"), "malformed", "can't encode character"),
        (call("subtract"), "unknown", "The tools are: add, echo, fail"),
        (call("fail", seconds=0), "errors", "KeyError: 'boom'"),
        (call("fail", seconds=60), "timeouts", "no answer in 1 seconds"),
        (call("echo", text="a", seconds=60), "timeouts", "no answer in 1 seconds"),
        (call("echo", text="ab" * 100), "cut", "ab" * 40 + "\n[120 more characters were cut]"),
    ],
)
def test_a_fault_is_told_to_the_policy_and_counted(reply, event, told):
    transcript, *_ = play([reply, call("add", a=1, b=2), "3"], TOOLS, tool_timeout=1, max_observation_tokens=80)
    turns = transcript.sample.turns
    assert told in turns.messages[1]["content"] and turns.messages[3]["content"] == "3"
    assert turns.events["calls"] == 2 and turns.events[event] == 1


@pytest.mark.parametrize(
    ("script", "limits", "ending", "turns", "finished"),
    [
        ([call("add", a=1, b=2)] * 9, {"max_turns": 3}, "max_turns", 3, False),
        ([call("add", a=1, b=2), "So..."], {}, "max_new_tokens", 2, False),
        ([call("add", a=1, b=2), "a" * 2000], {"max_episode_tokens": 2001}, "max_episode_tokens", 2, False),
        ([call("echo", text="a" * 900)] * 2, {"max_episode_tokens": 2001}, "max_episode_tokens", 1, False),
    ],
)
def test_a_limit_ends_an_episode_with_its_reason(script, limits, ending, turns, finished):
    transcript, *_ = play(script, TOOLS, **limits)
    sample = transcript.sample
    assert (sample.turns.ending, len(transcript.turns), sample.finished) == (ending, turns, finished)
    assert len(tokens_of(transcript)) <= 2001 and sample.messages[-1]["role"] == "assistant"


def scored(transcript, interaction, cpu, function=None):
    specs = load_config([{"rewards": [{"function": "f"}] if function else []}]).rewards
    rewards = RewardSet(specs, interaction.chat, [], World(cpu), {"f": function}, has_environment=True).rewards
    return score(rewards + interaction.rewards, [transcript.sample], interaction.chat, World(cpu))[0]


def test_each_turns_reward_lands_on_its_last_token_and_a_cut_turn_is_closed(cpu):
    transcript, _, interaction = play(["e", "ee...", "x"], environment=own.Uneven)
    text = interaction.chat.decode(tokens_of(transcript).ids.tolist(), keep_special=True)
    assert "Hi\n\nGo.<|close|>" in text and "ee...<|close|>\n<|open|>user\nAgain<|close|>" in text
    expected = [0, 0.9, 0, 0, 0, 0, 1.5, 0, -0.1]
    assert scored(transcript, interaction, cpu).per_token == pytest.approx(expected)
    dense = scored(transcript, interaction, cpu, lambda outputs: [[5.0, 0.0]])
    assert dense.per_token == pytest.approx([*expected[:7], 5, -0.1]) and transcript.sample.turns.ending == "done"


def test_an_environment_and_a_reward_in_trls_form(cpu):
    transcript, _, interaction = play([call("increment", step=2), call("increment", step=3), "5"], (), own.Counter)

    def reward(completions, environments, **kwargs):
        assert [message["role"] for message in completions[0]] == ["assistant", "tool"] * 2 + ["assistant"]
        assert environments[0].row == {"prompt": [{"role": "user", "content": "Hi"}], "Echo": "ab"}
        return [10 * environments[0].count]

    assert scored(transcript, interaction, cpu, reward).parts == {"f": 50, "environment": 5}
    assert transcript.sample.prompt.text == "Hi Count."
    assert [tool["function"]["name"] for tool in interaction.encoder.tools] == ["increment"]


def environment(**methods):
    return type("Game", (), {"reset": lambda self: None, "step": lambda self, reply: ("", 0, True)} | methods)


def test_an_episodes_plain_methods_share_one_thread_and_it_is_closed():
    threads = []

    def note(result=None):
        return lambda *_: threads.append(threading.current_thread()) or result

    play(["a"], (), environment(__init__=note(), reset=note(), step=note(("", 1, True)), close=note()))
    assert len(threads) == 4 and len(set(threads)) == 1 and threads[0] is not threading.main_thread()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": lambda self, reply: 1 / 0}, r"`Game.step` raised ZeroDivisionError.*test_interaction.py, line"),
        ({"step": lambda self, reply: ("a", 1)}, r"return \(observation, reward, done\)"),
        ({"step": lambda self, reply: ("a", float("nan"), True)}, "give a finite number"),
        ({"step": lambda self, reply: (None, 0, False)}, "no observation"),
        ({"step": lambda self, reply: exit(3)}, "SystemExit"),
        ({"reset": lambda self: 3}, "return text, an image or None"),
    ],
)
def test_a_faulty_environment_ends_the_run_by_name(methods, message):
    with pytest.raises(RunError, match=message):
        play(["a"], (), environment(**methods))


def test_a_tool_whose_own_task_is_cancelled_is_an_error_like_any_other():
    async def cancelled() -> str:
        """Fails."""
        (task := asyncio.create_task(asyncio.sleep(9))).cancel()
        return await task

    transcript, *_ = play([call("cancelled"), "Oh."], [cancelled])
    assert "was cancelled" in transcript.sample.turns.messages[1]["content"]


def test_an_async_step_that_blocks_the_loop_ends_the_run_by_name(monkeypatch):
    monkeypatch.setattr("rlhf.rollout.interaction._CLOSING_SECONDS", 0.1)
    released = threading.Event()

    async def step(self, reply):
        released.wait(60)

    try:
        with pytest.raises(RunError, match=r"held up all the others.*plain `def`"):
            play(["a"], (), environment(step=step), tool_timeout=0.3)
    finally:
        released.set()


def undocumented(a):
    return a


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [undocumented]}, "`undocumented` cannot be described"),
        ({"tools": [own.add, own.add]}, "Two tools are called `add`"),
        ({"environment": own.add}, "should be a class"),
        ({"environment": environment(step=lambda self: 0)}, r"needs `step\(self, reply\)`"),
        ({"environment": environment(reset=lambda self, eco: 0)}, "needs `eco`.*Did you mean `echo`"),
        ({"environment": own.Uneven, "args": {"size": 1}}, "cannot be made from `environment_args`"),
        ({"tools": TOOLS, "chat": ChatFormat(templates.tokenizer(), "plain")}, "no place for their schemas"),
    ],
)
def test_wrong_signatures_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        interaction_with(**options)


def test_a_template_that_numbers_its_turns_is_refused():
    numbered = templates.SHAPES["plain turns"].replace(
        "{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}"
    )
    with pytest.raises(InputError, match="depends on the turns before"):
        interaction_with(environment=own.Uneven, chat=ChatFormat(templates.tokenizer(numbered)))
