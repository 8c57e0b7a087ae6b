"""The two things that RL adapts as it goes: the KL coefficient and the scale of the reward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlhf.config.schema import RL


def adapted_kl_coef(coef: float, kl: float, target: float | None, responses: int, horizon: int) -> float:
    """Ziegler et al. 2019, section 2.2. `kl` is in nats per response. With no target the coefficient is fixed."""
    if target is None:
        return coef
    return coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * responses / horizon)


@dataclass(frozen=True)
class Moments:
    """The mean and spread of all scores so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # summed squared distances from the mean

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1))

    def including(self, scores: Sequence[float]) -> "Moments":
        count, shift = self.count + len(scores), float(np.mean(scores)) - self.mean
        squares = self.squares + float(np.var(scores)) * len(scores) + shift**2 * self.count * len(scores) / count
        return Moments(count, self.mean + shift * len(scores) / count, squares)


def reward_divisor(settings: RL, moments: Moments, first_std: float | None) -> float:
    """What `rl.scale_reward` divides by. A constant reward has no scale, and dividing by its rounding would be huge."""
    std = {"running": moments.std, "fixed": settings.reward_std or first_std or 0.0}.get(settings.scale_reward, 1.0)
    return std if std > 1e-6 * max(1.0, abs(moments.mean)) else 1.0


def settings_with_kl(settings: RL, kl_coef: float) -> RL:
    """The settings with the current KL coefficient, or 0 if the KL is in the loss."""
    return settings.model_copy(update={"kl_coef": kl_coef if settings.kl_in == "reward" else 0.0})
