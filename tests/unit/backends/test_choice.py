"""A device finds its backend by name, and nothing else asks what the device is."""

import re
import sys

import kit
import pytest
import torch

from rlhf import backends
from rlhf.backends import backend_for
from rlhf.backends.base import Backend
from rlhf.config.schema import Model
from rlhf.errors import InputError
from rlhf.models.weights import precision
from rlhf.models.weights.precision import FP32, Precision
from rlhf.world import World

ASKS = re.compile(r"device\.type|\.is_(cpu|cuda|mps)\b|\.cuda\b|torch\.(accelerator|backends)|mkldnn|__class__ =")


def test_a_new_device_is_one_new_file(tmp_path, monkeypatch, request):
    device = torch.device("xpu")
    request.addfinalizer(backend_for.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop("rlhf.backends.xpu"))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: device)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", (claimed := []).append)
    assert type(backend_for(device)) is Backend and World.join().device == torch.device("cpu")

    (tmp_path / "xpu.py").write_text(
        "from rlhf.backends.base import Backend\n"
        "class BACKEND(Backend):\n"
        "    is_gpu = True\n"
        "    def fast_precisions(self): return ['fp16']\n"
    )
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    monkeypatch.setenv("LOCAL_RANK", "1")
    world = World.join()
    assert (world.device, claimed, world.backend.is_gpu) == (torch.device("xpu:1"), [1], True)
    expected = [Precision("fp16", half_attention=True), Precision("fp16"), FP32]
    assert precision.candidates(Model(), world.device, False) == expected
    with pytest.raises(InputError, match="2 GPUs for more ranks"):
        backends.claim_device(2)


def test_only_backends_ask_which_device_or_library_there_is():
    files = [
        path for package in ("rlhf", "reward_models", "model_training") for path in (kit.ROOT / package).rglob("*.py")
    ]
    askers = {path.relative_to(kit.ROOT).parts[:2] for path in files if ASKS.search(path.read_text())}
    assert askers == {("rlhf", "backends")}
