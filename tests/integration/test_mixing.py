"""Several data sets in one run, each with its weight, its rewards, and its tools, environment or agent."""

import json
from collections import Counter
from pathlib import Path

import kit
import numpy as np
import pytest
import sample_agents
import sample_environments
import templates
from pytest import approx

import rlhf
from rlhf.errors import InputError, RunError
from rlhf.jobs import run as runner

REWARDS = [kit.reward("low_token", name="low"), kit.reward("high_token", name="high")]


@pytest.fixture
def two_tasks():
    """One task wants low token ids and pays up to 1. The other wants high ones, and pays from 500 to 600."""
    low = [{"prompt": f"{prompt} {n} a", "below": 120} for prompt in kit.PROMPTS for n in range(3)]
    high = [{"question": f"{prompt} {n}?", "above": 220} for prompt in kit.PROMPTS for n in range(2)]

    def datasets(**high_keys):
        return [
            {"path": kit.write_lines("low.jsonl", low), "weight": 3, "rewards": ["low"], "val_split": 0.25},
            {"path": kit.write_lines("high.jsonl", high), "rewards": ["high"], "val_split": 0.25} | high_keys,
        ]

    return datasets


@pytest.mark.parametrize("algorithm", ["rloo", "ppo", *kit.long("grpo", "reinforce_pp", "dr_grpo")])
def test_both_tasks_improve_whatever_their_scales_and_get_their_shares(train, tiny, two_tasks, algorithm):
    result = train(
        model__name=tiny(initializer_range=0.05),
        datasets=two_tasks(),
        rewards=REWARDS,
        rl={"algorithm": algorithm, "iterations": 20, "rollouts": 176, "epochs": 1},
        sampling={"max_prompt_tokens": 64, "max_new_tokens": 1},
        train={"batch_size": 88, "eval_size": 64, "eval_every": 0, "checkpoint_every": 0},
        optimizer__lr=5e-3,
    )
    first, *others, last = result.metrics
    assert last["reward/datasets/low"] > first["reward/datasets/low"] + 0.15
    assert last["reward/datasets/high"] > first["reward/datasets/high"] + 15
    assert np.mean([row["rollout/share/datasets/low"] for row in others]) == approx(0.75, abs=0.005)
    assert all(row["rollout_scores/datasets/high"] >= 500 > row["rollout_scores/datasets/low"] for row in others)
    assert all(row["parts"].keys() == {row["dataset"]} for row in kit.read_lines("run/rollouts.jsonl"))


@pytest.mark.parametrize("algorithm", ["ppo", "dr_grpo"])
def test_the_update_does_not_depend_on_a_data_sets_units(train, two_tasks, algorithm):
    other = [REWARDS[0], kit.reward("high_token", name="high", args={"least": -3, "pay": 0.5})]
    settings = {"datasets": two_tasks(), "rl": {"algorithm": algorithm, "iterations": 2, "rollouts": 32, "epochs": 1}}
    for output, rewards in {"large": REWARDS, "small": other}.items():
        train(output=output, rewards=rewards, optimizer__eps=1e-4, **settings)
    assert kit.largest_gap("large", "small") < 1e-5


@pytest.mark.parametrize("algorithm", ["ppo", "dapo"])
def test_a_mixed_run_with_a_curriculum_resumes_bit_for_bit(train, two_tasks, algorithm):
    datasets = [spec | {"size": 4} for spec in two_tasks()]
    settings = {"datasets": datasets, "rewards": REWARDS, "sampling__max_new_tokens": 1, "train__eval_every": 4}
    rl = {"algorithm": algorithm, "curriculum": True, "rollouts": 8, "epochs": 1, "iterations": 8}
    rl |= {"group_size": 2} if algorithm == "dapo" else {}
    once = train(output="once", rl=rl, **settings)
    train(output="twice", rl=rl | {"iterations": 4}, **settings)
    train(output="twice", rl=rl, train__resume=True, **settings)
    assert once.metrics[-1]["curriculum/skipped"] > once.metrics[4]["curriculum/skipped"] > 0
    assert kit.largest_gap("once", "twice") == 0 and kit.untimed("once") == kit.untimed("twice")


def test_the_curriculum_favours_what_can_be_learnt_and_drops_nothing(train):
    """Of twenty prompts, eight are always solved and eight never."""
    limits = [320] * 8 + [0] * 8 + [160] * 4
    rows = [{"prompt": prompt, "below": below} for prompt, below in zip(kit.PROMPTS, limits, strict=False)]
    train(
        datasets=[{"path": kit.write_lines("uneven.jsonl", rows), "use": "train"}],
        rewards=REWARDS[:1],
        rl={"algorithm": "grpo", "curriculum": True, "iterations": 20, "rollouts": 64, "epochs": 1, "kl_coef": 0}
        | {"logged_rollouts": 64},
        sampling={"max_prompt_tokens": 64, "max_new_tokens": 1},
        train={"batch_size": 64, "eval_every": 0, "checkpoint_every": 0},
        optimizer__lr=0,
    )
    later = Counter(row["messages"][0]["content"] for row in kit.read_lines("run/rollouts.jsonl")[256:])
    assert sum(later[row["prompt"]] for row in rows[16:]) > 0.55 * later.total()  # they are a fifth of the prompts
    assert sum(later[row["prompt"]] > 0 for row in rows[:16]) >= 14


def test_each_data_set_runs_its_own_episodes(train, tiny, cli):
    templates.tokenizer("plain turns").save_pretrained("tokenizer")
    own = sample_environments.__file__
    setups = {
        "plain": {},
        "game": {"environment": f"{own}:Uneven", "rewards": []},
        "counter": {"environment": f"{own}:Counter", "rewards": ["environment"]},
        "agent": {"agent": f"{sample_agents.__file__}:follows", "rewards": []},
    }
    columns = {"game": {"echo": "abc"}, "agent": {"moves": ["extend"]}}
    datasets = [
        {
            "path": kit.write_lines(
                f"{name}.jsonl", [{"prompt": f"{p} {name}"} | columns.get(name, {}) for p in kit.PROMPTS[:9]]
            )
        }
        | {"weight": 1, **keys}
        for name, keys in setups.items()
    ]
    model = {"name": tiny("llama", max_position_embeddings=1024), "tokenizer": "tokenizer", "precision": "fp32"}
    sampling = {"max_prompt_tokens": 512, "max_new_tokens": 4, "max_turns": 3}
    result = train(datasets=datasets, model=model, sampling=sampling, rl__iterations=1, rl__epochs=1)
    assert result.metrics[1]["policy/sampler_drift"] < 1e-4
    rows = {row["dataset"]: row for row in kit.read_lines("run/rollouts.jsonl")}
    assert {name: (next(iter(row["parts"])), len(row["messages"])) for name, row in rows.items()} == {
        "plain": ("letters", 2),
        "game": ("environment", 6),
        "counter": ("environment", 2),
        "agent": ("agent", 4),
    }
    job = runner.checked_job("rl", result.config.model_copy(update={"output_dir": "other"}))
    assert {prompt.record.dataset for prompt in job.train if "increment" in job.chat.decode(prompt.ids)} == {"counter"}
    printed = cli("eval", "run")
    assert all(name in printed.partition("Data sets")[2] for name in setups)


def test_each_data_set_is_in_the_rollout_log(train, two_tasks):
    train(datasets=two_tasks(), rewards=REWARDS, rl__logged_rollouts=1, rl__iterations=1)
    assert [row["dataset"] for row in kit.read_lines("run/rollouts.jsonl")] == ["low", "high"]


def test_eval_gives_each_data_set_its_own_pass_rate(train, two_tasks, cli):
    rewards = [REWARDS[0], kit.reward("high_token", name="high", args={"least": 0, "pay": 1})]
    trained = train(datasets=two_tasks(), rewards=rewards, rl__iterations=1, train__eval_size=None).metrics[-1]
    found = json.loads(cli("eval", "run", "--samples", 1, "--json").splitlines()[0])
    for name in ("low", "high"):
        assert found[f"pass@1/datasets/{name}"] == found[f"reward/datasets/{name}"]
        assert found[f"reward/datasets/{name}"] == approx(trained[f"reward/datasets/{name}"])
    assert found["pass@1"] is None


def test_compare_and_generate_keep_each_rewards_data_sets(train, two_tasks, cli):
    """The watched reward comes first and shares a function's name, so leaving it out would rename the other."""
    rewards = [kit.reward("high_token", use="eval", args={"least": -9}), kit.reward("high_token"), REWARDS[0]]
    result = train(datasets=two_tasks(rewards=["high_token", "high_token_2"]), rewards=rewards, rl__iterations=1)
    cli("generate", "run", "--prompts", 12, "--output", "samples.jsonl")
    assert {row["reward"] >= 500 for row in kit.read_lines("samples.jsonl")} == {True, False}
    assert "judge" in cli("compare", result.config.model.name, "run", "--samples", 8)


def test_a_renamed_file_keeps_its_scale_and_what_was_drawn_ahead_is_kept(train, two_tasks):
    rl = {"algorithm": "rloo", "curriculum": True, "staleness": 1, "rollouts": 16, "epochs": 1, "iterations": 6}
    datasets = [spec | {"size": 5} for spec in two_tasks()]
    settings = {"rewards": REWARDS, "rl": rl, "sampling__max_new_tokens": 1, "optimizer__lr": 0}
    train(output="once", datasets=datasets, train__checkpoint_every=4, **settings)
    datasets[1]["path"] = str(Path("high.jsonl").rename("renamed.jsonl"))
    train(output="twice", datasets=datasets, train__resume="once/checkpoints/000004", **settings)
    once, twice = (kit.read_lines(f"{run}/rollouts.jsonl")[-32:] for run in ("once", "twice"))
    assert [row["messages"] for row in once] == [row["messages"] for row in twice]
    states = [
        json.loads(Path(run, "checkpoints/000006/state.json").read_text())["algorithm"] for run in ("once", "twice")
    ]
    assert states[0]["datasets"]["high"] == states[1]["datasets"]["renamed"]


def test_a_downloaded_runs_command_is_not_run(cli):
    Path("other").mkdir()
    Path("other/config.yaml").write_text("datasets: [{path: a.jsonl, agent: {command: touch ran}}]")
    assert "would run or call touch ran" in cli("eval", "other", status=2)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"rewards": ["hihg"]}, "`high`: there is no reward `hihg`. Did you mean `high`"),
        ({"rewards": []}, "No reward scores the data set `high`"),
        ({"rewards": ["low"]}, "The data set `high`: The reward `low` needs `below`"),
        ({"name": "low"}, "Two data sets are named `low`"),
        ({"weight": 0}, "weight` should be greater than 0"),
        ({"weight": 1, "use": "eval"}, "has none"),
    ],
)
def test_a_wrong_mixture_is_refused_before_any_weights_load(train, two_tasks, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        train(datasets=two_tasks(**keys), rewards=REWARDS)


def test_a_data_set_without_the_only_rewards_column_is_refused(train, no_weights):
    sums = kit.write_lines("sums.jsonl", [{"prompt": prompt, "answer": "4"} for prompt in kit.PROMPTS[:20]])
    chats = kit.write_lines("chats.jsonl", [{"prompt": prompt} for prompt in kit.PROMPTS[20:]])
    with pytest.raises(InputError, match="No reward scores the data set `chats`, which has no column `answer`"):
        train(datasets=[sums, chats], rewards=[{"function": "reward_models.rules:final_answer"}])


def test_a_data_set_that_is_never_scored_stops_the_run(recipe, two_tasks):
    rewards = [{"function": lambda outputs: [None] * len(outputs), "name": "high"}, REWARDS[0]]
    config = recipe(datasets=two_tasks(weight=2), rl={"iterations": 9, "rollouts": 64, "epochs": 1}, optimizer__lr=0)
    with pytest.raises(RunError, match="responses of the data set `high` was scored"):
        rlhf.train(config, rewards=rewards, overrides={"sampling.max_new_tokens": 1, "train.batch_size": 64})


@pytest.mark.parametrize("trainer", ["sft", "rm", "dpo", "distill"])
def test_weights_serve_every_trainer_and_a_small_data_set_is_evaluated(recipe, monkeypatch, trainer):
    rows = kit.read_lines(recipe(trainer).datasets[0].path)
    large = [row | {"prompt": f"{row['prompt']} {number}"} for row in rows for number in range(8)]
    small = [row | {"prompt": "? " * (1 + number)} for number, row in enumerate(rows[:6])]
    datasets = [
        {"path": kit.write_lines("large.jsonl", large), "val_split": 0.3},
        {"path": kit.write_lines("small.jsonl", small), "weight": 3},
    ]
    job = runner.checked_job(trainer, recipe(trainer, datasets=datasets, model__chat_format="plain"))
    loop, drawn = runner.assemble(job, runner.load(job)), []
    for index in range(5):
        loop.algorithm.run_round(index, loop.seeds, loop.inference_model, lambda terms: drawn.extend(terms[0].examples))
    texts = [job.chat.decode(getattr(example, "replies", [example])[0].ids.tolist()) for example in drawn]
    assert sum(text.startswith("?") for text in texts) == 15 and len(texts) == 20
    metrics = loop.algorithm.evaluate(loop.seeds, loop.inference_model).metrics
    apart = sorted(metrics[f"eval/loss/datasets/{name}"] for name in ("small", "large"))
    assert apart[0] - 1e-6 <= metrics["eval/loss"] <= apart[1] + 1e-6
