"""GRPO and RLOO: advantages from the other responses to the same prompt, with no critic."""

import numpy as np

from rlhf.algorithms.advantages import group_normalized, leave_one_out
from rlhf.algorithms.on_policy import OnPolicy
from rlhf.rollout.experience import Rollout
from rlhf.types import Floats


class GroupBaseline(OnPolicy):
    def advantages(self, rollouts: list[Rollout], rewards: list[Floats]) -> tuple[list[Floats], list[Floats]]:
        totals = np.array([reward.sum() for reward in rewards]).reshape(-1, self.settings.group_size)
        baseline = group_normalized if self.settings.algorithm == "grpo" else leave_one_out
        advantages = [np.full(len(reward), value) for reward, value in zip(rewards, baseline(totals).flat, strict=True)]
        return advantages, [rollout.values for rollout in rollouts]
