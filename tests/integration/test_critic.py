"""PPO's default critic in whole runs: what it learns, what it may see, and what the report shows of it."""

import html
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import kit
import numpy as np
import pytest
from pytest import approx
from tokenizers import Tokenizer, decoders, models

import rlhf
from rlhf.algorithms.rl.traces import trace
from rlhf.jobs.run import checked_job
from rlhf.reporting.html import write_report
from rlhf.reporting.run_folder import RunFolder
from rlhf.rollout.reference_answer import answer_ids
from rlhf.types import Record, Tokens

CRITIC_ALONE = {"optimizer": {"lr": 0, "head_lr": 2e-3}, "train": {"batch_size": 16, "eval_every": 0}}


def first_is_early(completion_ids, completions):
    return [float(ids[0] < 160) for ids in completion_ids]


def last(result, key):
    return np.mean([row[key] for row in result.metrics[-3:]])


def test_it_learns_that_the_first_token_decides_and_is_then_bootstrapped_from(recipe):
    sampling = {"min_new_tokens": 24, "max_new_tokens": 24}
    config = recipe(**CRITIC_ALONE, sampling=sampling, rl={"iterations": 12, "rollouts": 64, "epochs": 3})
    result = rlhf.train(config, rewards=first_is_early)
    assert result.metrics[1]["critic/bootstrapped_share"] == 0 == approx(result.metrics[1]["critic/explained_variance"])
    assert last(result, "critic/explained_variance") > 0.3 and last(result, "critic/bootstrapped_share") > 0.5


def test_it_reads_the_answer_that_the_policy_never_sees(recipe):
    rows = [{"prompt": "The movie was", "extra": {"truth": ["cast", "plot"][index % 2]}} for index in range(40)]
    result = rlhf.train(
        recipe(**CRITIC_ALONE, rl={"iterations": 8, "rollouts": 32, "epochs": 4}),
        prompts=rows,
        eval_prompts=rows,
        rewards=lambda outputs, extra: [float(each["truth"] == "cast") for each in extra],
    )
    assert last(result, "critic/explained_variance") > 0.8
    assert {row["messages"][0]["content"] for row in kit.read_lines("run/rollouts.jsonl")} == {"The movie was"}


def test_an_answer_is_the_short_values_of_any_columns(recipe):
    chat = checked_job("rl", recipe()).chat
    odd = {"solution": "x" * 101, "image": b"y", "none": None, "empty": " ", "deep": [{"n": 7}], "half": "\ud83d"}
    assert set(chat.decode(answer_ids(Record([], columns=odd), chat).tolist())) == set(" 7")
    assert not answer_ids(Record([]), chat).size


def test_a_run_is_the_same_whatever_the_unit_of_its_reward(recipe):
    def run(name, unit, offset):
        config = recipe("rl", name, rl__iterations=3, optimizer__eps=1e-4)
        return rlhf.train(config, rewards=lambda outputs: [offset + unit * len(text) for text in outputs]).metrics[-1]

    small, large = run("small", 1e-3, 0), run("large", 1e3, 5e4)
    assert small["critic/explained_variance"] == approx(large["critic/explained_variance"], abs=1e-3)
    assert small["eval/kl"] > 0.01 and kit.largest_gap("small", "large") < 1e-4


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({}, ("running", "auto")),
        ({"scale_reward": "none"}, ("none", "auto")),
        ({"kl_coef": 0.1}, ("none", "auto")),
        ({"clip_reward": 4}, ("none", "auto")),
        ({"clip_reward": None, "no_eos_penalty": 0}, ("running", "auto")),
        ({"algorithm": "grpo"}, ("auto", "auto")),
        ({"advantage": "rlhf.algorithms.rl.advantages:from_critic"}, ("none", "auto")),
    ],
)
def test_rewards_are_scaled_unless_a_key_in_their_unit_is_set(recipe, settings, chosen):
    found = checked_job("rl", recipe(rl=settings)).config.rl
    assert (found.scale_reward, found.lam) == chosen


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce_pp"])
def test_a_users_function_gets_lambda_as_a_number(train, algorithm):
    Path("own.py").write_text(
        "def loss(inputs, settings):\n    return inputs.logprobs, {'lam': inputs.logprobs * 0 + settings.lam}"
    )
    assert train(rl={"algorithm": algorithm, "loss": "own.py:loss"}).metrics[-1]["policy/lam"] == approx(1)


def test_a_fixed_scale_waits_for_scores_that_differ(recipe):
    def late(outputs, trainer_state):
        return [100.0 * (index % 2) * bool(trainer_state.global_step) for index in range(len(outputs))]

    rlhf.train(recipe(rl__scale_reward="fixed"), rewards=late)
    assert '"first_std": 44.7' in Path("run/checkpoints/000002/state.json").read_text()


@pytest.mark.parametrize("repeats", [1, 100])
def test_a_trace_keeps_characters_and_turns_whole_and_the_strongest_advantage(recipe, repeats):
    chat, first = checked_job("rl", recipe()).chat, "The é 猫 🙂 was" * repeats
    one, two = chat.literal(first).ids, chat.literal(" the plot").ids
    ids = np.array([5, *one, 6, 7, *two])
    targets = np.concatenate([1 + np.arange(len(one)), 3 + len(one) + np.arange(len(two))])
    advantages = np.append(np.full(len(targets) - 1, 0.5), -9)
    found = trace(SimpleNamespace(tokens=Tokens(ids, targets), advantages=advantages, values=targets / 8), chat)
    assert found["text"] == first + "\n the plot" and found["ends"][-1] == len(found["text"])
    assert 4 < len(found["ends"]) == len(found["values"]) == len(found["advantages"]) <= 258
    assert (found["values"][0], found["advantages"][0], found["advantages"][-1]) == (0.125, 0.5, -9)


def with_byte_fallback(chat):
    """The decoder of Llama 2, which drops a leading space and spoils a run of bytes that starts inside a character."""
    vocabulary = {"▁the": 256, "▁key": 257} | {f"<0x{byte:02X}>": byte for byte in range(256)}
    chat._backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    chat._backend.decoder = decoders.Sequence(steps)
    return chat


@pytest.mark.parametrize("model", ["gpt_neox", "t5"])
def test_a_trace_keeps_spaces_and_characters_that_are_runs_of_bytes(recipe, tiny, model):
    chat = with_byte_fallback(checked_job("rl", recipe(model__name=tiny(model))).chat)
    tokens, zeros = Tokens.of([256], [256, 257, *"鬱鬱😀\n😀".encode(), 256]), np.zeros(18)
    found = trace(SimpleNamespace(tokens=tokens, advantages=zeros, values=zeros), chat)
    pieces = [found["text"][start:end] for start, end in itertools.pairwise([0, *found["ends"]])]
    assert pieces == ["the", " key", *"鬱鬱😀\n😀", " the"]
    assert chat.decode([*"猫".encode()], after=[256, *"鬱鬱".encode()]) == "猫"


def test_a_traces_values_are_in_the_rewards_units(recipe):
    rlhf.train(recipe(rl__iterations=1), rewards=lambda outputs: [100 * (at % 2) for at in range(len(outputs))])
    values = [row["trace"]["values"] for row in kit.read_lines("run/rollouts.jsonl") if "trace" in row]
    assert np.concatenate(values) == approx(50, abs=2)  # an untrained critic expects the mean


def test_the_report_draws_the_best_and_the_worst_with_text_as_text_and_no_secret(train, monkeypatch):
    train()
    rows = [row for row in kit.read_lines("run/rollouts.jsonl") if row["iteration"] == 2]
    rewards = sorted(row["reward"] for row in rows)
    assert sorted(row["reward"] for row in rows if "trace" in row) == rewards[:2] + rewards[-2:]
    assert Path("run/report.html").read_text().count("<polyline") == 8

    def traced(text):
        numbers = {"advantages": [2, -1], "values": [1, 0]}
        return rows[0] | {"trace": {"text": text, "ends": [6, len(text)], **numbers}}

    monkeypatch.setenv("MY_API_KEY", "hunter2-hunter2")
    kit.write_lines(Path("run/rollouts.jsonl"), [traced("<b>one</b> &"), traced("hunter2-hunter2")])
    write_report([RunFolder("run")], page := Path("page.html"))
    spans = re.findall(r'<span style="background:rgba\((.*?)\)".*?>(.*?)</span>', page.read_text())
    assert spans == [("31,119,180,0.70", html.escape("<b>one")), ("232,137,12,0.35", html.escape("</b> &"))]
    assert 'points="0.0,0 100.0,100"' in page.read_text()
