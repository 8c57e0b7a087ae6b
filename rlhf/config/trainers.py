"""The trainers. Each one's code is named and not imported, so that a command starts without PyTorch."""

from dataclasses import dataclass
from typing import Literal

from rlhf.config.schema import Config


@dataclass(frozen=True)
class Trainer:
    job: str  # the class that checks its input and builds its loss, as `module:name`
    title: str  # for the model card
    summary: str  # for `rlhf --help`
    data: Literal["rl", "sft", "rm"]  # prompts, replies to imitate, or ranked replies
    settings: tuple[str, ...] = ()  # its sections of the config
    trains_classifier: bool = False  # and not a language model
    maximizes_reward: bool = False  # which calls for a lower learning rate
    takes_metric_fn: bool = False
    allows_pipeline: bool = False

    def purpose(self, config: Config) -> Literal["rl", "sft", "rm", "kto"]:
        """What the run reads its records as."""
        return "kto" if "dpo" in self.settings and config.dpo.loss == "kto" else self.data

    @property
    def samples(self) -> bool:
        """Whether it trains on its own samples."""
        return self.data == "rl"


TRAINERS = {
    "rl": Trainer(
        "rlhf.jobs.trainers.rl:RLJob",
        "RL",
        "train a policy on a reward",
        data="rl",
        settings=("rl", "sampling"),
        maximizes_reward=True,
        takes_metric_fn=True,
    ),
    "sft": Trainer(
        "rlhf.jobs.trainers.sft:SFTJob",
        "SFT",
        "fine-tune on conversations or plain text",
        data="sft",
        settings=("sft",),
        takes_metric_fn=True,
        allows_pipeline=True,
    ),
    "rm": Trainer(
        "rlhf.jobs.trainers.rm:RewardModelJob",
        "reward modelling",
        "train a reward model on ranked replies",
        data="rm",
        settings=("rm",),
        trains_classifier=True,
    ),
    "dpo": Trainer(
        "rlhf.jobs.trainers.dpo:DPOJob",
        "DPO",
        "tune a policy directly on ranked replies, or on thumbs up and down",
        data="rm",
        settings=("dpo",),
        maximizes_reward=True,
    ),
    "distill": Trainer(
        "rlhf.jobs.trainers.distill:DistillJob",
        "distillation",
        "train a student on a teacher's distribution, over its own samples or the data's text",
        data="sft",
        settings=("distill",),
    ),
}
