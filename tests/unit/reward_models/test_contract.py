import pytest
from reward_samples import CHAT, SAMPLES, totals

from reward_models.contract import Reward
from rlhf.errors import RunError


@pytest.mark.parametrize(
    "result", [None, 1.0, [1, 2], ["1", "2", "3"], [1, [None], 3], [1, float("inf"), 3], [[1] * 99] * 3, {"a": 1}]
)
def test_every_result_is_checked(result):
    with pytest.raises(RunError, match=r"`f` returned .*prompt '"):
        Reward("f", lambda _: result).per_token(SAMPLES, CHAT)


def test_an_exception_is_traced_to_its_sample():
    with pytest.raises(RunError, match=r"ZeroDivisionError.*The sample: prompt 'So', output ''"):
        totals({"function": "f"}, f=lambda outputs: [1 / len(output) for output in outputs])
