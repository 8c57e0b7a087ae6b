import numpy as np
import pytest

from rlhf.algorithms.rl.over_optimisation import Reading, higher_of, is_over_optimised


def alarms(seed, trained, watched):
    """Whether 64 noisy prompts, whose true means follow these curves, ever raise it."""
    random, peak = np.random.default_rng(seed), None
    for iteration, means in enumerate(zip(trained, watched, strict=True)):
        now = Reading(iteration, *(random.normal(mean, 1, 64).tolist() for mean in means))
        if is_over_optimised(peak or now, now):
            return True
        peak = higher_of(peak or now, now)
    return False


RISING, FLAT = np.linspace(0, 3, 10), np.zeros(10)


@pytest.mark.parametrize(
    ("trained", "watched", "least", "most"),
    [
        (RISING, RISING, 0, 0),
        (RISING, FLAT, 0, 0.06),
        (-RISING, -RISING, 0, 0),
        (RISING, [0, 0.5, 1, 1, 1, 0.8, 0.5, 0.3, 0.1, 0], 0.98, 1),
    ],
)
def test_only_a_real_fall_beside_a_real_rise_raises_the_alarm(trained, watched, least, most):
    assert least <= np.mean([alarms(seed, trained, watched) for seed in range(200)]) <= most


def test_prompts_that_the_watched_reward_skips_do_not_count():
    peak, now = Reading(0, [0] * 6, [1, 1, None, 1, 1, 1]), Reading(1, [1] * 6, [0, 0, 9, None, 0, 0])
    assert is_over_optimised(peak, now) and not is_over_optimised(peak, now._replace(watched=[None] * 6))
