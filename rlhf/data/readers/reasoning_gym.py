"""Generates prompts from a `reasoning-gym` task. The `gym` column keeps what the task needs to score each one."""

import functools
import json
from collections.abc import Iterator, Mapping

from rlhf.errors import InputError, brief, suggest
from rlhf.types import Json

PREFIX = "reasoning_gym:"


def gym_task(name: str, arguments: Mapping[str, Json]) -> Json:
    return _task(name, json.dumps({"seed": 0, "size": 1000} | dict(arguments), sort_keys=True))


def gym_rows(name: str, arguments: Mapping[str, Json]) -> Iterator[dict[str, Json]]:
    for entry in gym_task(name, arguments):
        yield {
            "prompt": entry["question"],
            "answer": entry["answer"],
            "gym": {"task": name, "args": arguments, **entry},
        }


@functools.cache
def _task(name: str, arguments: str) -> Json:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise InputError(f"`{PREFIX}{name}` needs reasoning-gym (pip install 'rlhf-toolkit[reasoning-gym]').") from None
    if name not in DATASETS:
        raise InputError(f"reasoning-gym has no task `{name}`. {suggest(name, DATASETS)}")
    try:
        return create_dataset(name, **json.loads(arguments))
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"`{PREFIX}{name}` refuses its `args` ({brief(error)}).") from None
