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
    logprobs: Floats  # under the policy, before this iteration's updates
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
    sampler_logprobs: Floats | None = None  # if a server or older weights sampled them
    is_current: bool = False  # no weight has moved since `logprobs`, so in this step its ratios are exactly 1
    weights: tuple[float, float] = (1.0, 1.0)  # of its tokens in this step's loss, and in the entropy bonus

    @property
    def messages(self) -> list[Message]:
        return self.sample.messages

    def importance(self, cap: float) -> Floats:
        """How much likelier the policy finds each token than its sampler did, up to `cap`."""
        gaps = self.logprobs - (self.logprobs if self.sampler_logprobs is None else self.sampler_logprobs)
        return np.exp(np.minimum(gaps, np.log(cap)))

    def __len__(self) -> int:
        return len(self.tokens)
