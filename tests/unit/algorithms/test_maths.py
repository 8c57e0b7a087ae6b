import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rlhf.algorithms.rl import advantages, controls, losses
from rlhf.algorithms.supervised import losses as supervised_losses
from rlhf.config.schema import Optimizer
from rlhf.data.batching import across_ranks, by_token_budget
from rlhf.data.order import Seeds
from rlhf.jobs.compare import win_rate
from rlhf.training.optimizers import lr_factor, total_norm

numbers = st.floats(-5, 5, width=32)
rows = st.lists(numbers, min_size=1, max_size=12).map(np.array)
t = torch.tensor


def test_gae_by_hand():
    # The errors are 0 + .9 * .2 - .5 = -.32, then 0 + .9 * .1 - .2 = -.11, then 1 - .1 = .9, and gamma * lambda is .72.
    found = advantages.generalized_advantages(np.array([0, 0, 1.0]), np.array([0.5, 0.2, 0.1]), 0.9, 0.8)
    assert found == approx([0.06736, 0.538, 0.9])


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=10), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_weighted_mean_of_n_step_advantages(steps, gamma, lam):
    rewards, values = np.array(steps).T

    def n_step(start, n):
        tail = gamma**n * values[start + n] if start + n < len(values) else 0
        return sum(gamma**k * rewards[start + k] for k in range(n)) + tail - values[start]

    def mixture(start):
        left = len(values) - start
        return sum((1 - lam) * lam ** (n - 1) * n_step(start, n) for n in range(1, left)) + lam ** (left - 1) * n_step(
            start, left
        )

    assert advantages.generalized_advantages(rewards, values, gamma, lam) == approx(
        list(map(mixture, range(len(values)))), abs=1e-9
    )


@given(st.lists(rows, min_size=1, max_size=5))
def test_whitening_is_over_all_tokens_and_stays_finite(responses):
    whitened = np.concatenate(advantages.whiten(responses))
    assert whitened.mean() == approx(0, abs=1e-6)
    assert whitened.std() == approx(1, abs=1e-3) if np.concatenate(responses).std() > 0.01 else whitened.std() <= 1


def test_whitening_by_hand():
    first, second = advantages.whiten([np.array([1.0]), np.array([3.0, 5.0])])
    assert [*first, *second] == approx([-math.sqrt(1.5), 0, math.sqrt(1.5)])
    assert advantages.whiten([np.array([7.0])])[0] == [0]


def test_group_baselines_by_hand():
    totals = np.array([[1.0, 2.0, 6.0], [4.0, 4.0, 4.0]])
    assert advantages.leave_one_out(totals).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert advantages.group_normalized(totals) == approx(np.array([[-2, -1, 3], [0, 0, 0]]) / math.sqrt(7), abs=1e-4)


def test_policy_loss_by_hand():
    ratios, gains = t([1.5, 1.5, 0.5, 0.5, 1.1]), t([2.0, -2.0, 2.0, -2.0, 1.0])
    loss, clipped = losses.clipped_policy_loss(ratios.log() - 3, torch.full((5,), -3.0), gains, 0.2)
    assert loss.tolist() == approx([-2.4, 3.0, -1.0, 1.6, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]


@given(numbers, numbers, st.floats(0.05, 0.5))
def test_policy_loss_is_pessimistic_and_has_no_gradient_where_clipped(log_ratio, advantage, clip):
    logprob = t([log_ratio], requires_grad=True)
    loss, clipped = losses.clipped_policy_loss(logprob, t([0.0]), t([advantage]), clip)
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


def test_ranking_loss_by_hand():
    pairs = (math.log1p(math.exp(-2)) + math.log1p(math.exp(-1)) + math.log1p(math.exp(1))) / 3
    assert supervised_losses.ranking_loss(t([2.0, 0.0, 1.0]), 0.3).item() == approx(pairs + 0.3 * 5 / 3)


def test_distillation_losses_by_hand():
    lm, kl, mse = supervised_losses.distillation_losses(
        t([[5.0, 5.0]]), t([[0.0, 2 * math.log(3)]]), t([0]), temperature=2
    )
    assert [lm, kl, mse] == approx(
        [math.log(2), 4 * (0.25 * math.log(0.5) + 0.75 * math.log(1.5)), math.log(3) ** 2], rel=1e-5
    )


@pytest.mark.parametrize(
    ("kl", "target", "expected"), [(6.6, 6, 0.101), (60, 6, 0.102), (0, 6, 0.098), (1, 1e-9, 0.102), (60, None, 0.1)]
)
def test_kl_controller_by_hand(kl, target, expected):
    assert controls.adapted_kl_coef(0.1, kl, target, responses=100, horizon=1000) == approx(expected)


@given(st.floats(-10, 100), st.floats(0.01, 50), st.integers(1, 1000))
def test_kl_controller_pushes_towards_its_target_and_stays_positive(kl, target, responses):
    coef = controls.adapted_kl_coef(1.0, kl, target, responses, 1000)
    assert 0.8 <= coef <= 1.2
    assert (coef - 1) * (kl - target) >= 0


@given(st.lists(rows, min_size=2, max_size=5))
def test_running_moments_equal_those_of_all_scores(batches):
    moments = controls.Moments()
    for batch in batches:
        moments = moments.including(batch)
    everything = np.concatenate(batches)
    assert [moments.mean, moments.std] == approx([everything.mean(), everything.std(ddof=1)], abs=1e-7)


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


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 80), st.integers(1, 6))
def test_work_is_cut_within_budget_and_dealt_evenly(lengths, budget, ranks):
    groups, shares = by_token_budget(lengths, budget), across_ranks(lengths, ranks)
    for parts in (groups, shares):
        assert sorted(index for part in parts for index in part) == list(range(len(lengths)))
    assert all(len(group) == 1 or sum(lengths[index] for index in group) <= budget for group in groups)
    loads = [sum(lengths[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)


def test_each_pass_over_the_data_meets_every_item_in_a_new_order():
    drawn = Seeds(3).draw("data", 20, 0, 40)
    assert sorted(drawn[:20]) == sorted(drawn[20:]) == list(range(20))
    assert drawn[:20] != drawn[20:]
    assert Seeds(3).draw("data", 20, 17, 6) == drawn[17:23]
    assert Seeds(3, attempt=1).draw("data", 20, 0, 40) != drawn


def test_win_rate_has_wilsons_interval_and_counts_a_tree_once():
    second = np.array([1.0] * 70 + [-1.0] * 30)
    alone = win_rate(np.zeros(100), second, list(map(str, range(100))))
    assert alone == approx({"rate": 0.7, "low": 0.6041, "high": 0.7811}, abs=1e-3)
    assert win_rate(np.zeros(400), np.tile(second, 4), list(map(str, range(100))) * 4) == approx(alone)
    assert win_rate(second, second, list(map(str, range(100))))["rate"] == 0.5


def test_the_norm_of_a_large_gradient_counts_its_small_entries():
    embedding = torch.full((50_000, 64), 1e-4)
    embedding[0] = 1
    gradients = [embedding, torch.full((4,), 0.5), torch.tensor(2.0)]
    assert float(total_norm(gradients)) == pytest.approx((64 + 49_999 * 64e-8 + 1 + 4) ** 0.5, rel=3e-5)
