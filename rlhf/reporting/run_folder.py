"""The files of a run."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhf.config.schema import Config
from rlhf.config.show import public_values
from rlhf.config.yaml_files import dump_yaml
from rlhf.errors import InputError, redact


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.report = self.path / "report.html"
        self.lock = self.path / ".lock"
        self.error = self.path / "error.txt"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.tensorboard = self.path / "tensorboard"

    @property
    def holds_a_run(self) -> bool:
        return any(path.exists() for path in (self.config, self.metrics, self.checkpoints, self.model))

    @property
    def nearest_existing(self) -> Path:
        return next(path for path in (self.path.absolute(), *self.path.absolute().parents) if path.exists())

    def check_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self.nearest_existing).close()
        except OSError as error:
            raise InputError(
                f"`output_dir` {self.path} cannot be written ({error.strerror}). Choose another."
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.lock).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Stop it, or choose another --output_dir."
            ) from None
        with lock:
            yield

    def clear(self) -> None:
        """Removes a run's own files, and nothing else."""
        for folder in (self.checkpoints, self.model, self.tensorboard):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.metrics, self.samples, self.report):
            file.unlink(missing_ok=True)

    def write_config(self, config: Config) -> None:
        values = public_values(config)
        values["train"]["resume"] = False
        partial = self.config.with_suffix(".partial")
        partial.write_text(redact(dump_yaml(values)), encoding="utf-8")
        os.replace(partial, self.config)


def append_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(redact(json.dumps(row, allow_nan=False)) + "\n" for row in rows)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that is cut short, as in a run that is still writing, is not read."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} holds a line that is not JSON ({error}). Mend or remove it.") from None
