"""A reward model on a Triton server."""

from rlhf.config.fields import Text
from rlhf.config.rewards import name_from_path
from rlhf.config.rewards.model import TokenizedReward


class TritonReward(TokenizedReward):
    builder = "reward_models.triton:TritonScorer"

    triton: Text

    @property
    def default_name(self) -> str:
        return name_from_path(self.triton)

    @property
    def public_source(self) -> str:
        return "a Triton server"

    @property
    def address(self) -> str:
        return self.triton


SETTINGS = TritonReward
