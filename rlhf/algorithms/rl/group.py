"""GRPO and RLOO: advantages from the other responses to the same prompt, with no critic."""

import numpy as np

from rlhf.algorithms.rl.advantages import group_normalized, leave_one_out
from rlhf.algorithms.rl.on_policy import OnPolicy
from rlhf.rollout.collector import Rollout
from rlhf.types import Floats


class GroupBaseline(OnPolicy):
    def advantages(self, rollouts: list[Rollout], rewards: list[Floats]) -> tuple[list[Floats], list[Floats]]:
        shape = (-1, self.settings.group_size)
        totals = np.reshape([reward.sum() for reward in rewards], shape)
        if self.settings.algorithm == "rloo":
            gains = leave_one_out(totals)
        else:
            # Only scores are normalised. Else, in a group that scores alike, the penalty would be blown up to size 1.
            penalties = self.state.kl_coef * np.reshape([rollout.penalty.sum() for rollout in rollouts], shape)
            gains = group_normalized(totals + penalties) - leave_one_out(penalties)
        advantages = [np.full(len(reward), gain) for reward, gain in zip(rewards, gains.flat, strict=True)]
        return advantages, [rollout.values for rollout in rollouts]
