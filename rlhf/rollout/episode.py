"""The one record that goes from the sampler to the loss."""

from dataclasses import dataclass, field

import numpy as np

from reward_models.contract import Sample, Score
from rlhf.types import Floats, Ints, Message, Tokens


def _unset() -> Floats:
    return np.empty(0)


@dataclass
class Episode:
    """Each array has one entry for each token that the policy chose, which are `tokens.targets`."""

    tokens: Tokens
    logprobs: Floats  # when they were sampled
    versions: Ints  # of the weights that sampled them
    sample: Sample  # the text, as rewards read it
    score: Score
    values: Floats  # the critic's, or zeros
    penalty: Floats  # in nats, for leaving the reference
    kl: Floats  # the estimate that is reported; it equals `penalty` unless sampling is truncated
    reference_logprobs: Floats = field(default_factory=_unset)  # only for a KL term in the loss
    rewards: Floats = field(default_factory=_unset)  # the score, scaled and clipped, without the penalty
    advantages: Floats = field(default_factory=_unset)
    returns: Floats = field(default_factory=_unset)  # what the critic learns to predict

    @property
    def messages(self) -> list[Message]:
        return self.sample.messages

    def __len__(self) -> int:
        return len(self.tokens)
