"""What a run does about the lengths and rates that nobody set."""

import json
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
import templates
import transformers
from conversations import assistant, user

import rlhf
from rlhf.config import load_config
from rlhf.config.yaml_files import read_yaml
from rlhf.data.encoding import sequences_of
from rlhf.jobs.preflight.defaults import Defaults
from rlhf.jobs.preflight.early_checks import Given
from rlhf.jobs.run import checked_job
from rlhf.models.io.checkpoint import state_checksum

CONTEXT = 128
LENGTH = {"function": "reward_models.rules:length"}


@pytest.fixture
def model_with(tiny):
    """A tiny model with a tokenizer of single bytes, so that a text has as many tokens as letters."""

    def make(shape="plain turns", context=CONTEXT, **options):
        folder = shutil.copytree(
            tiny(tokens=265, max_position_embeddings=context, **options), f"m{len(list(Path().iterdir()))}"
        )
        templates.tokenizer(shape).save_pretrained(folder)
        return str(folder)

    return make


def checked(trainer, name, rows, **overrides):
    base = {"model": {"name": name}, "rewards": [LENGTH] * (trainer == "rl")}
    base |= {"distill": {"teacher": name}} if trainer == "distill" else {}
    config = load_config([base], {key.replace("__", "."): value for key, value in overrides.items()})
    return checked_job(trainer, config, Given(rows))


def texts(job, example):
    return [job.chat.decode(list(tokens.ids), keep_special=True) for tokens in sequences_of(example)]


def drawn_rows(seed):
    """Questions and replies of 1 token to 3 contexts, among enough short ones that the run is not refused."""
    random, rows = np.random.default_rng(seed), []
    for index in range(200):
        longest = 3 * CONTEXT if index < 30 else 16
        question, reply, earlier = (
            int(longest ** random.random()) + (longest - 1) * (random.random() < 0.1) for _ in "qre"
        )
        before = [user(f"{index}" + "e" * earlier), assistant("f" * earlier)] * (index % 2)
        prompt = [*before, user(("Q" + f"{index}" + "q" * question)[:question])]
        good, bad = "R" + "r" * (reply - 1), "S" * int(random.integers(1, 9))
        rows.append({"prompt": prompt, "chosen": good, "rejected": bad, "index": index})
    return rows


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("trainer", ["rl", "sft", "rm", "dpo", "distill"])
def test_with_no_limit_set_no_message_is_cut_and_every_record_is_kept_or_counted(model_with, trainer, seed):
    job = checked(trainer, model_with(), rows := drawn_rows(seed))
    (tally,), examples = job.corpus.tallies, [*job.train, *job.held_out]
    assert len(examples) + tally.dropped.total() == len(rows) and tally.too_long == tally.dropped.total() > 0
    assert tally.cut.total() > 0
    opening, closing = "<|open|>user\n", "<|close|>\n<|open|>assistant\n"
    endings = {
        opening + row["prompt"][-1]["content"] + closing + ("" if trainer == "rl" else f"{row[side]}<|close|>\n")
        for row in rows
        for side in ("chosen", "rejected")
    }
    for example in examples:
        assert all(len(tokens) <= CONTEXT for tokens in sequences_of(example))
        assert all(text[text.rindex(opening) :] in endings for text in texts(job, example))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("trainer", ["rl", "sft", "dpo"])
def test_a_limit_that_is_set_cuts_neither_a_whole_question_nor_the_start_of_a_reply(model_with, trainer, side):
    limits = {"sampling__max_prompt_tokens" if trainer == "rl" else "train__max_tokens": 48}
    job = checked(trainer, model_with(), rows := drawn_rows(0), train__truncation_side=side, **limits)
    examples = [*job.train, *job.held_out]
    assert len(examples) + job.corpus.tallies[0].dropped.total() == len(rows)
    assert side == "right" or len(examples) == len(rows)
    for text in (text for example in examples for text in texts(job, example)):
        question, _, reply = text.rpartition("<|open|>user\n")[2].partition("<|close|>\n<|open|>assistant\n")
        assert question and (trainer == "rl" or reply[0] in "RSf")
        assert trainer != "rl" or question.strip("Qq0123456789") == ""


def test_a_long_rejected_reply_leaves_both_sides_their_prompt(model_with):
    rows = [{"prompt": f"Question {n}?", "chosen": "Yes.", "rejected": "No" * 200} for n in range(9)]
    job = checked("dpo", model_with(), rows, train__max_tokens=64)
    assert all(
        "Question" in text and text.count("assistant\nNo") == side
        for side, text in enumerate(texts(job, job.train.first(1)[0]))
    )


def test_data_of_which_over_a_fifth_is_too_long_is_refused(model_with):
    rows = [{"prompt": f"q{n}", "completion": "r" * (300 if n < 3 else 3)} for n in range(10)]
    with pytest.raises(rlhf.InputError, match=r"3 left out \(longer than 128 tokens\).*truncation_side: left"):
        checked("sft", model_with(), rows)
    assert checked("sft", model_with(), rows[1:] + rows[3:]).corpus.tallies[0].too_long == 2


@pytest.mark.parametrize(
    ("shape", "options", "context", "prompt", "response"),
    [
        (templates._turns("{{ m.content }}"), {}, 8192, 10, 1024),
        ("keeps the last reasoning", {}, 8192, 10, 4096),
        ("keeps the last reasoning", {"template_options": {"enable_thinking": False}}, 8192, 10, 1024),
        ("plain turns", {"chat_format": "plain"}, 8192, 10, 256),
        ("plain turns", {"chat_format": "plain"}, 400, 300, 99),  # with the start token, the prompts have 301
    ],
)
def test_a_response_gets_the_room_that_its_format_needs(model_with, shape, options, context, prompt, response):
    options = {f"model__{key}": value for key, value in options.items()}
    job = checked("rl", model_with(shape, context), [f"{n:0{prompt}}" for n in range(20)], **options)
    settings = job.config.sampling
    assert (settings.max_new_tokens, settings.max_prompt_tokens) == (response, context - response)
    assert not job.corpus.tallies[0].cut and not job.corpus.tallies[0].dropped


def test_unset_limits_fit_a_reward_model_and_set_ones_that_cannot_are_refused(model_with, tiny):
    name, reward = model_with(context=4096), [{"model": tiny(labels=1)}]
    job = checked("rl", name, ["a", "b"], rewards=reward)
    assert 64 < job.config.sampling.max_prompt_tokens + job.config.sampling.max_new_tokens <= CONTEXT
    cutting = checked("rl", name, ["a", "b"], rewards=[reward[0] | {"max_tokens": 100}])
    assert cutting.config.sampling.max_new_tokens == 50
    with pytest.raises(rlhf.InputError, match=r"reads 128 tokens, and a prompt and its response may have 14\d"):
        checked("rl", name, ["a", "b"], rewards=reward, sampling={"max_prompt_tokens": 64, "max_new_tokens": 128})


def test_a_run_prints_and_stores_what_it_chose_and_its_stored_config_runs_alike(model_with, cli):
    rows = drawn_rows(0)
    flags = ["--model.name", model_with(), "--datasets.0.path", kit.write_lines(Path("a.jsonl"), rows)]
    printed = cli("sft", *flags, "--train.max_steps", 2, "--output_dir", "run")
    assert "Chose train.max_tokens: 128 (all of the model's 128 positions)." in printed
    stored = read_yaml(Path("run/config.yaml"))
    assert (stored["train"]["max_tokens"], stored["optimizer"]["lr"]) == (128, 1e-5)
    assert "Chose" not in cli("sft", "--configs", "run/config.yaml", "--output_dir", "again")
    assert kit.untimed("run") == kit.untimed("again")


def test_a_derived_prompt_limit_follows_a_later_response_limit(tiny, cli):
    flags = [
        "--datasets.0.path",
        kit.write_lines(Path("a.jsonl"), kit.PROMPTS),
        "--rewards.0.function",
        LENGTH["function"],
    ]
    flags += ["--model.name", tiny(), "--rl.rollouts", 4, "--train.batch_size", 4, "--output_dir", "run"]
    cli("rl", *flags, "--rl.iterations", 1, "--sampling.max_new_tokens", 8)
    printed = cli("eval", "run", "--sampling.max_new_tokens", 12)
    assert "Chose sampling.max_prompt_tokens: 116" in printed and "responses were cut at 12 tokens" in printed
    cli("rl", *flags, "--rl.iterations", 2, "--sampling.max_new_tokens", 16, "--train.resume", "true")
    assert read_yaml(Path("run/config.yaml"))["sampling"]["max_prompt_tokens"] == CONTEXT - 16


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("q"), assistant("a", reasoning="Since.")]}, "would drop their reasoning"),
        ({"messages": [user("q"), assistant("a")], "tools": [{"name": "clock"}]}, "would drop their tools"),
        ({"prompt": "<|open|>user\nq<|close|>", "completion": "a"}, "chat_format: raw"),
    ],
)
def test_data_that_does_not_suit_the_format_is_refused_until_the_format_is_named(model_with, row, cause):
    name, rows = model_with(templates._turns("{{ m.content }}").removeprefix(templates._TOOLS), 512), [row] * 9
    with pytest.raises(rlhf.InputError, match=f"{cause}.*`model.chat_format: template`"):
        checked("sft", name, rows)
    assert len(checked("sft", name, rows, model__chat_format="template").train) == 9


def test_a_reward_model_of_a_run_of_the_last_release_reads_as_much_as_it_did(tiny):
    transformers.AutoTokenizer.from_pretrained(
        shutil.copytree(tiny(labels=1), "rm"), model_max_length=64
    ).save_pretrained("rm")
    job = checked("rl", tiny(), ["a", "b"], rewards=[{"model": "rm"}])
    for rules, limit in ((1, 64), (2, None)):
        defaults = Defaults(job.config, job.description, job.chat)
        defaults.keep(job.config, rules)
        assert defaults.config.rewards[0].max_tokens == limit


def test_most_of_a_chat_models_first_evaluation_being_cut_stops_it(model_with, cli):
    flags = ["--datasets.0.path", kit.write_lines(Path("a.jsonl"), kit.PROMPTS[::3]), "--sampling.min_new_tokens", 20]
    flags += ["--rewards.0.function", LENGTH["function"], "--sampling.top_k", 1]
    name = model_with(context=96)
    for command in (["eval", name], ["rl", "--model.name", name]):
        assert "Set `sampling.max_new_tokens`" in cli(*command, *flags, status=1)
    assert not Path("runs/default/model").exists()
    cli("eval", name, *flags, "--sampling.max_new_tokens", 24)


def test_the_logs_and_rlhf_data_show_what_the_model_gets(model_with, train, cli):
    rows = [{"messages": [user("old" * 20), assistant("older"), user("x" * 40 + f"end{n}")]} for n in range(9)]
    name, path = model_with(), kit.write_lines(Path("a.jsonl"), rows)
    train(model__name=name, datasets=[path], rl__iterations=1)
    (message, _), prompt = (
        kit.read_lines("run/rollouts.jsonl")[0]["messages"],
        kit.read_lines("run/samples.jsonl")[0]["prompt"],
    )
    assert message["content"][:-1] == prompt[:-1] == "x" * 9 + "end"
    assert f"user\n{'x' * 9}end0<|close|>" in cli("data", path, "--model", name, "--max-tokens", 32)
    assert "old" not in cli("data", path, "--model", name).rpartition("format of")[2]


@pytest.mark.parametrize(
    ("trainer", "options", "rates"),
    [
        ("sft", {}, (1e-5, "auto")),
        ("sft", {"model__lora": {}}, (2e-4, "auto")),
        ("dpo", {"model__lora": {}}, (1e-4, "auto")),
        ("rm", {}, (1e-5, 1e-3)),
        ("rl", {}, (1e-5, 2e-3)),
        ("rl", {"optimizer__lr": 0}, (0, None)),
        ("rl", {"optimizer__head_lr": None}, (1e-5, None)),
    ],
)
def test_unset_rates_follow_what_trains(tiny, trainer, options, rates):
    optimizer = checked(trainer, tiny(), kit.PAIRS, **options).config.optimizer
    assert (optimizer.lr, optimizer.head_lr) == rates


def test_a_large_policy_and_its_wide_head_get_lower_rates(tiny, monkeypatch):
    monkeypatch.setattr("rlhf.jobs.preflight.machine.check_disk", lambda *_: None)
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 12}
    transformers.AutoConfig.from_pretrained(shutil.copytree(tiny("llama"), "large"), **sizes).save_pretrained("large")
    optimizer = checked("rl", "large", kit.PROMPTS).config.optimizer
    assert (optimizer.lr, optimizer.head_lr) == (1e-6, 2e-3)  # the value head allows for the width itself
    assert checked("rm", "large", kit.PAIRS).config.optimizer.head_lr == 1.3e-4


def test_a_run_of_the_last_release_resumes_with_its_own_values_and_its_own_split(tiny, monkeypatch):
    """Its checkpoint is made here: with that release's defaults spelled out, and without what it did not store."""
    shots = [user("1 + 1?"), assistant("2")]
    rows = [{"prompt": [*shots, user(f"{n} + 1?")]} for n in range(30)]
    rows += [{"prompt": [user(f"{n}?")], "context": "Some."} for n in range(10)]
    base = {"model": {"name": tiny(), "precision": "fp32"}, "datasets": [kit.write_lines(Path("a.jsonl"), rows)]}
    base |= {"rewards": [kit.reward("letters")], "train": {"batch_size": 4}}
    base |= {"rl": {"rollouts": 8, "epochs": 1, "iterations": 2}}
    then = {"sampling": {"max_prompt_tokens": 64, "max_new_tokens": 6}, "rl.lam": 0.95, "train.export": "last"}
    then |= {"optimizer": {"lr": 1e-3, "head_lr": None}, "train.truncation_side": "left"}
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.jobs.preflight.early_checks.RULES", 1)
        rlhf.train(base, overrides=then | {"output_dir": "whole"})
        rlhf.train(base, overrides=then | {"output_dir": "run", "rl.iterations": 1})
    path = Path("run/checkpoints/000001/state.json")
    state = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("checksum", "data_rules")}
    path.write_text(json.dumps(state | {"checksum": state_checksum(state)}, indent=1))
    result = rlhf.train(base, overrides={"output_dir": "run", "train.resume": True})
    assert (result.config.rl.lam, result.config.sampling.max_new_tokens) == (0.95, 6)
    assert kit.largest_gap("whole", "run") == 0


def test_the_dialects_keep_their_own_defaults():
    foreign = {"method": {"name": "ppoconfig"}, "model": {"model_path": "m"}, "train": {"seq_length": 64}}
    config = load_config([foreign])
    assert (config.rl.lam, config.optimizer.lr, config.optimizer.head_lr) == (0.95, 1e-5, "auto")
    assert (config.rl.scale_reward, config.rl.value_clip_range) == ("none", 0.2)
    config = load_config([{"model_name": "m", "peft_model": True}], trainer="sft")
    assert (config.optimizer.lr, config.train.max_tokens, config.train.export) == (1e-5, 512, "last")
    assert config.optimizer.head_lr is None


@pytest.mark.parametrize(("every", "counted"), [(1, True), (0, False)])
def test_the_estimate_counts_the_snapshot_of_a_checkpoint_that_training_outlasts(tiny, monkeypatch, every, counted):
    estimates = []
    monkeypatch.setattr("rlhf.jobs.preflight.machine.report_memory", lambda estimate, *_: estimates.append(estimate))
    job = checked("sft", tiny(), kit.CHATS, train={"checkpoint_every": every, "eval_every": 0, "batch_size": 2})
    assert estimates[0].snapshot == counted * 12 * job.size.trainable
