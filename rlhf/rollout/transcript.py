"""An episode as its sampler left it, before it is scored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reward_models.contract import Sample
from rlhf.rollout.sampling import Response
from rlhf.types import Floats, Ints, Tokens


@dataclass
class Transcript:
    turns: list[Response]
    sample: Sample

    @cached_property
    def tokens(self) -> Tokens:
        """The last turn's prompt holds all that came before it."""
        targets = [np.arange(len(turn.prompt), len(turn.prompt) + len(turn.ids)) for turn in self.turns]
        return Tokens(self.turns[-1].tokens.ids, np.concatenate(targets, dtype=np.int32))

    @property
    def logprobs(self) -> Floats:
        return np.concatenate([turn.logprobs for turn in self.turns])

    @property
    def versions(self) -> Ints:
        return np.repeat([turn.version for turn in self.turns], [len(turn.ids) for turn in self.turns])
