"""`rlhf dpo`"""

import logging
from typing import ClassVar

from rlhf.algorithms.supervised.dpo import DPO
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee
from rlhf.types import Ranking

log = logging.getLogger(__name__)


class DPOJob(Job[Ranking]):
    name, method = "dpo", "DPO"
    card_sections: ClassVar = ["dpo"]

    def build(self, trainee: Trainee) -> DPO:
        log.info("Computing the reference's log-probs.")
        return DPO(self.config, trainee.trainable(), self.train, self.held_out, self.world)
