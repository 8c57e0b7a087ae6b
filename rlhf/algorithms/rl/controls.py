"""The two things that RL adapts as it goes: the KL coefficient and the scale of the reward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class Spread(NamedTuple):
    """What a run knows of its scores, or of one data set's."""

    moments: Moments = Moments()
    first_std: float | None = None  # of the scores up to the first iteration in which they differed

    def including(self, scores: Sequence[float]) -> "Spread":
        if not scores:
            return self
        moments = self.moments.including(scores)
        return Spread(moments, self.first_std or (moments.std if max(scores) > min(scores) else None))


class Scale(NamedTuple):
    """A reward is its score less `shift`, over `divisor`."""

    shift: float
    divisor: float
    std: float  # of the rewards that result


def reward_divisor(settings: RL, moments: Moments, first_std: float | None) -> float:
    """What `rl.scale_reward` divides by. A constant reward has no scale, and dividing by its rounding would be huge."""
    std = {"running": moments.std, "fixed": settings.reward_std or first_std or 0.0}.get(settings.scale_reward, 1.0)
    return std if std > 1e-6 * max(1.0, abs(moments.mean)) else 1.0


def reward_scale(settings: RL, spread: Spread, is_one_of_several: bool) -> Scale:
    """Without groups, a batch has one baseline, so data sets with different rewards must also be centred."""
    divisor = reward_divisor(settings, *spread)
    # Under a discount, a shift would favour long or short responses.
    centres = is_one_of_several and settings.scale_reward != "none" and settings.gamma == 1
    shift = spread.moments.mean if centres and not settings.objective.uses_groups else 0.0
    return Scale(shift, divisor, spread.moments.std / divisor)


def settings_with_kl(settings: RL, kl_coef: float) -> RL:
    """The settings with the current KL coefficient, or 0 if the KL is in the loss."""
    return settings.model_copy(update={"kl_coef": kl_coef if settings.kl_in == "reward" else 0.0})
