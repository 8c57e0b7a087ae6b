import json
from collections import Counter
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import transformers
from pytest import approx

import rlhf
from model_training.cli import main
from reward_models.contract import Sample, Score
from rlhf.config import load_config
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.errors import InputError
from rlhf.jobs.commands.evaluate import PassRule, pass_rates
from rlhf.jobs.commands.generate import Scored, Selection
from rlhf.models.io.descriptions import describe
from rlhf.rollout.draws import truncate_
from rlhf.types import Prompt, Record

NOISY = """
import os
def has_e(outputs):
    print("from Python")
    os.write(1, b"from below")
    return [float("e" in output[:6]) for output in outputs]
"""


@pytest.fixture
def evaluate(capfd):
    def call(*arguments):
        capfd.readouterr()
        assert main(["eval", *map(str, arguments), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return call


@pytest.mark.parametrize(
    "options", [{}, {"model__precision": "bf16", "evaluation": {"temperature": 0.7, "max_new_tokens": 11}}]
)
def test_eval_gives_the_last_numbers_of_a_run(trained, evaluate, options):
    last = kit.untimed(trained(**options))[-1]
    keys = ["reward/mean", "reward/std", "reward/parts/letters", "eval/length", "eval/finished"]
    for model in ("run", "run/checkpoints/000002"):
        result = evaluate(model)
        assert [result[key] for key in keys] == approx([last[key] for key in keys])
    assert (result["eval/length"] > 8) == bool(options)


def test_greedy_evaluation_is_transformers_own_and_leaves_training_alone(trained, train, evaluate):
    trained(output="usual")
    train(evaluation__greedy=True)
    train(output="cold", evaluation__temperature=1e-4)
    assert kit.largest_gap("usual", "run") == 0
    last = kit.untimed("run")[-1]
    assert 0 < last["eval/kl"] == approx(kit.untimed("cold")[-1]["eval/kl"], rel=1e-3)
    assert evaluate("usual", "--greedy", "--seed", 5)["reward/mean"] == approx(last["reward/mean"])
    tokenizer, model = describe("run").tokenizer, kit.plain("run/model")
    shown = min(kit.read_lines("run/samples.jsonl")[-6:], key=lambda row: len(row["prompt"]))
    ids = tokenizer(shown["prompt"], return_tensors="pt").input_ids
    written = model.generate(ids, max_new_tokens=8, suppress_tokens=[320, 321, 322])[0, ids.shape[1] :]
    assert tokenizer.decode(written, skip_special_tokens=True) == shown["output"]


def test_greedy_takes_the_first_of_a_tie():
    probabilities = torch.tensor([[0.2, 0.4, 0.4]])
    assert truncate_(probabilities, 1, 1.0).item() == approx(0.4)
    assert probabilities[0].tolist() == approx([0, 0.4, 0])


def test_evaluation_settings_are_checked(train, no_weights):
    with pytest.raises(InputError, match=r"evaluation\.min_new_tokens"):
        load_config([], {"sampling.min_new_tokens": 9, "evaluation.max_new_tokens": 4})
    with pytest.raises(InputError, match=r"evaluation\.max_new_tokens.* positions"):
        train(evaluation__max_new_tokens=500)


def test_json_is_alone_on_stdout_and_has_pass_rates(config_file, tiny, evaluate):
    Path("noisy.py").write_text(NOISY)
    result = evaluate(tiny(), "--configs", config_file(rewards=[{"function": "noisy.py:has_e"}]), "--samples", 4)
    assert result["pass/rule"] == "has_e >= 1" and result["pass@1"] == approx(result["reward/mean"])
    assert 0 < result["pass@1"] < result["pass@4"] and result["pass@4/low"] < result["pass@4"] <= result["pass@4/high"]


def scores(*rows):
    return [Score(np.array([float(sum(parts.values()))]), parts) for parts in rows]


def test_a_pass_is_never_guessed(caplog):
    found = scores(*({"right": right, "style": 0.5} for right in (1, 0, 0, 0)), {"style": 2}, {"style": 2})
    rates = pass_rates(found, "abc", PassRule("right"))
    assert (rates["pass@1"], rates["pass@2"], rates["pass/prompts"]) == (0.25, 0.5, 2)
    assert pass_rates(found, "abc", PassRule(least=1.5))["pass@2"] == approx(2 / 3)
    assert pass_rates(found, "abc", PassRule("style", 1))["pass@2"] == approx(1 / 3)
    for rule, advice in ((PassRule(), "several rewards"), (PassRule("style"), "not just right or wrong")):
        assert pass_rates(found, "abc", rule)["pass@2"] is None and advice in caplog.text


def test_prompts_of_one_tree_do_not_narrow_the_interval():
    found, trees = scores(*({"right": index % 2} for index in range(20))), list(map(str, range(20)))
    once, thrice = (pass_rates(found * n, trees * n, PassRule("right")) for n in (1, 3))
    assert thrice["pass@1/low"] == approx(once["pass@1/low"])
    assert pass_rates(found * 3, list(map(str, range(60))), PassRule("right"))["pass@1/low"] > once["pass@1/low"] + 0.05


def test_generate_scores_the_training_prompts_in_any_batches(config_file, recipe, tiny, cli):
    flags = ["generate", tiny(), "--configs", config_file(), "--samples", 2, "--output"]
    cli(*flags, "all.jsonl")
    cli(*flags, "few.jsonl", "--prompts", 3, "--memory.decode_rows", 1)
    rows, few = kit.read_lines("all.jsonl"), kit.read_lines("few.jsonl")
    corpus = Corpus([Source(recipe().datasets[0])], "rl")
    train, held_out = corpus.split(Encoder(describe(tiny()).chat_format("auto", False), "rl", 32))
    assert held_out and [row["prompt"] for row in rows] == [p.record.messages for p in train for _ in range(2)]
    outputs = [row["completion"][0]["content"] for row in rows]
    assert [row["reward"] for row in rows] == approx([text.count("e") - 0.01 * len(text) for text in outputs])
    assert len(few) == 6 and all(row in rows for row in few)
    assert "No response was kept" in cli(*flags, "none.jsonl", "--prompts", 1, "--min-reward", 99, status=1)
    assert not Path("none.jsonl").exists()


def test_the_best_are_whole_distinct_and_good_enough():
    prompt = Prompt([1], Record([]))
    given = [("low", 0, True), ("b", 2, True), ("cut", 9, False), ("a", 3, True), ("a ", 3, True), (" ", 5, True)]
    group = [
        Scored(Sample(prompt, text, [1], finished), *scores({"r": value}))
        for text, value, finished in [*given, ("c", 1, True)]
    ]
    selection = Selection(keep_best=2, min_reward=1)
    assert [sample.output for sample, _ in selection.choose(group)] == ["a", "b"]
    assert [sample.output for sample, _ in selection.choose(group)] == ["c"]  # the data has this prompt twice


def test_sft_trains_on_the_kept_responses_after_the_prompts_that_were_sampled(config_file, tiny, cli, tmp_path):
    model = kit.make_model(tmp_path / "chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{{ mood }}{{ tone }}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[a]{% endif %}"
    )
    tokenizer.save_pretrained(model)
    turns = [("assistant", "old"), ("user", "more"), ("assistant", "So:")]
    extras = {"tools": [{"name": "add"}], "chat_template_kwargs": {"tone": "T"}}
    rows = [
        {"prompt": [{"role": role, "content": text} for role, text in [("user", f"q{n}"), *turns]], **extras}
        for n in range(6)
    ]
    config = config_file(
        model={"name": model, "template_options": {"mood": "M"}},
        datasets=[{"path": kit.write_lines(tmp_path / "p.jsonl", rows), "system": "sys"}],
        sampling={"max_prompt_tokens": 80, "max_new_tokens": 16, "stop": list("aeiost")},
    )
    printed = cli("generate", model, "--configs", config, "--samples", 8, "--keep-best", 1, "--output", "best.jsonl")
    kept, chat = kit.read_lines("best.jsonl"), describe(model).chat_format("auto", True)
    records = Corpus([Source(load_config([{"datasets": ["best.jsonl"]}]).datasets[0])], "sft").first_records(9)
    assert len(kept) == len(records) == 5 and all(row["finished"] for row in kept)
    for row, record in zip(kept, records, strict=True):
        (tokens,) = Encoder(chat, "sft", 128)(record, Counter())
        prompt = f"MTadd[s]sys#[u]{record.opening}#[a]old#[u]more#[a]So:".replace("#", kit.EOS)
        assert tokenizer.decode(tokens.ids[: tokens.targets[0]]) == prompt
        assert tokenizer.decode(tokens.ids[tokens.targets]) == row["completion"][0]["content"] + kit.EOS
    cli(*printed.rpartition("with: rlhf ")[2].split(), "--train.max_tokens", 128, "--model.precision", "fp32")
    assert Path("runs/default/model/model.safetensors").is_file()


def test_wrong_input_is_refused_before_weights_load(config_file, tiny, cli, no_weights):
    Path("mine.jsonl").write_text("mine")
    for command, flags, words in [
        ("eval", "--greedy --samples 2", "all the same"),
        ("eval", "--samples 0", "above 0"),
        ("eval", "--pass-at nan", "give a number"),
        ("eval", "--pass-reward leters", "letters"),
        ("eval", "--rewards []", "no reward is set"),
        ("eval", f"--rewards.0.function {kit.REWARDS}:needs_answer", "answer"),
        ("generate", "--output mine.jsonl", "there already"),
        ("generate", "--output nowhere/a.jsonl", "folder that exists"),
        ("generate", "--output a.jsonl --keep-best 2", "--samples"),
        ("generate", "--output a.jsonl --datasets.0.use eval", "No training prompts"),
    ]:
        assert words in cli(command, tiny(), "--configs", config_file(), *flags.split(), status=2)
    assert Path("mine.jsonl").read_text() == "mine" and not Path("a.jsonl").exists()


def test_a_model_that_the_run_has_trained_past_is_warned_of(trained, recipe, cli):
    def fail(event):
        assert event.iteration < 3

    assert "has trained on" not in cli("eval", trained())
    with pytest.raises(rlhf.RunError):
        rlhf.train(recipe(train__resume=True, rl__iterations=5), callbacks=fail)
    assert f"For the newer weights name {Path.cwd()}/run/checkpoints/000003" in cli("eval", "run")
    rlhf.train(recipe(train__resume=True, rl__iterations=3, train__checkpoint_every=1))
    assert "has trained on" not in cli("eval", "run")


def test_a_revision_that_would_not_apply_is_refused(trained, cli):
    assert "give `--model.name run` too" in cli("eval", trained(), "--model.revision", "v2", status=2)
