"""Runs the user's `metric_fn` on the sampled text at each evaluation."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from reward_models.contract import Sample
from reward_models.event_loop import awaited
from reward_models.functions import FunctionScorer
from rlhf.errors import RunError, brief
from rlhf.types import Json, Metrics


class MetricFunction:
    def __init__(
        self, function: Callable[..., Any], tokenizer: Any, columns: Collection[str], append_eos: bool
    ) -> None:
        self.scorer = FunctionScorer("metric_fn", function, tokenizer, columns, {}, append_eos)

    def __call__(self, samples: Sequence[Sample]) -> Metrics:
        try:
            found: Json = awaited(self.scorer(samples))
            return {f"metrics/{name}": float(np.mean(np.asarray(values, float))) for name, values in found.items()}
        except Exception as error:
            raise RunError(f"`metric_fn` should return {{name: numbers}}, but failed with {brief(error)}.") from error
