"""`rlhf sft`"""

from rlhf.algorithms.sft import SFT
from rlhf.errors import Problems
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee


class SFTJob(Job):
    name = purpose = "sft"
    method = "SFT"

    def check_method(self, problems: Problems) -> None:
        if self.chat.tokenizer.eos_token is None:
            problems.add(
                f"The tokenizer of {self.config.model.name} has no EOS token, so no reply could end. Is it a language model?"
            )

    def build(self, trainee: Trainee) -> SFT:
        return SFT(self.config, trainee.trainable(), self.train, self.held_out, self.world)
