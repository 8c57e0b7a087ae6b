"""A Hugging Face sequence classifier."""

from typing import Literal

from rlhf.config.fields import Count, Natural, Switch, Text
from rlhf.config.rewards import RewardSettings, name_from_path


class TokenizedReward(RewardSettings):
    """How a sample becomes a reward model's tokens."""

    input: Literal["sample", "output", "pair"] = "sample"
    tokenizer: Text | None = None
    max_tokens: Count | None = None
    append_eos: Switch = False

    @property
    def model_names(self) -> list[str]:
        return [self.tokenizer] if self.tokenizer else []


class ModelReward(TokenizedReward):
    builder = "reward_models.classifier:from_settings"

    model: Text
    revision: Text | None = None
    label: Text | Natural | None = None
    output: Literal["auto", "probability", "logit"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    @property
    def default_name(self) -> str:
        return name_from_path(self.model)

    @property
    def public_source(self) -> str:
        return self.model

    @property
    def model_names(self) -> list[str]:
        return [self.model, *super().model_names]


SETTINGS = ModelReward
