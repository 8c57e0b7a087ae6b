"""Imports a run's advantage function and loss function, ours or the user's, and checks what they return."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlhf.algorithms.rl.losses import LossInputs
from rlhf.config.fields import AUTO
from rlhf.config.schema import RL
from rlhf.errors import RunError, ToolkitError, excerpt, raised
from rlhf.plugins import import_callable
from rlhf.rollout.episode import Episode
from rlhf.types import Floats

if TYPE_CHECKING:
    from torch import Tensor


def advantage_function(settings: RL) -> Callable[[Sequence[Episode], RL], list[Floats]]:
    """The result gives each episode one advantage for each of its tokens."""
    function = _imported(settings.advantage or settings.objective.advantage, "advantage function", "episodes")

    def checked(episodes: Sequence[Episode], settings: RL) -> list[Floats]:
        found = function(episodes, settings)
        try:
            pairs = zip(found, episodes, strict=True)
            spread = [np.broadcast_to(np.asarray(value, np.float64), len(e.logprobs)) for value, e in pairs]
            return [np.asarray_chkfinite(values) for values in spread]
        except (TypeError, ValueError) as error:
            raise RunError(
                "An advantage function must give each episode a finite number, or one for each of its tokens. It gave "
                f"{excerpt(repr(found), 60)} ({error})."
            ) from None

    return checked


def loss_function(settings: RL) -> "Callable[[LossInputs, RL], tuple[Tensor, dict[str, Tensor]]]":
    """The result gives each token's loss, and statistics for each token, whose means are logged."""
    function = _imported(settings.loss or settings.objective.loss, "loss function", "inputs")

    def checked(inputs: LossInputs, settings: RL) -> "tuple[Tensor, dict[str, Tensor]]":
        found = function(inputs, settings)
        values, statistics = found if isinstance(found, tuple) else (found, {})
        if getattr(values, "shape", None) != inputs.logprobs.shape:
            raise RunError(f"A loss function must give one number for each token. It gave {excerpt(repr(values), 60)}.")
        if not isinstance(statistics, dict) or any(
            getattr(each, "shape", None) != values.shape for each in statistics.values()
        ):
            raise RunError(
                "A loss function's statistics must be a dict of tensors, each with one number for each token; their "
                f"means are logged. It gave {excerpt(repr(statistics), 60)}."
            )
        return values, statistics

    return checked


def _imported(reference: str, kind: str, first_argument: str) -> Callable[[object, RL], Any]:
    function = import_callable(reference, kind, [first_argument, "settings"])
    if reference.startswith("rlhf."):
        return function

    def explained(given: object, settings: RL) -> object:
        import torch

        try:  # the user's function may compute with lambda, so it gets a number
            return function(given, settings.model_copy(update={"lam": 1.0}) if settings.lam == AUTO else settings)
        except (ToolkitError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise RunError(f"`{reference}` {raised(error)}.") from error

    return explained
