"""A Python function."""

from rlhf.config.fields import Json, Switch, Text
from rlhf.config.rewards import RewardSettings


class FunctionReward(RewardSettings):
    builder = "reward_models.functions:from_settings"

    function: Text
    args: dict[str, Json] = {}
    append_eos: Switch = False

    @property
    def default_name(self) -> str:
        return self.function.rpartition(":")[2] or "function"

    @property
    def public_source(self) -> str:
        return self.function


SETTINGS = FunctionReward
