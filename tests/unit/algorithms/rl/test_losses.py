import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rlhf.algorithms.rl import losses

numbers = st.floats(-5, 5, width=32)
t = torch.tensor


def test_policy_loss_by_hand():
    ratios, gains = t([1.5, 1.5, 0.5, 0.5, 1.1]), t([2.0, -2.0, 2.0, -2.0, 1.0])
    loss, clipped = losses.clipped_policy_loss(ratios.log(), gains, 0.2)
    assert loss.tolist() == approx([-2.4, 3.0, -1.0, 1.6, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]


@given(numbers, numbers, st.floats(0.05, 0.5))
def test_policy_loss_is_pessimistic_and_has_no_gradient_where_clipped(log_ratio, advantage, clip):
    logprob = t([log_ratio], requires_grad=True)
    loss, clipped = losses.clipped_policy_loss(logprob, t([advantage]), clip)
    loss.backward()
    unclipped = -advantage * math.exp(log_ratio)
    assert loss.item() >= unclipped - 1e-3
    assert logprob.grad.item() == approx(0 if clipped else unclipped, rel=1e-4, abs=1e-5)
    assert losses.approximate_kl(logprob, t([0.0])) >= 0


def test_value_loss_by_hand():
    values, old, returns = t([1.0, 1.0, 0.1]), torch.zeros(3), t([2.0, -1.0, 1.0])
    assert losses.clipped_value_loss(values, old, returns, 0.2).tolist() == approx([1.62, 2.0, 0.405])
    assert losses.clipped_value_loss(values, old, returns, None).tolist() == approx([0.5, 2.0, 0.405])


@given(numbers, numbers, numbers)
def test_clipping_never_lowers_the_value_loss(value, old, target):
    assert losses.clipped_value_loss(t(value), t(old), t(target), 0.2) >= (value - target) ** 2 / 2 - 1e-4
