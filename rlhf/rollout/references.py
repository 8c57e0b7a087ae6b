"""The frozen model that a KL is measured against: the starting policy, or a teacher."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.linear import drop_compute_copies
from rlhf.models.prediction import Prediction
from rlhf.models.weights.gathered import ShardedModel
from rlhf.models.weights.offload import FrozenModel
from rlhf.types import Tokens


class Reference(Protocol):
    """It may be in this process or on a server."""

    def in_use(self) -> AbstractContextManager[None]: ...

    def predict(self, batch: Sequence[Tokens]) -> Prediction: ...


class LocalReference(FrozenModel):
    model: LanguageModel

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with super().in_use():
            yield
        drop_compute_copies(self.model)  # they are made once an iteration, and the update needs their memory

    def predict(self, batch: Sequence[Tokens]) -> Prediction:
        return self.model(batch)


class ShardedReference(ShardedModel):
    def predict(self, batch: Sequence[Tokens]) -> Prediction:
        return self.model(batch)
