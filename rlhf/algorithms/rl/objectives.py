"""An RL method is two pure functions: episodes to advantages, and log-probs to a loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import numpy as np

from rlhf.algorithms.rl import advantages, losses
from rlhf.config.schema import RL
from rlhf.errors import RunError, ToolkitError, excerpt, raised
from rlhf.plugins import import_callable
from rlhf.rollout.episode import Episode
from rlhf.types import Floats

if TYPE_CHECKING:
    from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# Takes all episodes of an iteration, group after group. Gives each a number, or one for each of its chosen tokens.
AdvantageFunction = Callable[[Sequence[Episode], RL], Sequence[Floats | float] | Floats]

# Gives each token's loss, and may add statistics for each token, which are logged as their means.
LossFunction = Callable[[losses.LossInputs, RL], "Tensor | tuple[Tensor, dict[str, Tensor]]"]


@dataclass(frozen=True)
class Objective:
    advantage: AdvantageFunction
    loss: LossFunction = losses.policy_loss
    by_token: bool = True  # a token's loss depends on that token alone, which can spare a pass of the output head

    def advantages(self, episodes: Sequence[Episode], settings: RL) -> list[Floats]:
        found = self.advantage(episodes, settings)
        try:
            pairs = zip(found, episodes, strict=True)
            spread = [np.broadcast_to(np.asarray(value, np.float64), len(e.logprobs)) for value, e in pairs]
            return [np.asarray_chkfinite(values) for values in spread]
        except (TypeError, ValueError) as error:
            raise RunError(
                "An advantage function must give each episode a finite number, or one for each of its tokens. It gave "
                f"{excerpt(repr(found), 60)} ({error})."
            ) from None

    def token_losses(self, inputs: losses.LossInputs, settings: RL) -> "tuple[Tensor, dict[str, Tensor]]":
        found = self.loss(inputs, settings)
        values, statistics = found if isinstance(found, tuple) else (found, {})
        if getattr(values, "shape", None) != inputs.logprobs.shape:
            raise RunError(f"A loss function must give one number for each token. It gave {excerpt(repr(values), 60)}.")
        if not isinstance(statistics, dict) or any(
            getattr(v, "shape", None) != values.shape for v in statistics.values()
        ):
            raise RunError(
                "A loss function's statistics must be a dict of tensors, each with one number for each token; their "
                f"means are logged. It gave {excerpt(repr(statistics), 60)}."
            )
        return values, statistics


OBJECTIVES = {
    "ppo": Objective(advantages.from_critic),
    **dict.fromkeys(["grpo", "dapo", "gspo", "cispo"], Objective(advantages.from_group_scores)),
    "dr_grpo": Objective(advantages.from_group_mean),
    "reinforce_pp": Objective(advantages.from_returns),
    "rloo": Objective(advantages.from_other_responses),
}


def objective_of(settings: RL) -> Objective:
    objective = replace(OBJECTIVES[settings.algorithm], by_token=settings.ratio == "token")
    if settings.advantage:
        own = import_callable(settings.advantage, "advantage function", ["episodes", "settings"])
        objective = replace(objective, advantage=_explained(own, settings.advantage))
    if settings.loss:
        own = import_callable(settings.loss, "loss function", ["inputs", "settings"])
        objective = replace(objective, loss=_explained(own, settings.loss), by_token=False)
    return objective


def _explained(function: Callable[P, T], name: str) -> Callable[P, T]:
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        import torch

        try:
            return function(*arguments, **named)
        except (ToolkitError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise RunError(f"`{name}` {raised(error)}.") from error

    return call
