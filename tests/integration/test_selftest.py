"""A wrong kernel is caught, at the start of a run and by `rlhf selftest`."""

import json
import sys
from pathlib import Path

import kit
import pytest
import torch

from rlhf.backends import backend_for
from rlhf.backends.cpu.native import library
from rlhf.selftest import checks, speed
from rlhf.training.engines.base import Engine

SHORT = {"rl__iterations": 1, "rl__epochs": 1, "sampling__top_p": 0.8}


def recorded_paths(run):
    return json.loads(max(Path(run).glob("checkpoints/*/state.json")).read_text())["fast_paths"]


# The path, its kernel, and what is done to the kernel's arguments after it has run.
FAULTS = {
    "forward": ("gelu", "gelu", lambda inputs, upstream, results: results.mul_(1.1)),
    "backward": ("gelu", "gelu", lambda inputs, upstream, results: upstream is None or results.mul_(0.5)),
    "nan": ("softmax", "partitions", lambda logits, found, *_: found.fill_(torch.nan)),
    "raises": ("rotary", "rotate", lambda *_: 1 / 0),
    "top_p": ("nucleus", "keep_nucleus", lambda probabilities, cutoffs, _: cutoffs.mul_(0.5)),
    "kl": ("divergences", "divergences", lambda *arguments: arguments[-1].mul_(1.2)),
    "step": ("adamw", "adamw", lambda weight, *_: weight.mul_(0.98)),
}


@pytest.fixture
def plant(cpp, monkeypatch):
    def plant(fault):
        (path, kernel, spoil), call = FAULTS[fault], library.call

        def spoiled(name, *arguments):
            result = call(name, *arguments)
            if name == kernel:
                spoil(*arguments)
            return result

        monkeypatch.setattr(library, "call", spoiled)
        return path

    return plant


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_switches_a_wrong_kernel_off_and_is_right(trained, train, plant, caplog, fault):
    right = trained(output="right", **SHORT)
    assert "switched off" not in caplog.text and recorded_paths(right) == list(backend_for().paths)
    path = plant(fault)
    train(**SHORT)
    assert caplog.text.count("is switched off") == 1 and f"The fast path `{path}` is switched off" in caplog.text
    assert recorded_paths("run") == [name for name in recorded_paths(right) if name != path]
    assert kit.untimed("run")[-1] == pytest.approx(kit.untimed(right)[-1], abs=2e-3)


def test_a_wrong_cache_is_switched_off(train, cpp, monkeypatch, caplog):
    kind = type(backend_for().kv_cache(1, 1))
    attend = kind.attend
    monkeypatch.setattr(kind, "attend", lambda *arguments: attend(*arguments) * 0.9)
    train(**SHORT)
    assert caplog.text.count("is switched off") == 1 and "`kv_cache` is switched off" in caplog.text


def test_the_record_leaves_out_paths_that_the_run_does_not_use(train, tiny):
    train("sft", model__name=tiny("llama"), train__max_steps=1)
    assert recorded_paths("run") == ["matmuls", "attention", "repeated_tokens", "softmax", "adamw"]


def test_a_path_that_fails_on_one_rank_is_off_on_both(recipe, fork_ranks, cpp):
    job = "sft", recipe("sft", train__max_steps=1).model_dump(exclude_unset=True), False
    first, _ = (rank.finish() for rank in fork_ranks("train_with_a_wrong_gelu_on_rank_1", job))
    assert "`gelu` is switched off" in first and "on rank 1" in first and "gelu" not in recorded_paths("run")


@pytest.mark.parametrize("asked", [True, False])
def test_deterministic_holds_for_the_run_and_no_longer(train, monkeypatch, asked):
    seen, step = [], Engine.step
    monkeypatch.setattr(
        Engine, "step", lambda *given: seen.append(torch.are_deterministic_algorithms_enabled()) or step(*given)
    )
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    train("sft", train__max_steps=1, train__deterministic=asked)
    assert seen == [asked] and not torch.are_deterministic_algorithms_enabled()


def test_selftest_names_a_wrong_kernel(plant, capsys, monkeypatch):
    from model_training.cli import main

    monkeypatch.setattr(checks, "FAMILIES", {"gpt_neox": {}})
    monkeypatch.setattr(checks.Checks, "of_trainers", lambda _: [])
    monkeypatch.setattr(speed, "SMALL", speed.Workload(64, 1, 300, 2, 2))
    plant("backward")
    assert main(["selftest", "--json"]) == 1
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert (report["device"], report["ok"]) == ("cpu", False) and "path/gelu" in printed.err
    assert [check["name"] for check in report["checks"] if not check["ok"]] == ["path/gelu"]
    assert min(report["speed"].values()) > 0


@pytest.mark.long
def test_selftest_passes_offline_without_deepspeed_or_datasets():
    script = "import sys; sys.modules.update(deepspeed=None, datasets=None); from rlhf.__main__ import main; main()"
    printed = kit.run([sys.executable, "-c", script, "selftest", "--json"], HF_HUB_OFFLINE=1)
    report = json.loads(printed)
    assert report["ok"] and {"trainer/ppo", "trainer/distill", "resume", "speed"} < {
        c["name"] for c in report["checks"]
    }
