"""What one iteration hands to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from rlhf.algorithms.rl.controls import Moments, Spread
from rlhf.algorithms.rl.curriculum import Curriculum
from rlhf.rollout.episode import Episode, by_dataset, by_group
from rlhf.types import Json


@dataclass
class State:
    """A checkpoint stores it under these names."""

    kl_coef: float
    weights_version: int = 0  # the iterations that are done
    prompts_drawn: int = 0
    ahead: tuple[int, ...] = ()  # the positions in the data order of prompts that are drawn and not yet trained on
    moments: Moments = field(default_factory=Moments)  # of the scores so far, without resampled ones
    first_std: float | None = None  # of the scores up to the first iteration in which they differed
    has_had_signal: bool = False
    datasets: dict[str, Spread] = field(default_factory=dict)  # of each data set's scores so far
    curriculum: Curriculum = field(default_factory=Curriculum)

    def after_first_draw(self, episodes: Sequence[Episode]) -> "State":
        """Marks the batch's prompts as used, and adds its scores to the running mean and deviation."""
        moments, first_std = Spread(self.moments, self.first_std).including(_scores(episodes))
        ahead = self.ahead[len(by_group(episodes)) :]
        return replace(
            self, ahead=ahead, moments=moments, first_std=first_std, curriculum=self.curriculum.keeping(ahead)
        )

    def with_scores(self, episodes: Sequence[Episode], has_curriculum: bool) -> "State":
        """Adds the scores to those of their data sets, and of their prompts."""
        datasets = dict(self.datasets)
        for name, own in by_dataset(episodes).items():
            datasets[name] = datasets.get(name, Spread()).including(_scores(own))
        stds = {name: spread.moments.std for name, spread in datasets.items()}
        curriculum = self.curriculum.including(episodes, stds) if has_curriculum else self.curriculum
        return replace(self, datasets=datasets, curriculum=curriculum)

    def without_scores(self) -> "State":
        return replace(
            self, moments=Moments(), first_std=None, datasets={}, curriculum=self.curriculum.without_scores()
        )

    def spreads(self, episodes: Sequence[Episode], are_apart: bool) -> dict[str, Spread]:
        """What each data set's scores are scaled by. Those that are scored alike share the run's."""
        shared = Spread(self.moments, self.first_std)
        return {name: self.datasets[name] if are_apart else shared for name in by_dataset(episodes)}

    def as_json(self) -> dict[str, Json]:
        # A deep copy of the curriculum's tables would be slow.
        return asdict(replace(self, curriculum=Curriculum())) | {"curriculum": self.curriculum.as_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Json], renamed: Mapping[str, str]) -> "State":
        spreads = stored.get("datasets", {}).items()
        return replace(
            cls(**{"has_had_signal": True, **stored}),  # release 0.1 does not store it
            moments=Moments(**stored["moments"]),
            ahead=tuple(stored.get("ahead", ())),
            datasets={renamed.get(name, name): Spread(Moments(**own), std) for name, (own, std) in spreads},
            curriculum=Curriculum.from_json(stored.get("curriculum", {})),
        )


def _scores(episodes: Sequence[Episode]) -> list[float]:
    return [episode.score.total for episode in episodes if episode.score.scored]
