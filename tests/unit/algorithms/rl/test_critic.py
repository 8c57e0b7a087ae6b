from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from rlhf.algorithms.rl import critic
from rlhf.algorithms.rl.advantages import from_critic
from rlhf.config.schema import RL
from rlhf.rollout.episode import Episode

SETTINGS, LENGTH = RL(kl_coef=1, whiten_advantages=False), 200
WINS = np.arange(64) % 2


def episodes(values_of, penalty=0.0, settings=SETTINGS):
    """Half of them win, at their last token. `values_of` takes whether one wins."""
    zeros, made = np.zeros(LENGTH), []
    for wins in WINS:
        score, values, rewards = SimpleNamespace(scored=True), zeros + values_of(wins), np.append(zeros[1:], wins)
        made.append(Episode([], 0, None, score, None, zeros, values, zeros + penalty, zeros, rewards=rewards))
    return critic.with_returns(made, settings)


def knows_from(position):
    return lambda wins: np.where(np.arange(LENGTH) >= position, wins, 0.5)


def test_targets_are_the_actual_returns_whatever_lambda_and_the_values_are():
    _, won = episodes(knows_from(3), 0.01, RL(lam=0.5, gamma=0.5, kl_coef=2))[:2]
    assert won.returns[-3:] == approx([0.215, 0.47, 0.98])


@pytest.mark.parametrize(
    ("values_of", "penalty", "explains"),
    [
        (lambda wins: 0.5, 0, False),
        (lambda wins: np.random.default_rng(wins).normal(0.5, 0.3, LENGTH), 0, False),
        (lambda wins: 0.8 * wins, 0, True),  # it knows only which prompts are easy
        (lambda wins: 0.5 - 0.01 * np.arange(LENGTH, 0, -1), 0.01, True),  # and this only how much penalty is left
    ],
)
def test_a_critic_that_reads_nothing_from_the_responses_is_only_a_baseline(values_of, penalty, explains):
    batch = episodes(values_of, penalty)
    assert (critic.explained_variance(batch) > 0.5) == explains and critic.bootstrapped_share(batch) == 0
    assert np.array(from_critic(batch, SETTINGS)) == approx(np.array([e.returns - e.values for e in batch]))


def test_a_critic_that_knows_gives_the_credit_to_the_deciding_token_and_some_to_those_before_it():
    batch = episodes(knows_from(41))
    assert critic.foresight(batch) == approx(1 - 41 / LENGTH)
    won = from_critic(batch, SETTINGS)[1]
    assert won[40] == approx(0.5) and won[0] == approx(0.5 / 4, abs=1e-3) and not won[41:].any()
    assert from_critic(batch, SETTINGS.model_copy(update={"lam": 0.5}))[1][38:42] == approx([0.125, 0.25, 0.5, 0])


def test_unscored_episodes_count_in_neither_the_scale_nor_the_foresight():
    batch = episodes(knows_from(41))
    odd = replace(batch[0], score=SimpleNamespace(scored=False), returns=batch[0].returns + 1000)
    assert critic.foresight([*batch, odd]) == critic.foresight(batch) and critic.foresight([odd]) == 0
    assert critic.with_scaled_values([*batch, odd], SETTINGS, 0)[0].value_scale == approx((0.5, 0.5))


def test_the_scale_of_a_batch_that_scores_alike_is_that_of_the_scores_so_far():
    won = episodes(lambda wins: 2.0, 1e-6)[1::2]
    assert critic.with_scaled_values(won, SETTINGS, 0.25)[0].values[0] == approx(1.5, abs=1e-3)
    assert critic.with_scaled_values(episodes(lambda wins: 0)[1::2], SETTINGS, 0)[0].value_scale == (1, 1)
