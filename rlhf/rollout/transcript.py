"""An episode as its sampler left it, before it is scored."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from reward_models.contract import Sample
from rlhf.rollout.sampling import Response
from rlhf.types import Floats, Ints, Tokens


@dataclass
class Segment:
    """Consecutive turns that form one token sequence, because each one's prompt extends the turn before it."""

    turns: list[Response]

    @cached_property
    def tokens(self) -> Tokens:
        targets = [np.arange(len(turn.prompt), len(turn.prompt) + len(turn.ids)) for turn in self.turns]
        return replace(self.turns[-1].tokens, targets=np.concatenate(targets, dtype=np.int32))

    def routes(self) -> Ints | None:
        """Returns the experts of each input token, if the sampler reported them. A token's first pass counts."""
        parts, known = [], 0
        for turn in self.turns:
            end = len(turn.prompt) + len(turn.ids) - 1
            if turn.routes is None or len(turn.routes) < end - known:
                return None
            parts.append(turn.routes[len(turn.routes) - (end - known) :])
            known = end
        return np.concatenate(parts)

    def is_extended_by(self, turn: Response) -> bool:
        so_far = [*self.turns[-1].prompt, *self.turns[-1].ids]
        images = self.turns[-1].images
        return list(turn.prompt[: len(so_far)]) == so_far and turn.images[: len(images)] == images


@dataclass
class Transcript:
    turns: list[Response]  # none if an agent failed before its first reply
    sample: Sample

    @cached_property
    def segments(self) -> list[Segment]:
        segments: list[Segment] = []
        for turn in self.turns:
            if segments and segments[-1].is_extended_by(turn):
                segments[-1].turns.append(turn)
            else:
                segments.append(Segment([turn]))
        return segments

    @property
    def logprobs(self) -> Floats:
        return np.array([logprob for turn in self.turns for logprob in turn.logprobs], np.float64)

    @property
    def versions(self) -> Ints:
        return np.repeat([turn.version for turn in self.turns], [len(turn.ids) for turn in self.turns])
