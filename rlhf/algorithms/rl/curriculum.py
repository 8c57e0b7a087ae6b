"""Draws less often the prompts whose recent scores were all alike, since those teach nothing."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rlhf.data.examples import Examples
from rlhf.data.order import Seeds
from rlhf.rollout.episode import Episode
from rlhf.types import Json, Metrics, Prompt

_RECENT_SCORES = 16
_LEAST_CHANCE = 1 / 20  # so that a prompt is found again once the policy has learnt or forgotten it


def chance(scores: Sequence[float], usual_std: float) -> float:
    """The probability that a prompt is drawn when its turn comes. `usual_std` is that of its data set's scores."""
    if len(scores) < 2:
        return 1.0
    spread = min(1.0, float(np.std(scores, ddof=1)) / usual_std) if usual_std > 1e-9 else 0.0
    # One imagined comparison that differed keeps a few equal scores from counting as proof.
    expected_spread = (1 + (len(scores) - 1) * spread) / len(scores)
    return max(_LEAST_CHANCE, expected_spread**2)  # a group teaches in proportion to its variance


@dataclass(frozen=True)
class Curriculum:
    """It follows the usual data order and skips prompts. Each pool skips by itself, so data sets keep their weights."""

    recent: dict[int, list[float]] = field(default_factory=dict)  # by the prompt's index
    chances: dict[int, float] = field(default_factory=dict)  # those below 1
    skipped: dict[int, int] = field(default_factory=dict)  # how many prompts each pool has skipped
    drawn: dict[int, int] = field(default_factory=dict)  # the prompt at each position that is yet to be trained on

    def draw(self, prompts: Examples[Prompt], positions: Sequence[int], seeds: Seeds) -> tuple["Curriculum", list[int]]:
        """Returns the index of the prompt at each position in the data order."""
        skipped, drawn, first = dict(self.skipped), dict(self.drawn), min(positions)
        places = prompts.places(first, max(positions) + 1 - first)
        for position in positions:
            pool, usual_turn = places[position - first]
            while position not in drawn:
                index = prompts.pools[pool].at(seeds, "prompts", turn := usual_turn + skipped.get(pool, 0))
                odds = self.chances.get(index)
                if odds is None or seeds.generator("curriculum", pool, turn).random() < odds:
                    drawn[position] = index
                else:
                    skipped[pool] = skipped.get(pool, 0) + 1
        return replace(self, skipped=skipped, drawn=drawn), [drawn[position] for position in positions]

    def keeping(self, positions: Sequence[int]) -> "Curriculum":
        """A resumed run samples again what was drawn ahead, and must not draw it anew."""
        return replace(self, drawn={position: self.drawn[position] for position in positions if position in self.drawn})

    def without_scores(self) -> "Curriculum":
        return replace(self, recent={}, chances={})

    def including(self, episodes: Sequence[Episode], usual_stds: Mapping[str, float]) -> "Curriculum":
        recent, chances = dict(self.recent), dict(self.chances)
        scored = [episode for episode in episodes if episode.score.scored]
        for episode in scored:
            scores = [*recent.get(episode.prompt_index, ()), float(f"{episode.score.total:.6g}")]
            recent[episode.prompt_index] = scores[-_RECENT_SCORES:]
        for index, dataset in {episode.prompt_index: episode.dataset for episode in scored}.items():
            chances[index] = round(chance(recent[index], usual_stds[dataset]), 3)
            if chances[index] == 1:
                del chances[index]
        return replace(self, recent=recent, chances=chances)

    def metrics(self, prompts: int) -> Metrics:
        return {"curriculum/seen": len(self.recent) / prompts, "curriculum/skipped": sum(self.skipped.values())}

    def as_json(self) -> dict[str, Json]:
        """The scores are compressed, since a run may have seen a million prompts."""
        text = json.dumps({name: list(table.items()) for name, table in vars(self).items()})
        return {"packed": base64.b64encode(zlib.compress(text.encode(), level=3)).decode()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Json]) -> "Curriculum":
        tables = json.loads(zlib.decompress(base64.b64decode(stored["packed"]))) if stored else {}
        return cls(**{name: dict(pairs) for name, pairs in tables.items()})
