"""A run's inputs: the local files that it must never remove, and a digest of everything that it reads."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from transformers.utils import find_adapter_config_file

from rlhf.config.paths import code_references
from rlhf.config.schema import Config
from rlhf.config.secrets import leaves
from rlhf.config.show import public_values
from rlhf.data.corpus import Corpus
from rlhf.errors import InputError
from rlhf.models.io.checkpoint import checkpoint_at
from rlhf.plugins import import_named, source_checksum
from rlhf.reporting.run_folder import RunFolder
from rlhf.types import Json


def request_digest(command: Json, config: Config, corpus: Corpus, code: Sequence[Callable[..., Json]]) -> str:
    """Two commands with the same digest give the same result, so one may finish what the other began."""
    values = public_values(config)
    values["overwrite"] = False
    values["train"]["resume"] = isinstance(config.train.resume, str) and config.train.resume
    request = [command, values, corpus.fingerprint, corpus.detail_fingerprint, list(map(source_checksum, code))]
    return hashlib.sha256(json.dumps(request, default=str).encode()).hexdigest()


def imported_code(config: Config, given: Mapping[str, Callable[..., Json]] = {}) -> list[Callable[..., Json]]:
    return [given.get(reference) or import_named(reference, "code") for reference in code_references(config)]


def check_inputs_survive(config: Config, folder: RunFolder, clears: bool) -> None:
    places = {place: place.resolve() for place in (*folder.targets, *folder.contents) if place.exists()}
    for path in _inputs(config, clears) if places else ():
        real = path.resolve()
        for place, resolved in places.items():
            if real.is_relative_to(resolved):
                raise InputError(f"The run would replace {place}, which it also reads. Choose another --output_dir.")


def _inputs(config: Config, clears: bool) -> Iterator[Path]:
    models = [config.model.name, config.model.tokenizer, config.model.chat_template]
    models += [config.rl.critic, config.distill.teacher]
    models += [name for reward in config.rewards for name in reward.model_names]
    for name in filter(None, models):
        yield from _model_files(name)
    for spec in (*config.datasets, *config.rl.ptx.datasets):
        for path in _existing(spec.path):
            # A resume only adds to the logs that a data folder around the run holds.
            yield from [path, *path.rglob("*")] if clears else [path]
    code = code_references(config)
    arguments = [*config.for_episodes("environment_args"), *(getattr(reward, "args", {}) for reward in config.rewards)]
    texts = [value for _, value in leaves(arguments) if isinstance(value, str)]
    for name in (*(reference.rpartition(":")[0] for reference in code), *texts):
        yield from _existing(name)


def _model_files(name: str) -> Iterator[Path]:
    for path in _existing(name):
        path = path / "model" if (path / "model" / "tokenizer.json").is_file() else path  # a run folder means its model
        yield from (path, *(file for file in path.glob("*") if file.is_symlink()))
        name = str(path)
        if checkpoint := checkpoint_at(path):
            yield from [checkpoint.config_source] if isinstance(checkpoint.config_source, Path) else []
            settings = checkpoint.config().model
            for below in filter(None, (settings.name, settings.tokenizer)):
                yield from _model_files(below)
    with suppress(OSError, ValueError, KeyError):  # the model's own check says what is wrong with it
        if adapter := find_adapter_config_file(name):
            yield from _existing(json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] or "")


def _existing(name: str) -> list[Path]:
    path = os.path.expanduser(name)
    return [Path(path)] if os.path.exists(path) else []
