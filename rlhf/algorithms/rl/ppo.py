"""PPO: advantages from a critic."""

from rlhf.algorithms.rl.advantages import generalized_advantages, whiten
from rlhf.algorithms.rl.on_policy import OnPolicy
from rlhf.rollout.collector import Rollout
from rlhf.types import Floats


class PPO(OnPolicy):
    def advantages(self, rollouts: list[Rollout], rewards: list[Floats]) -> tuple[list[Floats], list[Floats]]:
        advantages = [
            generalized_advantages(reward, rollout.values, self.settings.gamma, self.settings.lam)
            for rollout, reward in zip(rollouts, rewards, strict=True)
        ]
        returns = [advantage + rollout.values for rollout, advantage in zip(rollouts, advantages, strict=True)]
        return whiten(advantages) if self.settings.whiten_advantages else advantages, returns
