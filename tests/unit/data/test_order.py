from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.data.order import Seeds, interleaved


def test_each_pass_over_the_data_meets_every_item_in_a_new_order():
    drawn = Seeds(3).draw("data", 20, 0, 40)
    assert sorted(drawn[:20]) == sorted(drawn[20:]) == list(range(20))
    assert drawn[:20] != drawn[20:]
    assert Seeds(3).draw("data", 20, 17, 6) == drawn[17:23]
    assert Seeds(3, attempt=1).draw("data", 20, 0, 40) != drawn


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=6), st.integers(0, 200), st.integers(1, 40))
def test_a_merge_has_its_shares_everywhere_and_can_start_anywhere(weights, start, count):
    merged = interleaved(weights, 0, start + count)
    assert interleaved(weights, start, count) == merged[start:]
    for stream, weight in enumerate(weights):
        positions = [position for own, position in merged if own == stream]
        assert positions == list(range(len(positions)))
        assert abs(len(positions) - len(merged) * weight / sum(weights)) <= len(weights) / 2
