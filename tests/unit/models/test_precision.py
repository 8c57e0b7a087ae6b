"""Which precisions are tried."""

import pytest
import torch

from rlhf.backends import backend_for
from rlhf.config.schema import Model
from rlhf.errors import InputError
from rlhf.models.weights import precision
from rlhf.models.weights.precision import Precision


@pytest.mark.parametrize(
    ("device", "fast", "deepspeed", "expected"),
    [
        ("cpu", "", False, ["fp32"]),
        ("cpu", "bf16", True, ["bf16 matmuls", "fp32"]),
        ("cpu", "int16", True, ["int16 matmuls", "fp32"]),
        ("cpu", "int16 bf16", False, ["int16 matmuls", "bf16 matmuls", "fp32"]),
        ("cpu", "bf16 int16", False, ["bf16 matmuls", "int16 matmuls", "fp32"]),
        ("cuda", "", False, ["fp16 matmuls and attention", "fp16 matmuls", "fp32"]),
        ("cuda", "bf16", True, ["bf16 weights", "fp16 weights", "bf16 matmuls and attention", "bf16 matmuls", "fp32"]),
    ],
)
def test_auto_tries_only_what_the_hardware_makes_fast(monkeypatch, device, fast, deepspeed, expected):
    monkeypatch.setattr(type(backend_for(torch.device("cpu"))), "fast_precisions", lambda _: fast.split())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: "bf16" in fast)
    assert list(map(str, precision.candidates(Model(), torch.device(device), deepspeed))) == expected


def test_int16_is_refused_where_it_cannot_run(cpu, no_cpp):
    assert "int16" not in backend_for(cpu).fast_precisions()
    with pytest.raises(InputError, match=r"needs the CPU kernels.*precision: auto"):
        precision.candidates(Model(precision="int16"), cpu, False)


def test_int16_keeps_fp32_weights_under_deepspeed(cpu, cpp):
    assert precision.candidates(Model(precision="int16"), cpu, True) == [Precision("int16", half_weights=False)]
    with pytest.raises(InputError, match="needs bf16 or fp16"):
        precision.candidates(Model(precision="int16", weights="half"), cpu, True)
