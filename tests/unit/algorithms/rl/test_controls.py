import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rlhf.algorithms.rl import controls

numbers = st.floats(-5, 5, width=32)
rows = st.lists(numbers, min_size=1, max_size=12).map(np.array)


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
