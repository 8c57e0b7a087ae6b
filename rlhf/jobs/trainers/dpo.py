import logging
from contextlib import nullcontext

from rlhf.algorithms.base import Algorithm
from rlhf.algorithms.supervised.dpo import DPO
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee
from rlhf.models.weights.offload import streaming_from_disk
from rlhf.types import Json, Ranking

log = logging.getLogger(__name__)


class DPOJob(Job[Ranking]):
    def evaluation_settings(self, algorithm: Algorithm) -> dict[str, Json]:
        return super().evaluation_settings(algorithm) | {"beta": self.config.dpo.beta}

    def build(self, trainee: Trainee) -> DPO:
        log.info("Computing the reference's log-probs.")
        model, place = trainee.trainable(), (self.world.device, trainee.precision.weight_dtype)
        with streaming_from_disk(model, *place) if trainee.lazy else nullcontext():
            return DPO(self.config, model, self.train, self.held_out, self.world)
