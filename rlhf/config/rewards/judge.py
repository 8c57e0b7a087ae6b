"""A language model behind an OpenAI-compatible server."""

import re
from typing import ClassVar, Self

from pydantic import model_validator

from rlhf.config.fields import ADDRESS, Count, Json, Natural, Switch, Text, Variable
from rlhf.config.rewards import RewardSettings


class JudgeReward(RewardSettings):
    builder = "reward_models.judge:JudgeScorer"
    public_source: ClassVar[str] = "a judge model"
    runs_on_main: ClassVar[bool] = True  # so that `concurrency` is global

    judge: Text
    judge_model: Text | None = None
    rubric: Text | None = None
    reference: Text | None = None
    images: Switch | None = None
    max_tokens: Count | None = None
    args: dict[str, Json] = {}
    api_key_env: Variable | None = None
    concurrency: Count = 8
    retries: Natural | None = None

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if not re.fullmatch(rf"{ADDRESS}(\?api-version=[\w.-]+)?", self.judge):
            raise ValueError(
                "`judge` should be an address like http://localhost:8080/v1, with no password or query other than "
                "Azure's api-version"
            )
        return self

    @property
    def address(self) -> str:
        return self.judge


SETTINGS = JudgeReward
