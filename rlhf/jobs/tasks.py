"""Says which rewards score each data set, and which tools, environment or agent run its episodes."""

import logging
from collections.abc import Sequence

from reward_models.contract import Scope
from rlhf.config.datasets import setups
from rlhf.config.rewards import reward_names
from rlhf.config.schema import Config, Dataset
from rlhf.data.corpus import Corpus
from rlhf.errors import Problems, suggest

log = logging.getLogger(__name__)


class Tasks:
    def __init__(self, config: Config, corpus: Corpus | None) -> None:
        self.config, self.specs = config, corpus.specs if corpus else []
        self._columns = corpus.columns_by_dataset if corpus else {}
        self.setups = setups(config, self.specs)

    def columns(self, specs: Sequence[Dataset]) -> set[str]:
        return {name for spec in specs for name in self._columns.get(str(spec.name), ())}

    @property
    def scopes(self) -> dict[str, Scope]:
        """Each reward's scope, by its name."""
        with_environment = {spec.name for setup in self.setups if setup.environment for spec in setup.datasets}
        scopes = {}
        for name in reward_names(self.config.rewards):
            own = [spec for spec in self.specs if spec.rewards is None or name in spec.rewards]
            names = frozenset(str(spec.name) for spec in own)
            has_environment = bool(with_environment & names) if own else bool(with_environment)
            scopes[name] = Scope(names if own != self.specs else None, self.columns(own or self.specs), has_environment)
        return scopes

    @property
    def have_own_scales(self) -> bool:
        """Whether the data sets are scored in different ways, so that their scores cannot be compared."""
        ways = {
            (number if setup.own_reward else None, *self.trained_rewards(spec))
            for number, setup in enumerate(self.setups)
            for spec in setup.datasets
        }
        return len(ways) > 1

    def trained_rewards(self, spec: Dataset) -> list[str]:
        """The names of the config's rewards that train on this data set."""
        pairs = zip(reward_names(self.config.rewards), self.config.rewards, strict=True)
        return [name for name, each in pairs if each.use == "train" and (spec.rewards is None or name in spec.rewards)]

    def check_names(self, problems: Problems) -> None:
        known = reward_names(self.config.rewards)
        for setup in self.setups:
            names = [*known, *filter(None, [setup.own_reward])]
            for spec in setup.datasets:
                for name in (name for name in spec.rewards or () if name not in names):
                    problems.add(f"The data set `{spec.name}`: there is no reward `{name}`. {suggest(name, names)}")

    def check_scored(self, setup: Config, gives_rewards: bool, problems: Problems) -> None:
        """`gives_rewards` says whether this setup's environment or agent scores its own episodes."""
        if gives_rewards or self.config.has_teacher:
            return
        known = reward_names(self.config.rewards)
        for spec in setup.datasets:
            is_misspelt = any(name not in known for name in spec.rewards or ())
            is_watched = spec.use == "eval" and (spec.rewards or (spec.rewards is None and known))
            if not (self.trained_rewards(spec) or is_misspelt or is_watched):
                problems.add(
                    f"No reward scores the data set `{spec.name}`. Name one that trains in its `rewards`"
                    + (", or give its environment a `get_reward`." if setup.environment else ".")
                )

    def warn_of_unused_rewards(self) -> None:
        for name, scope in self.scopes.items():
            if scope.datasets is not None and not scope.datasets:
                log.warning("No data set names the reward `%s` in its `rewards`, so it scores nothing.", name)
