"""Recycled memory is never lent twice, and changes no result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
