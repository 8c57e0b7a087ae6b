"""The two things that RL adapts as it goes: the KL coefficient and the scale of the reward."""

import math
from dataclasses import dataclass

from rlhf.types import Floats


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

    def including(self, scores: Floats) -> "Moments":
        count, shift = self.count + len(scores), float(scores.mean()) - self.mean
        squares = self.squares + float(scores.var()) * len(scores) + shift**2 * self.count * len(scores) / count
        return Moments(count, self.mean + shift * len(scores) / count, squares)


def reward_divisor(std: float, mean: float) -> float:
    """A constant reward has no scale, and dividing by its rounding noise would make it huge."""
    return std if std > 1e-6 * max(1.0, abs(mean)) else 1.0
