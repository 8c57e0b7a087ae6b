"""Recycled memory is never lent twice, and changes no result."""

import os
import platform
import subprocess
import sys

import kit
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from rlhf.backends.cpu import buffers
from rlhf.backends.cpu.buffers import recycled, release_buffers

LARGE = (512, 1024)


@pytest.fixture(autouse=True)
def _small_arenas(monkeypatch):
    monkeypatch.setattr(buffers, "_ARENA_BYTES", 1 << 22)
    release_buffers()


def test_memory_is_lent_again_only_when_its_last_view_is_gone(cpu):
    first = recycled(LARGE, torch.float32, cpu)
    address, view = first.data_ptr(), first.t()[3:].detach()
    del first
    second = recycled(LARGE, torch.float32, cpu)
    assert second.data_ptr() != address
    del view
    assert recycled(LARGE, torch.bfloat16, cpu).data_ptr() == address


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 5)), min_size=1, max_size=40))
def test_live_tensors_never_overlap(requests):
    slots = {}
    for mark, (rows, slot) in enumerate(requests):
        slots[slot] = mark, recycled((rows, 16_001), torch.float32, torch.device("cpu")).fill_(mark)
        assert all((tensor == own).all() for own, tensor in slots.values())


def test_growing_sizes_do_not_pile_up(cpu):
    for rows in range(1024, 1100):
        recycled((rows, 1024), torch.float32, cpu)
    assert [len(arena.memory) for arena in buffers._arenas] == [1099 * 4096]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_ends_with_the_same_weights_and_gives_its_memory_back(train, monkeypatch, precision):
    options = {"model__precision": precision, "memory__micro_batch_tokens": 40}  # so gradients accumulate
    monkeypatch.setattr(buffers, "_LARGE_BYTES", 1 << 60)
    train(output="fresh", **options)
    borrow = buffers._borrow
    monkeypatch.setattr(buffers, "_LARGE_BYTES", 1)
    # NaN, wherever it is read before it is written.
    monkeypatch.setattr(buffers, "_borrow", lambda size: np.bitwise_or(loan := borrow(size), 255, out=loan))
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
