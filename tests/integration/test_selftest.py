"""A wrong kernel is caught, at the start of a run and by `rlhf selftest`."""

import json
import sys
from pathlib import Path

import kit
import pytest
import torch
from simulated_cuda import counting, simulated_gpu

from rlhf.backends import backend_for
from rlhf.backends.cpu.native import library
from rlhf.config.schema import FAST_PATHS
from rlhf.json_lines import append_lines
from rlhf.selftest import checks, report, speed, worker
from rlhf.selftest.workload import Workload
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


def test_one_key_turns_any_fast_path_off_for_the_run(train, tiny, cpp):
    on_cpu = set(backend_for().paths)
    with simulated_gpu():
        assert set(FAST_PATHS) == on_cpu | set(backend_for().paths)
        model = {"name": tiny("llama"), "precision": "bf16"}
        with counting() as tally:
            train("sft", model=model, train__max_steps=1, fast_paths_off=["flash_attention", "gelu"])
        assert tally.launches["gate"] and not tally.launches["_varlen_attn"] and backend_for().uses("flash_attention")
    assert "flash_attention" not in recorded_paths("run")


def outcomes_of(*names, speed=False):
    """Runs the selftest's worker in this process, where a fault can be planted."""
    append_lines(journal := Path("journal.jsonl").absolute(), [{"speed": speed, "names": list(names)}])
    worker.work(journal)
    return {row["name"]: row for row in kit.read_lines(journal) if "ok" in row}


def test_selftest_names_a_wrong_kernel_and_goes_on(plant, monkeypatch):
    monkeypatch.setattr(checks, "FAMILIES", {"gpt_neox": {}})
    sizes = {"kv_heads": 1, "head_size": 16, "vocabulary": 300, "rollouts": 4, "prompt_tokens": 4, "max_new_tokens": 9}
    monkeypatch.setattr(speed, "SMALL", Workload("small", 32, 64, 1, 2, **sizes))
    plant("backward")
    outcomes = outcomes_of("path", "speed", speed=True)
    assert [name for name, row in outcomes.items() if not row["ok"]] == ["path/gelu"]
    figures = outcomes["speed/small"]["figures"]
    assert [len(listed) for listed in figures["kernels"].values()] == [10, 10]
    assert min(value for value in figures.values() if isinstance(value, float)) > 0


_FAKE_WORKER = """
import json, os, sys, time
def note(**row):
    with open(sys.argv[1], "a") as file:
        print(json.dumps(row), file=file)
started = [json.loads(line).get("started") for line in open(sys.argv[1])]
for name, check in {"crashes": lambda: os._exit(9), "hangs": lambda: time.sleep(99), "passes": int}.items():
    if name not in started:
        note(started=name)
        check()
        note(name=name, ok=True, detail="")
note(finished=True)
"""


def test_a_check_that_crashes_or_hangs_hides_no_other(cli, monkeypatch):
    monkeypatch.setattr(report, "WORKER", [sys.executable, "-c", _FAKE_WORKER])
    monkeypatch.setattr(report, "CHECK_SECONDS", 1.5)
    printed = " ".join(cli("selftest", status=1).split())
    assert "FAILED crashes its process ended with status 9" in printed and "ok passes" in printed
    assert "FAILED hangs its process gave no result" in printed and "These checks failed: crashes, hangs" in printed


def simulated_selftest(*names, status=0, **variables):
    command = [sys.executable, "-m", "simulated_cuda", "rlhf", "selftest", "--json", *names]
    printed = kit.run(command, status, HF_HUB_OFFLINE=1, PYTHONPATH=f"{kit.ROOT}:{kit.ROOT}/tests", **variables)
    (found,) = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    assert found["device"] == "cuda"
    return {check["name"]: check for check in found["checks"]}


@pytest.mark.long
def test_selftest_passes_on_a_bare_gpu_machine():
    outcomes = simulated_selftest()
    assert {"trainer/ppo", "trainer/distill", "resume", "two_ranks/ddp", "two_ranks/fsdp2"} < set(outcomes)
    assert "bf16" in outcomes["path/flash_attention"]["detail"] and "trainer/grpo_qlora" not in outcomes


@pytest.mark.long
def test_selftest_catches_a_flash_kernel_that_is_wrong_only_on_long_sequences():
    outcomes = simulated_selftest("path", status=1, WRONG_FLASH=1)
    assert [name for name, check in outcomes.items() if not check["ok"]] == ["path/flash_attention"]


@pytest.mark.long
def test_selftest_passes_offline_on_this_machine():
    found = json.loads(kit.run([sys.executable, "-m", "rlhf", "selftest", "--json", "--speed"], HF_HUB_OFFLINE=1))
    assert found["ok"] and {"trainer/ppo", "resume"} < {check["name"] for check in found["checks"]} and found["speed"]
