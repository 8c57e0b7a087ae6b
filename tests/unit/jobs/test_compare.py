import numpy as np
from pytest import approx

from rlhf.jobs.commands.compare import win_rate


def test_win_rate_has_wilsons_interval_and_counts_a_tree_once():
    second = np.array([1.0] * 70 + [-1.0] * 30)
    alone = win_rate(np.zeros(100), second, list(map(str, range(100))))
    assert alone == approx({"rate": 0.7, "low": 0.6041, "high": 0.7811}, abs=1e-3)
    assert win_rate(np.zeros(400), np.tile(second, 4), list(map(str, range(100))) * 4) == approx(alone)
    assert win_rate(second, second, list(map(str, range(100))))["rate"] == 0.5
