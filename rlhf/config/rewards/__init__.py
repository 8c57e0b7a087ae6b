"""The settings of a reward. Each other file here is one kind of reward, and is found without being listed."""

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, SerializeAsAny

from rlhf.config.fields import Positive, Section, Text

_OLD_DEFAULTS = (("precision", "fp32"), ("retries", 5))


class RewardSettings(Section):
    """What all kinds share. A kind's file is named after the key that selects it."""

    builder: ClassVar[str]  # what makes its scorer, as `module:name`, since that may import PyTorch

    name: Text | None = None
    weight: float = 1.0
    use: Literal["train", "eval"] = "train"
    run_on: Literal["each", "main"] = "each"
    timeout: Positive = 1800

    def scorer(self, context: Any) -> Any:
        """Takes a `RewardContext`, and returns a function from samples to their scores."""
        return pkgutil.resolve_name(self.builder)(self, context)

    @property
    def kind(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def default_name(self) -> str:
        return self.kind

    @property
    def public_source(self) -> str:
        """What a model card calls it."""
        return self.kind

    @property
    def runs_on_main(self) -> bool:
        return self.run_on == "main"

    @property
    def model_names(self) -> list[str]:
        """The models and tokenizers that it loads."""
        return []

    @property
    def address(self) -> str | None:
        """The server that it calls."""
        return None


@functools.cache
def kinds() -> dict[str, type[RewardSettings]]:
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").SETTINGS for name in modules}


def reward_names(rewards: Sequence[RewardSettings]) -> list[str]:
    names: list[str] = []
    for reward in rewards:
        name = reward.name or reward.default_name
        names.append(name if name not in names else f"{name}_{len(names) + 1}")
    return names


def with_names(rewards: Sequence[RewardSettings]) -> list[RewardSettings]:
    """Fixes their names, which would otherwise depend on which others are kept."""
    return [each.model_copy(update={"name": name}) for each, name in zip(rewards, reward_names(rewards), strict=True)]


def name_from_path(source: str) -> str:
    """A run's `model` folder is named after its run."""
    path = Path(source)
    return (path.parent.name if path.name == "model" else "") or path.name


def _as_its_kind(values: object) -> object:
    if not isinstance(values, dict):
        return values
    fields = {key: field for kind in kinds().values() for key, field in kind.model_fields.items()}
    if len(named := [key for key in kinds() if values.get(key) is not None]) != 1:
        RewardSettings.model_validate({key: value for key, value in values.items() if key not in fields})  # a typo
        if {"judge", "model"} <= set(named):
            raise ValueError("`model` is a reward of its own; name a judge's model with `judge_model`")
        raise ValueError(f"give exactly one of {', '.join(f'`{key}`' for key in kinds())}")
    kind = kinds()[named[0]]
    # Release 0.1 stored the keys of every kind, at their defaults, with every reward.
    foreign = [key for key in values if key in fields and key not in kind.model_fields]
    for key in foreign:
        if values[key] not in (None, fields[key].default) and (key, values[key]) not in _OLD_DEFAULTS:
            raise ValueError(f"`{key}` has no effect on this kind of reward; remove it")
    return kind.model_validate({key: value for key, value in values.items() if key not in foreign})


Rewards = list[Annotated[SerializeAsAny[RewardSettings], BeforeValidator(_as_its_kind)]]
