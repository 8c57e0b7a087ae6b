import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rlhf.algorithms.rl import advantages

numbers = st.floats(-5, 5, width=32)
rows = st.lists(numbers, min_size=1, max_size=12).map(np.array)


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
