import asyncio
import signal
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import kit
import numpy as np
import pytest
from pytest import approx
from scoring_kit import CHAT, sample, scores, totals

from reward_models import rules
from reward_models.contract import Turns
from reward_models.metrics import MetricFunction
from rlhf.algorithms.rl.summaries import episode_rows
from rlhf.config.schema import RL
from rlhf.errors import InputError, RunError
from rlhf.types import Prompt

THREE = [sample("a", task="x"), sample("bb", task="y"), sample("ccc", task="x")]


@pytest.mark.parametrize("plain", [True, False])
def test_trls_form_gets_messages_for_conversations_and_strings_otherwise(plain):
    seen = {}

    def reward(prompts, completions, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        return [1]

    one = sample("So.", plain=plain, outputs="a column", messages=7)
    assert totals([one], reward) == [1]
    assert seen["prompts"] == (["Why?"] if plain else [[{"role": "user", "content": "Why?"}]])
    assert seen["completions"] == (["So."] if plain else [[{"role": "assistant", "content": "So."}]])
    assert (seen["completion_ids"], seen["outputs"], seen["messages"]) == ([one.output_ids], ["a column"], [7])
    assert {"trainer_state", "log_metric", "log_extra"} <= seen.keys()


def test_names_that_the_data_has_or_that_are_optional_keep_our_form():
    one = sample("a", Completions=3, solution_str=4, reward_model={"ground_truth": 9})
    assert totals([one], lambda prompts, completions: [completions[0] + len(prompts[0])]) == [7]
    assert totals([one], lambda solution_str: solution_str) == [4]
    assert totals([one], lambda outputs, answer=(5,): answer) == [5]
    assert totals([sample("a")], lambda outputs, prompts, completions=None: [len(prompts[0]) + bool(completions)]) == [
        4
    ]


def test_a_signature_is_checked_with_no_torch_and_no_tokenizer():
    script = (
        "import sys; from reward_models.functions import FunctionScorer\n"
        "print(FunctionScorer('f', lambda completions, **_: 0, None, [], {}).form, 'torch' in sys.modules)"
    )
    assert kit.run([sys.executable, "-c", script]) == "trl False\n"


@pytest.mark.parametrize(
    ("function", "missing"),
    [(lambda completions, solution, **_: 0, "solution"), (lambda solution_str, ground_truth: 0, "ground_truth")],
)
def test_a_foreign_function_that_needs_a_missing_column_is_refused(function, missing):
    with pytest.raises(InputError, match=f"needs `{missing}`"):
        scores(THREE, function)


@pytest.mark.parametrize("nothing", [None, float("nan")])
def test_none_adds_nothing_and_is_no_part(nothing):
    def only_x(completions, task):
        return [10 if kind == "x" else nothing for kind in task]

    found = scores(THREE, {"function": only_x, "weight": 2}, {"function": lambda outputs: [1] * 3, "name": "one"})
    assert [result.total for result in found] == [21, 1, 21]
    assert [result.parts for result in found] == [{"only_x": 10, "one": 1}, {"one": 1}, {"only_x": 10, "one": 1}]


def test_a_sample_with_no_reward_is_not_scored():
    found = scores([*THREE, sample("d", "How?")], lambda outputs: [-1, None, -4, None])
    assert [result.value for result in found] == [-1, None, -4, None]


def test_what_a_trl_function_logs_is_kept():
    async def f(completions, log_metric, log_extra):
        log_metric("rate", 1)
        log_metric("rate", 2)
        log_extra("parsed", ["a", 2, None])
        return np.array([1.0, 2.0, 3.0])

    found = scores(THREE, f)
    assert (found[0].parts, found[0].notes) == ({"f": 1, "f/rate": 1.5}, {"f/parsed": "a"})
    assert (found[1].parts, found[2].notes) == ({"f": 2, "f/rate": 1.5, "f/parsed": 2}, {})


@pytest.mark.parametrize("is_async", [False, True])
def test_verls_form_takes_one_sample_and_may_return_a_dict(is_async):
    def plain(data_source, solution_str, ground_truth, extra_info=None, method="strict", **kwargs):
        assert (data_source, extra_info, method, kwargs) == ("maths", {}, "strict", {"bonus": 1})
        return {"score": 2 * (solution_str == ground_truth), "acc": np.bool_(solution_str == ground_truth), "pred": "p"}

    async def later(solution_str, **kwargs):
        return plain(solution_str=solution_str, **kwargs)

    batch = [sample(text, data_source="maths", ability="sums", reward_model={"ground_truth": "4"}) for text in "45"]
    found = scores(batch, {"function": later if is_async else plain, "name": "f", "args": {"bonus": 1}})
    assert [result.parts for result in found] == [{"f": 2, "f/acc": 1}, {"f": 0, "f/acc": 0}]
    (row,) = episode_rows(
        [SimpleNamespace(group=0, dataset="", score=found[0], sample=batch[0])], RL(algorithm="grpo"), None
    )
    assert row["notes"] == {"f/pred": "p"}


def test_a_dict_needs_a_score():
    with pytest.raises(RunError, match=r"a dict of \['acc'\]; put the reward under `score`"):
        scores(THREE, lambda solution_str: {"acc": 1})


def test_async_rewards_run_together_on_one_loop_also_inside_a_running_one():
    barrier = asyncio.Barrier(5)  # it opens only if all wait at once, and it refuses a second loop

    async def ours(outputs):
        await barrier.wait()
        return [1] * 3

    async def verls(solution_str):
        await barrier.wait()
        return len(solution_str)

    rewards = [{"function": ours, "run_on": "main"}, {"function": verls}, {"function": lambda outputs: ours(outputs)}]

    async def cell():
        return totals(THREE, *[reward | {"timeout": 60} for reward in rewards])

    assert asyncio.run(cell()) == asyncio.run(cell()) == [3, 4, 5]


@pytest.mark.parametrize("blocks", [False, True])
def test_an_async_reward_is_held_to_its_timeout(blocks):
    released, ended = threading.Event(), threading.Event()

    async def slow(outputs):
        try:
            released.wait(600 * blocks)
            await asyncio.sleep(600)
        finally:
            ended.set()

    with pytest.raises(RunError, match=r"`slow` passed its time limit of 0\.2 s"):
        scores(THREE, {"function": slow, "timeout": 0.2})
    released.set()
    assert ended.wait(60)


@pytest.mark.parametrize("error", [KeyError, SystemExit, TimeoutError])
def test_an_async_failure_is_traced_to_its_sample(error):
    async def picky(solution_str):
        if solution_str == "bb":
            raise error("no")
        return 0

    with pytest.raises(RunError, match=rf"raised {error.__name__}.*The sample: .*output 'bb'"):
        scores(THREE, picky)


def test_a_metric_fn_may_be_async_and_in_trls_form():
    async def metric_fn(completions, **_):
        return {"size": [len(turns[0]["content"]) for turns in completions]}

    assert MetricFunction(metric_fn, CHAT.tokenizer, [], False)(THREE) == {"metrics/size": 2}


def test_overlong():
    found = rules.overlong([[1] * size for size in (1, 6, 7, 9, 10, 99)], max_tokens=10, buffer=4)
    assert found == approx([0, 0, -0.25, -0.75, -1, -1])
    with pytest.raises(ValueError, match="`buffer`"):
        rules.overlong([[1]], max_tokens=10, buffer=11)


@pytest.mark.parametrize(
    ("frame", "prefill", "output", "args", "expected"),
    [
        ("", "", "\n<think>\nHm.\n</think>\n\n4", {}, 1),
        ("", "", "Hm.</think>4", {}, 0),
        ("<think>\n", "", "Hm.</think>4", {}, 1),
        ("<think>\n", "", "<think>Hm.</think>4", {}, 0),
        ("<think>\n", "Well, ", "hm.</think>4", {}, 1),
        ("", "<think>", "Hm.</think>4", {}, 1),
        ("<think>\n\n</think>\n\n", "", "Hm.</think>4", {}, 0),
        ("", "", "<think> </think>4", {}, 0),
        ("", "", "<think>Hm.</think> ", {}, 0),
        ("", "", "4<think>Hm.</think>4", {}, 0),
        ("", "", "<think>Hm.</think>4</think>5", {}, 0),
        ("", "", "<r>Hm.</r>\n<a>4</a>\n", {"tag": "r", "answer_tag": "a"}, 1),
        ("", "", "<r>Hm.</r><a>4</a> or 5", {"tag": "r", "answer_tag": "a"}, 0),
    ],
)
def test_reasoning_format(frame, prefill, output, args, expected):
    one = sample(output, "Start with <think>")
    ids = CHAT.literal(f"User: {one.prompt.text}\nAssistant: {frame}{prefill}").ids
    one = replace(one, prompt=Prompt(ids, replace(one.prompt.record, prefill=prefill)))
    assert totals([one], {"function": "reward_models.rules:reasoning_format", "args": args}) == [expected]


def test_verls_form_for_a_batch_is_called_once():
    calls = []

    def whole_batch(data_sources, solution_strs, ground_truths, extra_infos):
        calls.append((data_sources, solution_strs, ground_truths, extra_infos))
        return [1, 0]

    columns = {"data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}
    assert totals([sample("4", **columns), sample("5", **columns)], whole_batch) == [1, 0]
    assert calls == [(["sums"] * 2, ["4", "5"], ["4"] * 2, [{"index": 7}] * 2)]


def test_verls_form_gets_all_the_turns_of_an_episode():
    def looked(solution_str, extra_info):
        return float((solution_str, extra_info) == ("<call>find</call>\nTurin", {"num_turns": 4}))

    last = sample("Turin")
    turns = Turns(texts=["<call>find</call>", "Turin"], lengths=[0, len(last.output_ids)])
    assert totals([replace(last, turns=turns)], looked) == [1]


def test_an_async_reward_that_would_hide_a_failed_signal_is_refused():
    def plain(solution_str):
        try:
            signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, print))
        except ValueError:
            return 0
        return 1

    async def awaited(solution_str):
        return plain(solution_str)

    assert totals(THREE, plain) == [1] * 3
    with pytest.raises(RunError, match="`awaited` uses signals"):
        totals(THREE, plain, awaited)
