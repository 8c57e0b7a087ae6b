from rlhf.data.order import Seeds


def test_each_pass_over_the_data_meets_every_item_in_a_new_order():
    drawn = Seeds(3).draw("data", 20, 0, 40)
    assert sorted(drawn[:20]) == sorted(drawn[20:]) == list(range(20))
    assert drawn[:20] != drawn[20:]
    assert Seeds(3).draw("data", 20, 17, 6) == drawn[17:23]
    assert Seeds(3, attempt=1).draw("data", 20, 0, 40) != drawn
