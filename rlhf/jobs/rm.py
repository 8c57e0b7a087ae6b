"""`rlhf rm`"""

from collections.abc import Callable
from typing import Any, ClassVar

from rlhf.algorithms.supervised.reward_modeling import RewardModeling
from rlhf.errors import Problems
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee
from rlhf.models.scalar import shift_scores
from rlhf.training.engines.base import Engine
from rlhf.types import Json, Ranking


class RewardModelJob(Job[Ranking]):
    name = "rm"
    method = "reward modelling"
    card_sections: ClassVar = ["rm"]
    scores = True

    def check_method(self, problems: Problems) -> None:
        self.description.separate_pad_token()

    def build(self, trainee: Trainee) -> RewardModeling:
        return RewardModeling(self.config, trainee.trainable(), self.train, self.held_out, self.world)

    def export_state(self, algorithm: Any, engine: Engine) -> dict[str, Json]:
        with engine.unsharded() as model:
            return super().export_state(algorithm, engine) | {"mean_score": algorithm.mean_score(model)}

    def finish(self, algorithm: Any, engine: Engine) -> Callable[[Any], None]:
        """The loss fixes only differences, so the scores are centred. The tokenizer keeps the trained length."""
        with engine.unsharded() as model:
            mean = algorithm.mean_score(model)
        self.chat.tokenizer.model_max_length, self.chat.tokenizer.truncation_side = self.max_tokens, "left"
        return lambda model: shift_scores(model, -mean)
