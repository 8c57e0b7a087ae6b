"""Names a run's data sets, and resolves what runs and scores the episodes of each."""

import re
from collections.abc import Sequence
from pathlib import Path

from rlhf.config.fields import Json
from rlhf.config.schema import EPISODE_KEYS, Config, Dataset
from rlhf.errors import InputError

TASK_KEYS = ("rewards", *EPISODE_KEYS)
GIVEN_DATA, GIVEN_EVAL_DATA = "the given data", "the given evaluation data"  # the paths of rows from Python

_SUFFIXES = re.compile(r"(\.[a-z]\w*)?(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


def named(specs: Sequence[Dataset]) -> list[Dataset]:
    """Gives each entry a name. Entries of one name are one data set, such as a training file and its test file."""
    names: list[str] = []
    for spec in specs:
        twins = (name for name, other in zip(names, specs, strict=False) if not other.name and _are_twins(spec, other))
        taken = {name for name, other in zip(names, specs, strict=False) if not other.name}
        stem = _stem(spec.path)
        names.append(spec.name or next(twins, f"{stem}_{len(names) + 1}" if stem in taken else stem))
    tasks: dict[str, dict[str, Json]] = {name: {} for name in names}
    for spec, name in zip(specs, names, strict=True):
        for key, value in task_of(spec).items():
            if tasks[name].setdefault(key, value) != value:
                raise InputError(
                    f"Two data sets are named `{name}`, but their `{key}` differ. Give one another `name`."
                )
    return [spec.model_copy(update={"name": name, **tasks[name]}) for spec, name in zip(specs, names, strict=True)]


def task_of(spec: Dataset) -> dict[str, Json]:
    """The keys that a data set has in place of the run's."""
    return {key: value for key in TASK_KEYS if (value := getattr(spec, key)) is not None}


def setups(config: Config, specs: Sequence[Dataset]) -> list[Config]:
    """One config for each way of running episodes. It has those tools, environment or agent, and their data sets."""
    found: list[tuple[dict[str, Json], list[Dataset]]] = []
    for spec in specs:
        source = spec if spec.has_own_episodes else config
        keys = {key: getattr(source, key) or Config.model_fields[key].default for key in EPISODE_KEYS}
        if keys not in (known for known, _ in found):
            found.append((keys, []))
        next(own for known, own in found if known == keys).append(spec)
    return [config.model_copy(update=keys | {"datasets": own}) for keys, own in found] or [config]


def _stem(path: str) -> str:
    if path in (GIVEN_DATA, GIVEN_EVAL_DATA):
        return "prompts"
    name = Path(re.sub(r"^\w{2,}:", "", path)).name
    return _SUFFIXES.sub("", name, count=1) or name or "data"


def _are_twins(first: Dataset, second: Dataset) -> bool:
    """Whether two entries are splits of one source, for one task."""
    if {first.path, second.path} == {GIVEN_DATA, GIVEN_EVAL_DATA}:
        return True
    if any(getattr(first, key) != getattr(second, key) for key in ("path", "subset", "data_dir", "args")):
        return False
    return task_of(first) == task_of(second) or any(
        each.use == "eval" and not task_of(each) for each in (first, second)
    )
