"""A response with no score changes no gradient and no mean, and a run with nothing to learn from stops."""

import json
from dataclasses import replace
from pathlib import Path

import kit
import numpy as np
import pytest
from local_judge import serving
from pytest import approx
from sample_rewards import is_lost

import rlhf
from rlhf.rollout.collector import Collector
from rlhf.types import Tokens


@pytest.fixture(scope="module")
def judge():
    def grade(case, _):
        return (
            "No grade."
            if is_lost(case["response"], "judge") and "Yes" not in case["response"]
            else len(case["response"]) % 11
        )

    with serving(grade) as server:
        yield {"judge": server.url}


def scattered(algorithm, seed, judge):
    """The stop strings finish about half of the responses, and the limit cuts the others."""
    return {
        "rewards": [kit.reward("sometimes_none", args={"seed": seed}), judge | {"weight": 0.1}][: 1 + seed % 2],
        "rl": {"algorithm": algorithm, "rollouts": 16, "epochs": 1, "scale_reward": "running", "logged_rollouts": 16},
        "sampling__stop": [" "],
        "train": {"batch_size": 8, "eval_size": 8},
        "seed": seed,
    }


def spoil_the_unscored(monkeypatch):
    """Gives them other tokens, another length and wild numbers."""
    gather = Collector.gather

    def spoilt(episode):
        if episode.score.scored:
            return episode
        wild = dict.fromkeys(["logprobs", "values", "penalty", "kl", "reference_logprobs"], np.full(5, -1.5))
        score = replace(episode.score, per_token=np.full(5, 100.0))
        return replace(
            episode, segments=[Tokens.of([3, 4], range(9, 14))], versions=np.zeros(5, int), score=score, **wild
        )

    def gather_spoilt(*arguments, **options):
        rollouts = gather(*arguments, **options)
        return replace(rollouts, episodes=list(map(spoilt, rollouts.episodes)))

    monkeypatch.setattr(Collector, "gather", gather_spoilt)


# An odd seed adds a judge and moves the KL into the loss. The quick cases give the methods one seed each, in turn.
QUICK = [("ppo", 1), ("grpo", 0), *((name, index % 2) for index, name in enumerate(kit.REWARD_METHODS))]
CASES = [(name, seed) for name in kit.REWARD_METHODS for seed in range(6)]


@pytest.mark.parametrize(("algorithm", "seed"), [case if case in QUICK else kit.long(case)[0] for case in CASES])
def test_an_unscored_response_changes_no_gradient_and_no_mean(train, monkeypatch, judge, algorithm, seed):
    options = scattered(algorithm, seed, judge)
    options["rl"] |= {"kl_coef": 0.1, "kl_target": 0.01, "kl_horizon": 16, "kl_in": ["reward", "loss"][seed % 2]}
    metrics = train(output="plain", **options).metrics
    spoil_the_unscored(monkeypatch)
    train(output="spoilt", **options)
    assert kit.largest_gap("plain", "spoilt") == 0 and kit.untimed("plain") == kit.untimed("spoilt")
    rows = kit.read_lines("plain/rollouts.jsonl")
    assert any(row["reward"] is None for row in rows) and {row["finished"] for row in rows} == {True, False}
    last = [row["reward"] for row in rows if row["iteration"] == 2 and row["reward"] is not None]
    assert metrics[-1]["grad_norm"] > 0
    assert algorithm == "dapo" or metrics[-1]["rollout_scores/mean"] == approx(
        np.mean(last)
    )  # dapo logs resampled ones


# Across ranks, the methods differ only in what they gather: values, groups, or groups that were sampled again.
GATHERED = ["ppo", "grpo", "dapo"]


@pytest.mark.parametrize("names", [GATHERED, *kit.long([name for name in kit.REWARD_METHODS if name not in GATHERED])])
def test_two_ranks_leave_out_the_same_responses_as_one(job, alone, on_two_ranks, judge, names):
    runs = {name: scattered(name, 1, judge) | {"rl__iterations": 2} for name in names}
    on_two_ranks(*(job(name, "zero2" if name == "ppo" else "ddp", **options) for name, options in runs.items()))
    for name, options in runs.items():
        one, two = kit.untimed(alone(f"{name}_alone", **options))[-1], kit.untimed(name)[-1]
        assert kit.largest_gap(name, f"{name}_alone") < 2e-5, name
        assert two["rollout_scores/running_mean"] == approx(one["rollout_scores/running_mean"])
        assert any(row["reward"] is None for row in kit.read_lines(f"{name}/rollouts.jsonl"))


def test_a_run_in_which_most_are_unscored_stops_and_is_kept(recipe):
    def fading(outputs, trainer_state):
        return [None if trainer_state.global_step and index % 4 else len(text) for index, text in enumerate(outputs)]

    with pytest.raises(rlhf.RunError, match=r"18 of the last 24 responses were not scored.*kept at iteration"):
        rlhf.train(recipe(rl={"iterations": 9, "rollouts": 8}), rewards=fading)
    assert not Path("run/model").exists()


def test_a_run_whose_responses_are_all_masked_stops(train):
    with pytest.raises(rlhf.RunError, match="leaves nothing to train on"):
        train(rl__mask_truncated=True, sampling__min_new_tokens=8)


def test_the_report_shows_an_unscored_response_as_one(train, judge):
    train(**scattered("grpo", 0, judge))
    assert "<b>not scored</b>" in Path("run/report.html").read_text()


def test_what_a_judge_fails_on_or_refuses_is_not_passed_kept_or_chosen(config_file, tiny, cli):
    def grade(case, _):
        kind = len(case["response"]) % 4 if "Yes" not in case["response"] and "42" not in case["response"] else 2
        return ["No grade.", (400, {}, "content_filter"), 10, 10][kind]

    with serving(grade) as server:
        rewards = [{"judge": server.url}, kit.reward("letters", weight=100)]
        flags = [tiny(), "--configs", config_file(rewards=rewards, sampling__stop=[" ", "e"], train__eval_size=99)]
        result = json.loads(cli("eval", *flags, "--samples", 1, "--pass-reward", "judge", "--json").splitlines()[0])
        cli("generate", *flags, "--samples", 4, "--keep-best", 4, "-o", "best.jsonl")
        cli("generate", *flags, "--samples", 8, "--pairs", "-o", "pairs.jsonl")
    assert 0 < result["pass@1"] < 1 and result["pass@1"] == approx(1 - result["reward/parts/judge/failed"])
    assert {row["parts"]["judge"] for row in kit.read_lines("best.jsonl")} == {1}
    assert {len(row["chosen"]) % 4 for row in kit.read_lines("pairs.jsonl")} <= {2, 3}


def test_nothing_that_is_written_from_cut_text_teaches_stopping_there(config_file, tiny, cli):
    flags = [tiny(), "--configs", config_file(sampling__min_new_tokens=8), "--samples", 2]
    assert "pairs with a response cut" in cli("generate", *flags, "--pairs", "-o", "pairs.jsonl", status=1)
    cli("generate", *flags, "-o", "all.jsonl")
    found = json.loads(cli("data", "all.jsonl", "--for", "sft", "--json"))
    assert (
        found["dropped"].get("`finished` is false")
        == sum(not row["finished"] for row in kit.read_lines("all.jsonl"))
        > 0
    )


def test_a_column_of_one_data_set_reaches_rewards_and_completions_have_one_type(recipe):
    sums = kit.write_lines(Path("sums.jsonl"), [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(9)])
    styles = kit.write_lines(Path("styles.jsonl"), [{"prompt": f"{n} lines.", "banned": ","} for n in range(9)])
    seen = set()

    def obeys(completions, banned):
        seen.update((type(each), word) for each, word in zip(completions, banned, strict=True))
        return [None if word is None else 1 for word in banned]

    config = recipe(datasets=[sums, {"path": styles, "system": "Be brief."}], sampling__max_prompt_tokens=64)
    result = rlhf.train(config, rewards=[obeys, {"function": "reward_models.rules:final_answer"}])
    assert seen == {(list, None), (list, ",")}
    assert all(len(row["parts"]) == 1 for row in kit.read_lines(result.run_dir / "rollouts.jsonl"))
