"""Draws less often the prompts whose recent scores were all alike, since those teach nothing."""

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
    return max(_LEAST_CHANCE, (1 + (len(scores) - 1) * spread) / len(scores))


@dataclass(frozen=True)
class Curriculum:
    """It follows the usual data order and skips prompts. Each pool skips by itself, so data sets keep their weights."""

    recent: dict[int, list[float]] = field(default_factory=dict)  # by the prompt's index
    chances: dict[int, float] = field(default_factory=dict)  # those below 1
    skipped: dict[int, int] = field(default_factory=dict)  # how many prompts each pool has skipped

    def draw(self, prompts: Examples[Prompt], positions: Sequence[int], seeds: Seeds) -> tuple["Curriculum", list[int]]:
        """Returns the index of the prompt at each position in the data order."""
        skipped, indices = dict(self.skipped), []
        for ((pool, position),) in (prompts.places(position, 1) for position in positions):
            while True:
                index = prompts.pools[pool].at(seeds, "prompts", turn := position + skipped.get(pool, 0))
                if (
                    index not in self.chances
                    or seeds.generator("curriculum", pool, turn).random() < self.chances[index]
                ):
                    break
                skipped[pool] = skipped.get(pool, 0) + 1
            indices.append(index)
        return replace(self, skipped=skipped), indices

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
        return {name: list(table.items()) for name, table in vars(self).items()}

    @classmethod
    def from_json(cls, tables: Mapping[str, Json]) -> "Curriculum":
        return cls(**{name: dict(pairs) for name, pairs in tables.items()})
