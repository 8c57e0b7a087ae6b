"""Reads the tasks of an environment of the `verifiers` library. Each row's `task_index` says which task it is."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

from rlhf.config.schema import VERIFIERS
from rlhf.errors import InputError, brief
from rlhf.plugins import make_importable
from rlhf.types import Json

COLUMN = "task_index"
_ENDLESS_TASKS = 1000  # how many to take from a set that has no end


def environment_and_tasks(name: str, arguments: Mapping[str, Json]) -> tuple[Json, list[Json]]:
    return _load(name, json.dumps(dict(arguments), sort_keys=True))


def task_rows(name: str, arguments: Mapping[str, Json]) -> list[dict[str, Json]]:
    """The environment writes its own requests, so a row's prompt serves only to tell tasks apart and to show them."""
    rows = []
    for index, task in enumerate(environment_and_tasks(name, arguments)[1]):
        prompt = task.data.prompt
        if prompt and not isinstance(prompt, str):
            prompt = "\n\n".join(str(message.content) for message in prompt)
        rows.append({"prompt": prompt or f"Task {index}", COLUMN: index})
    return rows


@functools.cache
def _load(name: str, arguments: str) -> tuple[Json, list[Json]]:
    try:
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config
    except ImportError:
        raise InputError(f"`{VERIFIERS}{name}` needs verifiers (pip install 'rlhf-toolkit[verifiers]').") from None
    make_importable(Path.cwd())
    settings = json.loads(arguments)
    try:
        settings["taskset"] = settings.get("taskset", {}) | {"id": name}
        environment = load_environment(resolve_env_config(settings))
        tasks = environment.taskset
        return environment, list(tasks if tasks.bounded else tasks.take(_ENDLESS_TASKS))
    except Exception as error:  # loading runs the environment's own code
        raise InputError(f"`{VERIFIERS}{name}` could not be loaded: {brief(error)}") from None
