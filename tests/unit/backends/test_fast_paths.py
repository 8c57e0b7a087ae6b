"""Each fast path has a name, and can give way to its plain twin."""

import kit
import pytest
import torch

from rlhf.backends import backend_for
from rlhf.backends.cpu.native import library


def test_with_every_path_off_no_kernel_runs(cpp, train, monkeypatch):
    backend, called, call = backend_for(), set(), library.call
    monkeypatch.setattr(library, "call", lambda kernel, *rest: called.add(kernel) or call(kernel, *rest))
    with backend.only():
        train(output="plain", rl__iterations=1, sampling__top_p=0.8)
    assert called <= {"is_zen3_or_later"}
    with backend.only("gelu", "nucleus"):
        train(output="some", rl__iterations=1, sampling__top_p=0.8)
    assert called - {"is_zen3_or_later"} == {"gelu", "keep_nucleus"}
    assert kit.untimed("some")[-1] == pytest.approx(kit.untimed("plain")[-1], abs=2e-3)


def test_a_path_stays_off_for_every_handle_on_the_device(cpu):
    backend, names = backend_for(), backend_for().fast_paths()
    with backend.only("attention"):
        assert backend.fast_paths() == ["attention"]
        backend.switch_off("rotary")
    assert backend_for(torch.device("cpu", 0)).fast_paths() == [name for name in names if name != "rotary"]
    with pytest.raises(ValueError, match="attention"):
        backend.switch_off("atention")
