import pytest
import torch
from pytest import approx

from rlhf.config.schema import Optimizer
from rlhf.training.optimizers import lr_factor, total_norm


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
    ],
)
def test_schedules(schedule, expected):
    settings = Optimizer(schedule=schedule, warmup_steps=2, final_lr_ratio=0.2)
    assert [lr_factor(step, 6, settings) for step in range(6)] == approx(expected, abs=1e-5)


def test_the_norm_of_a_large_gradient_counts_its_small_entries():
    embedding = torch.full((50_000, 64), 1e-4)
    embedding[0] = 1
    gradients = [embedding, torch.full((4,), 0.5), torch.tensor(2.0)]
    assert float(total_norm(gradients)) == pytest.approx((64 + 49_999 * 64e-8 + 1 + 4) ** 0.5, rel=3e-5)
