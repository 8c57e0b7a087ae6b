import logging
from collections.abc import Callable

from transformers import PreTrainedModel

from reward_models import verdict
from rlhf.algorithms.supervised.reward_modeling import RewardModeling
from rlhf.errors import Problems
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee
from rlhf.models.scalar import shift_scores
from rlhf.training.engines.base import Engine
from rlhf.types import Json, Ranking

log = logging.getLogger(__name__)


class RewardModelJob(Job[Ranking]):
    def check_method(self, problems: Problems) -> None:
        self.description.separate_pad_token()

    def build(self, trainee: Trainee) -> RewardModeling:
        return RewardModeling(self.config, trainee.trainable(), self.train, self.held_out, self.world)

    def export_state(self, algorithm: RewardModeling, engine: Engine) -> dict[str, Json]:  # type: ignore[override]
        with engine.layerwise() as model:
            found = {"mean_score": algorithm.mean_score(model), verdict.KEY: algorithm.verdict(model)}
        return super().export_state(algorithm, engine) | found

    def finish(self, algorithm: RewardModeling, engine: Engine) -> Callable[[PreTrainedModel], None]:  # type: ignore[override]
        """Centres the scores, since the loss determines only their differences."""
        with engine.layerwise() as model:
            mean, found = algorithm.mean_score(model), algorithm.verdict(model)
        if doubt := verdict.doubt("of this run", found):
            log.warning(doubt)

        def change(model: PreTrainedModel) -> None:
            shift_scores(model, -mean)
            setattr(model.config, verdict.KEY, found)

        return change
