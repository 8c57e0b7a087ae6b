import math

import torch
from pytest import approx

from rlhf.algorithms.supervised import losses

t = torch.tensor


def test_ranking_loss_by_hand():
    pairs = (math.log1p(math.exp(-2)) + math.log1p(math.exp(-1)) + math.log1p(math.exp(1))) / 3
    assert losses.ranking_loss(t([2.0, 0.0, 1.0]), 0.3).item() == approx(pairs + 0.3 * 5 / 3)


def test_distillation_losses_by_hand():
    lm, kl, mse = losses.distillation_losses(t([[5.0, 5.0]]), t([[0.0, 2 * math.log(3)]]), t([0]), temperature=2)
    assert [lm, kl, mse] == approx(
        [math.log(2), 4 * (0.25 * math.log(0.5) + 0.75 * math.log(1.5)), math.log(3) ** 2], rel=1e-5
    )
