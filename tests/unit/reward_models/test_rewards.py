import contextlib
import functools
import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import numpy as np
import psutil
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from safetensors.torch import load_file, save_file

from reward_models import math_grader, rules
from reward_models.alignment import align
from reward_models.contract import Reward, Sample
from reward_models.reward_set import RewardSet, score
from rlhf.config import schema
from rlhf.data.chat import ChatFormat
from rlhf.errors import InputError, RunError
from rlhf.types import Prompt, Record
from rlhf.world import World

CHAT, WORLD = ChatFormat(kit.make_tokenizer()), World(torch.device("cpu"))


def sample(prompt, output, **columns):
    record = Record([{"role": "user", "content": prompt}], columns=columns, plain=True)
    return Sample(Prompt([1], record), output, [*CHAT.literal(output).ids, 0], True)


SAMPLES = [
    sample("The film was", " wonderful and moving", Level=1),
    sample("It is", " dull", Level=2),
    sample("So", "", Level=3),
]


def scores(*specs, samples=SAMPLES, **functions):
    panel = RewardSet([schema.Reward(**spec) for spec in specs], CHAT, {"Level"}, WORLD, functions)
    panel.load(schema.Memory(micro_batch_tokens=16), [samples[0].prompt])
    return score(panel.rewards, samples, CHAT, WORLD)


def totals(*specs, **options):
    return [result.total for result in scores(*specs, **options)]


class Callable(torch.nn.Module):
    def forward(self, level):
        return torch.tensor(level, dtype=torch.bfloat16, requires_grad=True)[:, None]


@pytest.mark.parametrize(
    "function",
    [
        lambda samples, prompts, outputs: [
            (s == p + o) * (n + 1) for n, (s, p, o) in enumerate(zip(samples, prompts, outputs, strict=True))
        ],
        lambda samples: np.arange(1, len(samples) + 1),
        lambda level, /, unused=None: [np.float32(value) for value in level],
        lambda **kwargs: (
            [torch.tensor(value) for value in kwargs["Level"]] if kwargs["tokenizer"] is CHAT.tokenizer else None
        ),
        lambda *, messages, output_ids: [
            len(messages[0]) - 1,
            (messages[1][1]["content"] == " dull") * 2,
            3 * (output_ids[2] == [0]),
        ],
        functools.partial(lambda level, times: [[value * times] for value in level], times=1),
        Callable(),
    ],
)
def test_a_function_gets_what_it_names_and_may_return_any_sequence(function):
    assert totals({"function": "f"}, f=function) == [1, 2, 3]


def test_rewards_are_summed_by_weight_and_each_is_logged(train):
    rewards = [
        kit.reward("letters", weight=2),
        {"function": "reward_models.rules:length", "args": {"target": 4}, "weight": -1},
    ]
    row = train(rewards=rewards).metrics[-1]
    for prefix in ("reward", "rollout_scores"):
        assert row[f"{prefix}/mean"] == approx(2 * row[f"{prefix}/parts/letters"] - row[f"{prefix}/parts/length"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (kit.reward("needs_answer"), r"needs `answer`.*Available: samples, prompts, outputs, .*tokenizer, Level"),
        (kit.reward("leters"), "Did you mean `letters`"),
        (kit.reward("letters", args={"scale": 1}), "takes no `scale`"),
        (kit.reward("reset"), "takes nothing to score"),
        ({"function": "missing.py:f"}, "there is no file"),
        ({"function": "broken.py:f"}, "failed on line 2 with ZeroDivisionError"),
        ({"function": "no_such_module:f"}, "No module named"),
        ({"function": "f"}, "should be written"),
        ({"model": "EleutherAI/pythia-14m"}, "has no scoring head"),
        (
            {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"},
            "labels NEGATIVE, POSITIVE. Pick one",
        ),
        ({"triton": "localhost"}, "host:port/model"),
    ],
)
def test_a_wrong_reward_is_refused_before_any_weights_load(no_weights, spec, message):
    Path("broken.py").write_text("x = 1\n1 / 0")
    with pytest.raises(InputError, match=message):
        scores(spec)


@pytest.mark.parametrize(
    "result", [None, 1.0, [1, 2], ["1", "2", "3"], [1, None, 3], [1, float("inf"), 3], [[1] * 99] * 3, {"a": 1}]
)
def test_every_result_is_checked(result):
    with pytest.raises(RunError, match=r"`f` returned .*prompt '"):
        Reward("f", lambda _: result).per_token(SAMPLES, CHAT)


def test_an_exception_is_traced_to_its_sample():
    with pytest.raises(RunError, match=r"ZeroDivisionError.*The sample: prompt 'So', output ''"):
        totals({"function": "f"}, f=lambda outputs: [1 / len(output) for output in outputs])


def test_the_time_limit_also_holds_off_the_main_thread():
    def spin(_):
        while True:
            pass

    def call():
        with pytest.raises(RunError, match="time limit") as caught:
            Reward("spin", spin, timeout=0.1).per_token(SAMPLES, CHAT)
        errors.append(caught)

    errors, thread = [], threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(10)
    assert errors


def swallows(_):
    with contextlib.suppress(BaseException):
        time.sleep(600)
    return [0, 0, 0]


@pytest.mark.parametrize("function", [lambda _: re.fullmatch(r"(a+)+", "a" * 99 + "!"), swallows])
def test_the_time_limit_holds_against_a_regex_or_a_bare_except_and_leaves_no_process(function):
    before = set(psutil.Process().children())
    with pytest.raises(RunError, match=r"`f` passed its time limit of 0\.05 s"):
        Reward("f", function, timeout=0.05).per_token(SAMPLES, CHAT)
    assert set(psutil.Process().children()) <= before


def limited(body, seconds):
    script = (
        "import os; from reward_models import deadline; deadline._GRACE_SECONDS = 0.1\n"
        f"with deadline.time_limit({seconds}, 'Too slow.'): {body}"
    )
    return [sys.executable, "-c", script]


def test_native_code_that_never_yields_ends_the_process_with_the_message():
    assert kit.run(limited("sum(range(10**13))", 0.05), 1) == "error: Too slow. It could not be interrupted.\n"


def test_the_watchdog_ends_with_a_process_that_is_killed():
    # The watchdog shares the output pipe, so this returns only once it is gone.
    assert kit.run(limited("os.kill(os.getpid(), 9)", 3600), -9) == ""


def test_per_token_scores_go_to_their_tokens():
    found = scores({"function": "f"}, f=lambda output_ids: [list(range(len(ids))) for ids in output_ids])
    assert [result.per_token.tolist() for result in found] == [list(range(len(s.output_ids))) for s in SAMPLES]


def test_scores_for_another_tokenization_are_aligned_by_character():
    spelled = [i for character in " the story" for i in CHAT.literal(character).ids]
    assert len(CHAT.literal(" the story").ids) < len(spelled) and len(CHAT.literal(" the").ids) == 1
    marks = np.zeros(len(CHAT.literal(" the story").ids) + 1)
    marks[[0, -2, -1]] = 1, 2, 5
    assert align(marks, [*spelled, 0], " the story", CHAT, sees_ids=False).tolist() == [0, 0, 0, 1, 0, 0, 0, 0, 0, 2, 5]


@given(st.lists(st.integers(2, 319), min_size=1, max_size=12))
def test_alignment_keeps_the_total(ids):
    text = CHAT.decode(ids)
    given_scores = np.arange(1.0, len(CHAT.literal(text).ids) + 1)
    aligned = align(given_scores, ids, text, CHAT, sees_ids=False)
    assert (len(aligned), aligned.sum()) == (len(ids), given_scores.sum())


def test_a_classifier_with_another_vocabulary_equals_scoring_the_text():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    direct = transformers.pipeline("text-classification", name, top_k=None)([s.prompt.text + s.output for s in SAMPLES])
    expected = [next(item["score"] for item in row if item["label"] == "POSITIVE") for row in direct]
    assert totals({"model": name, "label": "positive"}) == approx(expected, abs=1e-5)
    long = [sample("dull " * 900, " but wonderful, moving and great")]
    assert totals({"model": name, "label": 1, "max_tokens": 7}, samples=long)[0] > 0.99


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_open_assistants_reward_model_loads_with_no_remote_code(tiny, pooling):
    body = transformers.AutoModel.from_pretrained(tiny(spare_rows=8)).eval()
    head, tokenizer = torch.nn.Linear(32, 1), ChatFormat(kit.make_tokenizer(), "open_assistant").tokenizer
    tokenizer.chat_template = None
    tokenizer.save_pretrained("rm")
    tensors = {
        name: t
        for name, t in load_file(Path(tiny(spare_rows=8), "model.safetensors")).items()
        if name.startswith("gpt_neox.")
    }
    save_file(tensors | {f"out_proj.{name}": t for name, t in head.state_dict().items()}, "rm/model.safetensors")
    config = body.config.to_dict() | {
        "model_type": "gpt_neox_reward_model",
        "architectures": ["GPTNeoXRewardModel"],
        "pooling": pooling,
    }
    Path("rm/config.json").write_text(json.dumps(config))
    texts = [f"<|prompter|>{s.prompt.text}{kit.EOS}<|assistant|>{s.output}{kit.EOS}" for s in SAMPLES]
    states = [body(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    expected = [head(hidden[-1] if pooling == "last" else hidden.mean(0)).item() for hidden in states]
    assert totals({"model": "rm"}) == approx(expected, abs=1e-4)


def test_rules():
    assert rules.length([[1] * 5, [1] * 10]) == [5, 10]
    assert rules.length([[1] * 5, [1] * 10], target=10) == [-0.5, 0]
    assert rules.repetition(["a b c d", "a b A b a b", ""], n=2) == approx([0, -0.6, 0])
    assert rules.regex(["yes!", " yes ", "no"], "yes") == [1, 1, 0]
    assert rules.regex(["yes!", " yes "], "yes", full_match=True) == [0, 1]


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        ("So 3 of them cost $1,200.00.", "3 * 400\n#### 1200", 1),
        ("The answer is 5, not 6", 5, 1),
        ("It is 10", "#### -10", 0),
        ("It falls to -10", "#### -10", 1),
        ("pages 5-10", "10", 1),
        ("\\boxed{0.5}", "1/2", 1),
        ("1, 2, 3", "123", 0),
        ("Answer: Paris.", "paris", 1),
        ("", "4", 0),
        (r"\boxed{\frac{5}{9}}", "5", 0),
        (r"\boxed{2\sqrt{3}}", "2", 0),
        (r"The answer is 2\sqrt{3} metres", "2", 0),
        (r"The answer is 2\sqrt{3} metres", r"\sqrt{12}", 1),
        (r"Hence $\boxed{\frac{\sqrt{2}}{2}}$.", r"$\dfrac{1}{\sqrt{2}}$", 1),
        (r"The roots sum to \(\frac{3}{4}\).", 0.75, 1),
        ("The answer is:\n\\[\nx^2 + 2x + 1\n\\]", "(x+1)^2", 1),
        (r"\boxed{x = 4}", r"Halve 8 to get $\boxed{4}$.", 1),
        (r"\boxed{3}, no, \boxed{4}. The answer is checked in step 2.", "4", 1),
        (r"\boxed{(3, 4)}", "(4, 3)", 0),
        (r"\boxed{\$1,200}", "$1,200.00", 1),
        (r"\boxed{18 \text{ eggs}}", "18", 1),
        (r"Use \boxed{}. It is 7", "7", 1),
        ("#### 1. Add them\nThat gives 9", "1", 0),
        ("#### 9\nQuestion: what is 2 and 2?", "9", 1),
        ("#### 9 dollars", "9", 1),
        ("**Answer:** 6 * 2 = 12 apples, in 3 bags", "12", 1),
        ("12 + 34 = 46", 46, 1),
        ("The answer is y = 2x + 1", "2", 0),
        ("The answer is 12!", "12", 1),
        ("From $5 it rose to $10", "10", 1),
        ("It is 25% of them", "25", 1),
        ("It is 0.00001", 1e-5, 1),
        ("It is \u22123", -3, 1),
        ("The answer is **(B)**.", "b", 1),
        (r"\boxed{\text{Yes}}", "yes", 1),
        ("The answer is C", "B", 0),
        (r"\boxed{silent}", "listen", 0),
        ("new  york.", "New York", 1),
        ("The answer is Apollo 13", "Apollo 11", 0),
    ],
)
def test_final_answer(output, answer, expected):
    assert rules.final_answer([output], [answer]) == [expected]


@pytest.mark.parametrize(
    ("answer", "message"),
    [({"truth": "4"}, "mapping of 'truth'.*dotted name.*`columns`"), (None, "no `answer`"), (np.nan, "no `answer`")],
)
def test_an_answer_that_no_output_could_equal_is_refused(answer, message):
    with pytest.raises(ValueError, match=message):
        rules.final_answer(["4"], [answer])


def test_an_answer_too_large_to_compute_is_wrong_also_off_the_main_thread(monkeypatch, caplog):
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(math_grader, "_CPU_SECONDS", 0.3)
            assert pool.submit(rules.final_answer, [r"\boxed{9^{9^{9^{9}}}}"], ["4"]).result() == [0]
        assert "counts as wrong" in caplog.text
        assert pool.submit(rules.final_answer, [r"\boxed{2^{2}}"], ["4"]).result() == [1]


def test_final_answer_on_gsm8k(real_data):
    answers = [row["answer"] for row in kit.read_lines(real_data / "gsm8k_test.jsonl")]
    values = [int(answer.rpartition("#### ")[2].replace(",", "")) for answer in answers]
    assert sum(rules.final_answer([f"That makes {value}." for value in values], answers)) == 1319
    assert sum(rules.final_answer([f"That makes {-value - 1}." for value in values], answers)) == 0
