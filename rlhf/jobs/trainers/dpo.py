import logging
from contextlib import nullcontext

from rlhf.algorithms.base import Algorithm
from rlhf.algorithms.supervised.dpo import DPO
from rlhf.algorithms.supervised.kto import KTO
from rlhf.errors import Problems
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee
from rlhf.models.weights.offload import streaming_from_disk
from rlhf.types import Json, Ranking

log = logging.getLogger(__name__)


class DPOJob(Job[Ranking]):
    def check_settings(self, problems: Problems) -> None:
        if self.config.dpo.loss == "kto" and self.config.train.batch_size < 2:
            problems.add("KTO estimates its KL on each batch, so it needs a `train.batch_size` of 2 or more.")

    def evaluation_settings(self, algorithm: Algorithm) -> dict[str, Json]:
        return super().evaluation_settings(algorithm) | {"beta": self.config.dpo.beta}

    def build(self, trainee: Trainee) -> DPO | KTO:
        settings = self.config.dpo
        if settings.needs_reference:
            log.info("Computing the reference's log-probs.")
        model, place = trainee.trainable(), (self.world.device, trainee.precision.weight_dtype)
        with streaming_from_disk(model, *place) if trainee.lazy and settings.needs_reference else nullcontext():
            return (KTO if settings.loss == "kto" else DPO)(self.config, model, self.train, self.held_out, self.world)
