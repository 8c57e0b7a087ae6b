"""`rlhf rm`"""

from collections.abc import Callable
from typing import Any, ClassVar

from rlhf.algorithms.supervised.reward_modeling import RewardModeling
from rlhf.errors import Problems
from rlhf.jobs.job import Job
from rlhf.jobs.trainee import Trainee
from rlhf.models.descriptions import text_config
from rlhf.models.scalar import shift_scores
from rlhf.training.engines.base import Engine
from rlhf.types import Ranking


class RewardModelJob(Job[Ranking]):
    name = "rm"
    method = "reward modelling"
    card_sections: ClassVar = ["rm"]
    scores = True

    def check_method(self, problems: Problems) -> None:
        # transformers reads a classifier at the last token that is not padding, and that must be the final EOS.
        tokenizer = self.chat.tokenizer
        if tokenizer.pad_token in (None, tokenizer.eos_token):
            tokenizer.add_special_tokens({"pad_token": "<|padding|>"})
        text_config(self.description.config).pad_token_id = tokenizer.pad_token_id

    def build(self, trainee: Trainee) -> RewardModeling:
        return RewardModeling(self.config, trainee.trainable(), self.train, self.held_out, self.world)

    def finish(self, algorithm: Any, engine: Engine) -> Callable[[Any], None]:
        """The loss fixes only differences, so the scores are centred. The tokenizer keeps the trained length."""
        with engine.unsharded() as model:
            mean = algorithm.mean_score(model)
        self.chat.tokenizer.model_max_length, self.chat.tokenizer.truncation_side = self.max_tokens, "left"
        return lambda model: shift_scores(model, -mean)
