"""Checkpoints, guards and signals, in one process."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import kit
import numpy as np
import pytest
import sample_environments
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.algorithms.rl.controls import Moments
from rlhf.algorithms.rl.iteration import OnPolicy
from rlhf.algorithms.supervised.sft import SFT
from rlhf.errors import InputError, RunError
from rlhf.models.io.checkpoint import Checkpoint
from rlhf.models.value_head import ValueHead
from rlhf.training.checkpoints import store as checkpoints
from rlhf.training.engines.base import Engine, LossModule
from rlhf.types import Tokens

STATEFUL = {"rl": {"kl_target": 0.01, "kl_horizon": 16, "scale_reward": "running"}, "optimizer__warmup_steps": 20}
FIXTURE = kit.ROOT / "tests/fixtures/format_1"
OLD = FIXTURE / "run/checkpoints/000002"


def rounds(trainer, count):
    return {"rl__iterations": count} if trainer == "rl" else {"train__max_steps": count}


def saved(run="run"):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("trainer", "model"),
    [
        ("rl", {}),
        ("rl", {"lora": {}, "precision": "bf16"}),
        ("sft", {"precision": "fp16"}),
        ("sft", {"lora": {}, "precision": "bf16"}),
        ("rm", {}),
        ("dpo", {}),
        ("distill", {}),
    ],
)
def test_stopping_after_3_and_resuming_equals_an_unbroken_6(two_threads, train, trainer, model):
    options = STATEFUL | {"model": model, "train__eval_every": 3}
    train(trainer, "whole", **options, **rounds(trainer, 6))
    train(trainer, **options, **rounds(trainer, 3))
    assert kit.largest_gap("whole", "run") > 0
    train(trainer, **options, **rounds(trainer, 6), train__resume=True)
    assert kit.largest_gap("whole", "run") == 0
    assert kit.untimed("run") == kit.untimed("whole") and len(kit.untimed("run")) == 7


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (
            "raise",
            r"`troubled` raised KeyError: 'no such thing' \(.*sample_rewards.py, line \d+\). The sample: prompt '",
        ),
        ("nan", r"`troubled` returned nan; return finite numbers. The sample: prompt '"),
        ("short", r"`troubled` returned 7 scores for 8 samples.*prompt '"),
        ("hang", r"`troubled` passed its time limit of 2 s.*prompt '"),
        ("SIGTERM", "Stopped by SIGTERM"),
        ("SIGINT", "Stopped by SIGINT"),
    ],
)
def test_a_bad_reward_or_a_signal_drops_the_iteration_and_keeps_the_rest(train, trained, trouble, message):
    options, timeout = STATEFUL | {"rl__iterations": 4}, 2 if trouble == "hang" else 600
    trained(output="whole", rewards=[kit.reward("troubled")], **options)
    with pytest.raises(RunError, match=message + ".*kept at iteration 2"):
        train(rewards=[kit.reward("troubled", timeout=timeout, args={"trouble": trouble, "on_call": 5})], **options)
    assert saved() == ["000002"] and not Path("run/model").exists()
    train(rewards=[kit.reward("troubled")], train__resume=True, **options)
    assert kit.largest_gap("whole", "run") == 0
    assert kit.untimed("run") == kit.untimed("whole")


def test_a_failed_evaluation_is_made_up_for_on_resuming(train):
    with pytest.raises(RunError, match="kept at iteration 2"):
        train(rewards=[kit.reward("troubled", args={"trouble": "raise", "on_call": 5})])
    train(rewards=[kit.reward("troubled")], train__resume=True)
    train(output="whole", rewards=[kit.reward("troubled")])
    assert kit.untimed("run") == kit.untimed("whole")


def test_a_signal_during_the_updates_saves_at_the_end_of_the_iteration(train, trained, monkeypatch):
    step = Engine.step
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"SIGTERM.*kept at iteration 1"):
        patch.setattr(Engine, "step", lambda *arguments: os.kill(os.getpid(), signal.SIGTERM) or step(*arguments))
        train()
    train(train__resume=True)
    trained(output="whole")
    assert kit.largest_gap("whole", "run") == 0


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 24))])
def test_sigkill_loses_nothing(train, trained, config_file, fork, one_thread, seed):
    seeds, options = random.Random(seed), STATEFUL | {"rl__iterations": 8, "train__checkpoint_every": 1}
    if seed >= 20:
        options |= {"environment": f"{sample_environments.__file__}:Uneven", "sampling__max_turns": 3}
    # The last iteration never gets its scores, so the run cannot end before the signal comes.
    Path("stall").touch()
    options["rewards"] = [kit.reward("troubled", args={"trouble": "stall", "on_call": 10})]
    victim = fork("command", "rl", "--configs", config_file(**options))

    def wait_for(*names):
        while not any(Path("run", name).exists() for name in names) and victim.process.is_alive():
            time.sleep(0.0002)

    wait_for("metrics.jsonl")
    time.sleep(seeds.uniform(0, 0.7))
    if seed % 2:  # odd seeds aim at a save, even ones at any moment
        wait_for("checkpoints/partial", "checkpoints/000007")
        time.sleep(seeds.uniform(0, 0.002))
    victim.process.kill()
    victim.finish(-signal.SIGKILL)
    Path("stall").unlink()
    train(train__resume=True, **options)
    train(output="whole", **options)
    assert kit.largest_gap("whole", "run") == 0
    assert kit.untimed("run") == kit.untimed("whole")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has a device that is always full")
def test_a_full_disk_leaves_the_previous_checkpoint_whole(train, trained, monkeypatch):
    trained(rl__iterations=1)
    write = checkpoints.save_file

    def fill_up(tensors, path):
        write(tensors, path)
        os.truncate(path, 1000)
        with open("/dev/full", "wb", buffering=0) as device:
            device.write(b"the rest")

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"000002 could not be written.*No space left"):
        patch.setattr(checkpoints, "save_file", fill_up)
        train(train__resume=True)
    assert saved() == ["000001"]
    train(train__resume=True)
    trained(output="whole")
    assert kit.largest_gap("whole", "run") == 0


@pytest.mark.parametrize("file", ["state.json", "tensors-0000.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "changed", "gone"])
def test_a_damaged_checkpoint_falls_back_and_says_so(train, trained, caplog, file, damage):
    trained(train__checkpoint_every=1)
    shutil.copytree("run", "whole")
    path = Path("run/checkpoints/000002", file)
    data = path.read_bytes()
    changed = data.replace(b'"step": 8', b'"step": 9') if file == "state.json" else data[:-1] + b"\1"
    path.unlink() if damage == "gone" else path.write_bytes(data[:200] if damage == "cut" else changed)
    train(train__resume=True)
    assert "000002 is damaged" in caplog.text and f"Resumed from {Path.cwd()}/run/checkpoints/000001" in caplog.text
    assert kit.largest_gap("whole", "run") == 0


def test_the_last_n_and_the_best_are_kept_and_the_best_can_be_exported(train, monkeypatch):
    merits, evaluate_on = iter([0, 1, 5, 2, 3, 4, 0, 1, 2]), SFT.evaluate_on
    monkeypatch.setattr(
        SFT, "evaluate_on", lambda *arguments: type(evaluate_on(*arguments))({"eval/loss": 1}, next(merits))
    )
    train("sft", train={"max_steps": 5, "eval_every": 1, "checkpoint_every": 1, "export": "best"})
    assert saved() == ["000002", "000004", "000005"]
    train("sft", "two", train__max_steps=2)
    assert kit.largest_gap("run", "two") == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "`seed` was 0"),
        ({"model__lora": {}}, "`model.lora.r`"),
        ({"model__template_options": {"enable_thinking": False}}, "`model.template_options` was {}"),
        ({"rl__algorithm": "grpo"}, "`rl.algorithm`"),
        ({"model__precision": "bf16"}, "`model.precision` was fp32"),
        ({"datasets__0__val_split": 0.5}, "`datasets"),
        ({"rewards__0__weight": 2}, "`rewards"),
        ({"rl__iterations": 1}, "Raise `rl.iterations`"),
        ({"train__resume": "rnu"}, "holds an earlier run"),
        ({"train__resume": "rnu", "output_dir": "new"}, "rnu holds no checkpoint"),
        ({"output_dir": "rnu"}, "rnu holds no checkpoint"),
        ({"train__resume": False}, "holds an earlier run"),
    ],
)
def test_a_resume_that_makes_no_sense_is_refused_and_touches_nothing(train, trained, change, named):
    trained()
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=named):
        train(**{"train__resume": True} | change)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_run_killed_while_loading_starts_again(train, caplog):
    Path("run").mkdir()
    Path("run/.lock").touch()
    assert len(train(train__resume=True).metrics) == 3 and "stopped before its first checkpoint" in caplog.text


def test_a_model_may_move_but_not_change(train, trained, tiny):
    trained(rl__iterations=1)
    with pytest.raises(InputError, match=r"`model\.name"):
        train(train__resume=True, model__name=tiny(seed=1))
    assert train(train__resume=True, model__name=str(shutil.copytree(tiny(), "moved"))).metrics[-1]["iteration"] == 2


def test_a_run_can_branch_from_another_runs_checkpoint(train, trained):
    trained(train__checkpoint_every=1)
    branch = train(output="branch", train__resume="run/checkpoints/000001")
    assert [row["iteration"] for row in branch.metrics] == [2] and saved("branch")[0] == "000001"
    assert kit.largest_gap("run", "branch") == 0


def test_what_auto_chose_is_kept(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.backends.cpu.CpuBackend.fast_precisions", lambda _: ["bf16"])
        train(model__precision="auto", rl__iterations=1)
    monkeypatch.setattr("rlhf.backends.cpu.CpuBackend.fast_precisions", lambda _: [])
    train(model__precision="auto", train__resume=True)
    assert json.loads(Path("run/checkpoints/000002/state.json").read_text())["precision"]["name"] == "bf16"


@pytest.mark.parametrize("asked", ["auto", "int16"])
def test_an_int16_run_goes_on_in_fp32_where_the_kernels_are_missing(train, asked, cpp, request, caplog):
    train(model__precision="int16", rl__iterations=1)
    request.getfixturevalue("no_cpp")
    for iterations in (2, 3):
        resumed = train(model__precision=asked, train__resume=True, rl__iterations=iterations)
        assert resumed.metrics[-1]["iteration"] == iterations
    assert "continue in fp32, since this machine cannot do int16" in caplog.text
    assert json.loads(Path("run/checkpoints/000002/state.json").read_text())["precision"]["name"] == "fp32"


def spoil(monkeypatch, calls, gradient_only=False):
    """Makes the loss, or only its gradient, NaN on the given micro-batches."""
    counter, forward = iter(range(1, 10**6)), LossModule.forward

    def spoiled(self, loss, *rest):
        def bad(batch):
            total, statistics = loss(batch)
            if gradient_only:
                total.register_hook(lambda gradient: gradient * torch.nan)
                return total, statistics
            return total + torch.nan, {name: value + torch.nan for name, value in statistics.items()}

        return forward(self, bad if next(counter) in calls else loss, *rest)

    monkeypatch.setattr(LossModule, "forward", spoiled)


@pytest.mark.parametrize("gradient_only", [False, True])
def test_a_step_that_is_not_finite_is_skipped_and_counted(train, trained, monkeypatch, gradient_only):
    trained("sft", "two", train__max_steps=2)
    spoil(monkeypatch, {3}, gradient_only)
    assert train("sft", train__max_steps=3).metrics[-1]["guards/skipped_steps"] == 1
    assert kit.largest_gap("run", "two") == 0


@pytest.mark.parametrize(("every", "target"), [(1, 2), (0, 0)])
def test_repeated_skips_roll_back_and_go_on_with_other_samples(train, trained, monkeypatch, caplog, every, target):
    calm = kit.untimed(trained(output="calm", rl__iterations=4))
    spoil(monkeypatch, {10, 11, 12})
    result = train(rl__iterations=4, guards__max_skipped_steps=3, train__checkpoint_every=every)
    assert f"the loss is not finite. Rolled back to iteration {target}" in caplog.text
    assert [row["iteration"] for row in result.metrics] == [0, 1, 2, 3, 4]
    assert [row["iteration"] for row in kit.read_lines("run/rollouts.jsonl")] == sorted([1, 2, 3, 4] * 8)
    assert result.metrics[-1]["guards/rollbacks"] == 1
    assert result.metrics[0]["reward/mean"] == calm[0]["reward/mean"]
    same = [a["policy/entropy"] == b["policy/entropy"] for a, b in zip(result.metrics[1:], calm[1:], strict=True)]
    assert same == [True] * target + [False] * (4 - target)


def test_a_loss_scale_stuck_at_its_floor_ends_the_run(train, monkeypatch):
    spoil(monkeypatch, range(3, 10**6), gradient_only=True)
    with pytest.raises(RunError, match=r"loss scale stuck at its floor.*rolled back 2 times"):
        train("sft", model__precision="fp16", train={"epochs": 9, "checkpoint_every": 0, "eval_every": 0})
    assert not Path("run/model").exists()


def test_a_kl_past_its_limit_rolls_back_past_the_checkpoint_that_has_it(train, monkeypatch, caplog):
    run_round = OnPolicy.run_round

    def wreck(self, *arguments):
        result = run_round(self, *arguments)
        if self.state.prompts_drawn == 16 and not caplog.text.count("Rolled back"):
            self.model.language_model.head.weight.data.mul_(-30)
        return result

    monkeypatch.setattr(OnPolicy, "run_round", wreck)
    result = train(rl__iterations=3, train__checkpoint_every=1, guards__max_kl=10)
    assert "past `guards.max_kl` (10). Rolled back to iteration 1" in caplog.text
    assert result.metrics[-1]["eval/kl"] < 5


def test_a_null_kl_limit_turns_the_guard_off(train):
    options = {
        "optimizer__lr": 3,
        "rl__iterations": 3,
        "sampling": {"max_new_tokens": 24, "min_new_tokens": 24},
        "guards__max_rollbacks": 0,
    }
    with pytest.raises(RunError, match=r"past `guards\.max_kl`"):
        train(output="guarded", **options)
    assert train(**options, guards__max_kl=None).metrics[-1]["policy/kl"] > 50


@pytest.mark.parametrize("lr", [1.0, 1e30])
def test_a_hopeless_learning_rate_stops_with_the_cause_and_saves_nothing_broken(train, lr):
    with pytest.raises(RunError, match=r"Training diverged.*Lower `optimizer.lr`"):
        train(optimizer__lr=lr, guards__max_kl=5, rl__iterations=20, train__checkpoint_every=1)
    assert not Path("run/model").exists()
    assert all(t.isfinite().all() for path in Path("run").rglob("*.safetensors") for t in load_file(path).values())


def test_a_rollback_passes_over_the_checkpoint_whose_weights_gave_the_first_nan(train, monkeypatch, caplog):
    spoil(monkeypatch, {4, 5, 6})
    train("sft", train={"checkpoint_every": 1, "eval_every": 0}, guards__max_skipped_steps=3)
    assert "Rolled back to step 2" in caplog.text


def test_after_the_last_divergence_a_lower_rate_can_resume(train):
    options = {"rl__iterations": 3, "train__checkpoint_every": 1, "guards": {"max_kl": 5, "max_rollbacks": 0}}
    with pytest.raises(RunError, match="diverged after iteration 1"):
        train(optimizer__lr=1, **options)
    assert train(train__resume=True, **options).metrics[-1]["iteration"] == 3


def test_the_schedule_follows_the_iterations_when_their_size_changes(train):
    train(optimizer__schedule="linear")
    result = train(optimizer__schedule="linear", rl={"iterations": 4, "epochs": 1}, train__resume=True)
    assert result.metrics[-1]["learning_rate"] == pytest.approx(1e-3 / 8)


def test_a_home_path_is_the_same_run_however_it_is_spelled(train, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(output="~/run", rl__iterations=1)
    assert len(train(output="~/run", overwrite=True, train__resume=f"{tmp_path}/run/checkpoints/000001").metrics) == 3


@pytest.mark.parametrize("delay", [0, 0.2], ids=["as it starts", "inside C code"])
def test_a_rewards_own_workers_can_still_be_terminated(recipe, delay):
    def with_worker(outputs):
        worker = multiprocessing.get_context("fork").Process(target=sum, args=[itertools.repeat(0)])
        worker.start()
        time.sleep(delay)
        worker.terminate()
        worker.join(10)
        worker.kill()
        worker.join()
        return [worker.exitcode] * len(outputs)

    result = rlhf.train(recipe(rl__iterations=1), rewards=with_worker)
    assert result.metrics[-1]["reward/mean"] == -signal.SIGTERM


def test_collapsed_responses_are_warned_of(recipe, caplog):
    config = recipe(rl={"iterations": 25, "rollouts": 32, "kl_coef": 0}, optimizer__lr=0.01, train__batch_size=16)
    rlhf.train(config, rewards=lambda output_ids: [ids.count(0) - len(ids) for ids in output_ids])
    assert "collapsed in length" in caplog.text and "collapsed in variety" in caplog.text


def assert_goes_on_as_its_release_did(run):
    """That release's critic also trained the policy's body, so only the direction of the next updates is the same."""
    stored, weights, theirs = Checkpoint.open(OLD), kit.weights(run), load_file("after_4_iterations.safetensors")
    start = {name: stored.tensor(f"weight/language_model.model.{name}") for name in theirs}
    moves = [torch.cat([(end[name] - start[name]).flatten() for name in theirs]) for end in (weights, theirs)]
    assert torch.cosine_similarity(*moves, dim=0) > 0.8


def test_a_format_1_checkpoint_resumes(monkeypatch, tmp_path):
    """The fixture was written by the first release. Never regenerate it: add one beside it for a new format."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "fixture"))
    with pytest.raises(InputError, match=r"`model\.template_options` was \{\}"):
        rlhf.train("run/config.yaml", overrides={"train.resume": True, "model.template_options.a": 1})
    result = rlhf.train("run/config.yaml", overrides={"train.resume": True, "rl.iterations": 4})
    assert [row["iteration"] for row in result.metrics] == [0, 1, 2, 3, 4]
    assert_goes_on_as_its_release_did("run")


def test_a_converted_critic_gets_its_own_rate_and_keeps_it(monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "fixture"))
    for iterations in (3, 4):
        overrides = {"train.resume": True, "rl.iterations": iterations, "optimizer.lr": 1e-5}
        assert rlhf.train("run/config.yaml", overrides=overrides).config.optimizer.head_lr == 2e-3


def test_a_format_2_checkpoint_resumes_with_every_tensor_and_its_linear_critic(monkeypatch, tmp_path):
    """The same run as format 1's, written by two ranks of FSDP2, so that each tensor lies in two files."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "fixture"))
    shutil.rmtree("run/checkpoints")
    shutil.copytree(FIXTURE.with_name("format_2"), "run/checkpoints/000002")
    assert '"shape"' in Path("run/checkpoints/000002/state.json").read_text()
    overrides = {"train.resume": "run/checkpoints/000002", "rl.iterations": 4, "output_dir": "resumed"}
    rlhf.train("run/config.yaml", overrides=overrides)
    assert_goes_on_as_its_release_did("resumed")

    old, new = (Checkpoint.open(Path(run, "checkpoints/000002")) for run in ("run", "resumed"))
    policy = [key for key in old.state["tensors"] if "/critic." not in key]
    assert len(policy) > 30 and all(torch.equal(old.tensor(key), new.tensor(key)) for key in policy)
    weight, bias = (old.tensor(f"weight/critic.score.{part}") for part in ("weight", "bias"))
    head = ValueHead(weight.shape[1], len(new.tensor("weight/critic.token.weight")))
    head.load_state_dict({name: new.tensor(f"weight/critic.{name}") for name in head.state_dict()})
    hidden, moments = torch.randn(3, weight.shape[1]), Moments(**old.state["algorithm"]["moments"])
    values = moments.mean / moments.std + head([Tokens.of([1], [2, 3, 4])], hidden, [np.arange(2)])
    torch.testing.assert_close(values, (torch.layer_norm(hidden, hidden.shape[1:]) @ weight.T + bias)[:, 0])


def test_a_newer_format_is_refused(train, trained):
    trained()
    path = Path("run/checkpoints/000002/state.json")
    path.write_text(path.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        train(train__resume=True)
