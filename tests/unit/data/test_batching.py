from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.batching import across_ranks, by_token_budget


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 80), st.integers(1, 6))
def test_work_is_cut_within_budget_and_dealt_evenly(lengths, budget, ranks):
    groups, shares = by_token_budget(lengths, budget), across_ranks(lengths, ranks)
    for parts in (groups, shares):
        assert sorted(index for part in parts for index in part) == list(range(len(lengths)))
    assert all(len(group) == 1 or sum(lengths[index] for index in group) <= budget for group in groups)
    loads = [sum(lengths[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
