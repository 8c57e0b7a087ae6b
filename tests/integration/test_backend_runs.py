"""Whole runs with and without what a backend adds."""

import os
import platform
import subprocess
import sys

import kit
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlhf.backends.cpu import buffers
from rlhf.backends.cpu.adamw import CpuAdamW


def test_a_run_on_the_plain_backend_equals_one_on_the_cpus(train, request):
    train(output="cpu", sampling__top_p=0.8)
    request.getfixturevalue("no_backend")
    train(output="plain", sampling__top_p=0.8)
    for ours, theirs in zip(kit.untimed("cpu"), kit.untimed("plain"), strict=True):
        assert ours == pytest.approx(theirs, abs=2e-3)


@pytest.mark.parametrize(
    ("kind", "model", "by_rows"),
    [
        ("gpt_neox", {}, True),
        ("gpt2", {}, False),  # its head shares the embedding
        ("gpt_neox", {"lora": {"target_modules": ["embed_in", "query_key_value"]}, "chat_format": "raw"}, False),
        ("gpt_neox", {"lora": {"target_modules": ["embed_in"]}, "added_tokens": ["<a>"]}, True),
    ],
)
def test_a_run_trains_as_it_does_without_the_kernels(
    each_build, train, tiny, request, monkeypatch, kind, model, by_rows
):
    def losses(output):
        result = train("sft", output, model=model | {"name": tiny(kind)}, optimizer__lr=0.01, model__precision="fp32")
        return [row["eval/loss"] for row in result.metrics if "eval/loss" in row]

    calls, places = [], CpuAdamW._places
    monkeypatch.setattr(CpuAdamW, "_places", lambda *arguments: calls.append(1) or places(*arguments))
    ours = losses("ours")
    request.getfixturevalue("no_cpp")
    assert bool(calls) == by_rows and ours[-1] < ours[0] - 0.01
    assert ours == pytest.approx(losses("plain"), abs=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_ends_with_the_same_weights_and_gives_its_memory_back(train, monkeypatch, precision):
    monkeypatch.setattr(buffers, "_ARENA_BYTES", 1 << 22)
    buffers.release_buffers()
    options = {"model__precision": precision, "memory__micro_batch_tokens": 40}  # so gradients accumulate
    monkeypatch.setattr(buffers, "_LARGE_BYTES", 1 << 60)
    train(output="fresh", **options)
    allocate = buffers._allocate
    monkeypatch.setattr(buffers, "_LARGE_BYTES", 1)
    # NaN, wherever it is read before it is written.
    monkeypatch.setattr(buffers, "_allocate", lambda size: np.bitwise_or(block := allocate(size), 255, out=block))
    train(output="recycled", **options)
    fresh, again = (load_file(f"{name}/model/model.safetensors") for name in ("fresh", "recycled"))
    torch.testing.assert_close(again, fresh, atol=0, rtol=0)
    assert not buffers._arenas


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize(("environment", "kept"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False)])
def test_the_command_keeps_freed_memory_unless_the_user_says_otherwise(environment, kept):
    script = """
from model_training.allocator import tune_allocator
resident = lambda: int(open("/proc/self/statm").read().split()[1])
tune_allocator()
before = resident()
blocks = [b"x" * (1 << 23) for _ in range(8)]
most = resident()
del blocks
print(resident() - before > (most - before) / 2)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, cwd=kit.ROOT)
    assert printed.split() == [str(kept).encode()]
