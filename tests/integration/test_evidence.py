"""Watched rewards, the alarm, early stopping, a reward model's verdict, and sweeps."""

import json
import re
from pathlib import Path

import kit
import pytest

import rlhf

LEARNS = {"rl": {"iterations": 6, "rollouts": 16, "epochs": 2, "kl_coef": 0}, "guards__max_kl": None}
LEARNS |= {"train": {"batch_size": 16, "eval_every": 1, "eval_size": 32}, "optimizer__lr": 1e-2}
WATCHED = [kit.reward("letters"), kit.reward("letters", name="opposite", weight=-1, use="eval")]


def test_a_watched_reward_is_scored_only_in_evaluations_and_changes_no_weight(recipe, trained):
    sizes = []
    watched = {"function": lambda outputs: sizes.append(len(outputs)) or [7] * len(outputs), "name": "w", "use": "eval"}
    result = rlhf.train(recipe(), rewards=[kit.reward("letters"), watched])
    assert sizes == [4, 6, 6] and result.metrics[-1]["reward/parts/w"] == 7  # the trial, and two evaluations
    assert result.metrics[-1]["reward/mean"] == result.metrics[-1]["reward/parts/letters"]
    assert kit.largest_gap("run", trained(output="plain")) == 0


def test_the_alarm_the_best_export_and_early_stopping_follow_a_watched_reward(train, cli, caplog, charts):
    settings = {"train__best_by": "opposite", "train__export": "best", "train__patience": 4}
    data = [{"path": kit.write_lines(Path("prompts.jsonl"), [{"prompt": p} for p in kit.PROMPTS]), "val_split": 0.8}]
    metrics = train(**LEARNS, **settings, datasets=data, rewards=WATCHED).metrics
    assert caplog.text.count("Over-optimisation") == 1 and metrics[-1]["over_optimised/opposite"] == 1
    best = min(metrics[1:], key=lambda row: row["reward/mean"])
    assert (metrics[-1]["stopped"], metrics[-1]["iteration"]) == (1, best["iteration"] + 4)
    assert f'reward/mean": {best["reward/mean"]}' in cli("eval", "run", "--json")
    assert "no better than the model that the run started from" in caplog.text
    card = Path("run/model/README.md").read_text()
    assert f"weights after iteration {best['iteration']}," in card and f"| {best['reward/mean']:.3f} |" in card
    page = Path("run/report.html").read_text()
    assert "Trained reward and opposite, against KL" in page and "while opposite got worse" in page
    assert "Win rate of B by the judge" in cli("compare", "run", "run", "--samples", 4)


def test_the_alarm_and_the_patience_outlast_a_resume(train):
    settings = LEARNS | {"rewards": WATCHED, "train__best_by": "opposite", "train__patience": 4}
    train(output="whole", **settings)
    train(**settings, rl__iterations=3)
    train(**settings, train__resume=True)
    assert kit.untimed("run") == kit.untimed("whole")
    with pytest.raises(rlhf.InputError, match="whether lower is better"):
        train(**settings | {"rewards": [WATCHED[0], WATCHED[1] | {"weight": 1}]}, train__resume=True)


def scripted(*scores):
    """A reward that gives each evaluation the next of these."""
    left = list(scores)
    return {
        "function": lambda outputs: [left.pop(0) if len(outputs) > 4 else 0] * len(outputs),
        "name": "w",
        "use": "eval",
    }


BY_SCRIPT = {"train__best_by": "w", "train__export": "best", "train__eval_every": 1, "rl__epochs": 1}


def test_scores_under_other_evaluation_settings_do_not_compete(recipe, caplog):
    rlhf.train(recipe(**BY_SCRIPT), rewards=[kit.reward("letters"), scripted(0, 9, 8)])
    later = recipe(**BY_SCRIPT, train__resume=True, train__patience=2, rl__iterations=5, evaluation__max_new_tokens=2)
    result = rlhf.train(later, rewards=[kit.reward("letters"), scripted(1, 3, 2)])
    assert "another `max_new_tokens`" in caplog.text and result.metrics[-1]["iteration"] == 5
    assert "weights after iteration 4," in Path("run/model/README.md").read_text()
    assert Path("run/checkpoints/000001").exists() and not Path("run/checkpoints/000003").exists()


def test_an_eval_size_that_evaluates_the_same_examples_keeps_the_scores(train, caplog):
    train("sft", train__max_steps=1, train__eval_size=500, train__export="best")
    train("sft", train__max_steps=1, train__eval_size=600, train__export="best", train__resume=True)
    assert "no longer count" not in caplog.text
    train("sft", train__max_steps=1, train__eval_size=2, train__export="best", train__resume=True)
    assert "another `eval_size`" in caplog.text


def test_a_better_checkpoint_that_stayed_in_the_first_folder_is_named(recipe, caplog):
    rlhf.train(recipe(**BY_SCRIPT), rewards=[kit.reward("letters"), scripted(0, 9, 8)])
    assert "scored higher" not in caplog.text
    later = recipe(output="second", **BY_SCRIPT, train__resume="run", rl__iterations=3)
    rlhf.train(later, rewards=[kit.reward("letters"), scripted(1)])
    assert "scored higher, 9 against 8" in caplog.text


def test_a_best_by_that_scores_nothing_is_named(recipe, caplog):
    with pytest.raises(rlhf.RunError, match="no evaluation has a score from `w`"):
        rlhf.train(recipe(**BY_SCRIPT), rewards=[kit.reward("letters"), scripted(None, None, None)])
    assert caplog.text.count("scored none of the held-out prompts") == 1


def test_rewards_that_cannot_serve_are_refused(train, no_weights):
    with pytest.raises(rlhf.InputError, match=r"(?s)none is left to train on.*no reward `oposite`. Did you mean"):
        train(rewards=WATCHED[1:], train__best_by="oposite")


@pytest.mark.parametrize("length_tells", [False, True])
def test_a_reward_model_no_better_than_length_is_warned_of_wherever_it_is_used(train, cli, caplog, length_tells):
    rows = [
        {"prompt": p, "chosen": " the story", "rejected": " zzz" * (1 if length_tells or i % 2 else 4)}
        for i, p in enumerate(kit.PROMPTS)
    ]
    data = [{"path": kit.write_lines(Path("pairs.jsonl"), rows), "val_split": 0.5}]
    train("rm", "judge", datasets=data, train__eval_size=40, train__epochs=3)
    assert ("not shown to be better than going by length" in caplog.text) == length_tells
    cli("export", "judge", "--output", "exported")
    for model in ("judge", "exported", *map(str, Path("judge/checkpoints").iterdir())):
        caplog.clear()
        train(
            output=f"run/{len(model)}",
            rewards=[{"model": model}],
            rl={"iterations": 1, "rollouts": 4, "epochs": 1},
            overwrite=True,
        )
        assert (f"`{Path(model).absolute()}` is not shown to be better" in caplog.text) == length_tells


def test_generated_pairs_train_a_reward_model(trained, train, cli):
    flags = ["--samples", 8, "--pairs", 0.005, "--sampling.stop", " ", "--output", "pairs.jsonl"]
    printed = cli("generate", trained(), *flags)
    rows = kit.read_lines("pairs.jsonl")
    assert "model-labelled pairs" in printed and "too close to call" in printed
    assert all(row["rewards"][0] > row["rewards"][1] + 0.005 and row["prompt"] in kit.PROMPTS for row in rows)
    assert train("rm", "judge", datasets=["pairs.jsonl"], train__max_steps=1).metrics[-1]["grad_norm"] > 0


@pytest.fixture
def sweep(cli, config_file):
    config = config_file("sft", "sweep", train__eval_every=1, train__max_steps=3, train__eval_size=2)

    def run(
        trials, space="optimizer: {lr: {low: 1e-5, high: 1e-2, log: true}}\ntrain.batch_size: [2, 4]", *flags, status=0
    ):
        Path("space.yaml").write_text(space)
        return cli(
            "sweep", "sft", "--configs", config, "--space", "space.yaml", "--trials", trials, *flags, status=status
        )

    return run


def test_a_sweep_prunes_resumes_a_killed_trial_and_reports(sweep, monkeypatch):
    sweep(3)
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.sweep.Sweep._tell", lambda *_: exit(9))
        with pytest.raises(SystemExit):
            sweep(7)
    config = Path("sweep/trial_004/config.yaml").read_text()
    printed = sweep(7, Path("space.yaml").read_text(), "--train.resume", "true")
    folders = sorted(Path("sweep").glob("trial_*"))
    assert len(folders) == 7 and "Resumed from" in printed and Path("sweep/trial_004/config.yaml").read_text() == config
    last = {folder.name: kit.read_lines(folder / "metrics.jsonl")[-1] for folder in folders}
    assert "pruned" in printed and any(row.get("stopped") for row in last.values())
    assert f"{min(last, key=lambda name: last[name]['eval/loss'])}: --optimizer.lr" in printed
    assert all(name in Path("sweep/report.html").read_text() for name in last)
    assert "another config or space" in sweep(8, "seed: [1, 2]", status=2)
    Path("sweep/sweep.jsonl").unlink()
    assert "trial_001 is left from another sweep" in sweep(8, "seed: [1, 2]", status=2)


def test_a_sweep_over_models_needs_no_other_and_refuses_changed_data(sweep, tiny):
    flags = "--model.name", "null", "--datasets.0.path", kit.write_lines(Path("data.jsonl"), kit.CHATS)
    assert "The best is" in sweep(1, space := f"model.name: [{tiny()}]", *flags)
    kit.write_lines(Path("data.jsonl"), kit.CHATS[1:])
    assert "The data has changed" in sweep(2, space, *flags, status=2)


def test_a_value_that_preflight_refuses_fails_only_its_trial(sweep):
    printed = sweep(3, "train.max_tokens: [100000, 32]")
    assert "positions. Lower it" in printed and re.search(r"The best is .*: --train.max_tokens 32", printed)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("optimizer.lrr: [1]", "Did you mean"),
        ("optimizer.lr: 1e-3", "a list of choices, or two numbers"),
        ("optimizer.lr: {low: 0, high: 1, log: true}", "with `log` above 0"),
        ("optimizer.lr: {low: -1, high: 1}", "optimizer.lr"),
        ("train.batch_size: {low: 1, high: 2.5}", "train.batch_size"),
        ("output_dir: [a, b]", "the sweep sets itself"),
        ("{}", "names no key"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(sweep, space, message):
    assert message in sweep(1, space, status=2) and not Path("sweep").exists()


def test_a_sweep_keeps_a_users_files(sweep):
    Path("sweep").mkdir()
    Path("sweep/sweep.jsonl").write_text(mine := json.dumps({"mine": 1}))
    assert "files that no sweep wrote" in sweep(1, status=2) and Path("sweep/sweep.jsonl").read_text() == mine
