"""A method that was written against the first release, as a subclass, still trains as it did."""

from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
from rlhf.algorithms.group import GroupBaseline
from rlhf.algorithms.on_policy import Experience
from rlhf.algorithms.ppo import PPO
from rlhf.rollout.experience import Rollout

from rlhf.jobs.rl import ALGORITHMS


@pytest.mark.parametrize(("name", "base"), [("ppo", PPO), ("grpo", GroupBaseline)])
def test_overrides_that_defer_to_their_base_change_nothing(train, monkeypatch, name, base):
    calls = set()

    class Deferring(base):
        def advantages(self, rollouts, rewards):
            calls.add("advantages")
            copies = [replace(Rollout(r.sample, r.score, r.logprobs, r.values, r.penalty, r.kl)) for r in rollouts]
            assert all(np.array_equal(a.tokens.ids, b.tokens.ids) for a, b in zip(copies, rollouts, strict=True))
            return base.advantages(self, copies, rewards)

        def loss(self, micro_batch):
            calls.add("loss")
            return super().loss([Experience(item.tokens, item.table) for item in micro_batch])

    settings = {"rl__algorithm": name, "rl__kl_coef": 0.5, "rl__group_size": 2}
    plain = train(output="plain", **settings).run_dir
    monkeypatch.setitem(ALGORITHMS, name, Deferring)
    own = train(output="own", **settings).run_dir
    assert calls == {"advantages", "loss"} and kit.largest_gap(plain, own) < 1e-6


def test_an_overridden_loss_keeps_the_weights_of_its_episodes(train, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "ppo", type("Own", (PPO,), {"loss": lambda self, batch: PPO.loss(self, batch)}))
    own = train(rl__mask_truncated=True, sampling__stop=[" "])
    monkeypatch.setitem(ALGORITHMS, "ppo", PPO)
    train(output="usual", rl__mask_truncated=True, sampling__stop=[" "])
    assert 0 < own.metrics[-1]["rollout/cut"] < 1 and kit.largest_gap("run", "usual") == 0


def test_a_subclass_s_advantages_and_loss_are_the_ones_that_are_trained_on(train, monkeypatch):
    class Constant(PPO):
        def advantages(self, rollouts, rewards):
            return [np.full(len(reward), 3.0) for reward in rewards], [rollout.values for rollout in rollouts]

        def loss(self, micro_batch):
            total, statistics = super().loss(micro_batch)
            return total, statistics | {"seen": torch.tensor(sum(item.table[2].sum() for item in micro_batch))}

    monkeypatch.setitem(ALGORITHMS, "ppo", Constant)
    assert kit.untimed(train().run_dir)[-1]["seen"] == pytest.approx(3)
