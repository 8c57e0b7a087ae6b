"""The layout of a run folder, and the checks made before writing to it."""

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from rlhf.config.schema import Config
from rlhf.config.show import public_values
from rlhf.config.yaml_files import dump_yaml
from rlhf.errors import InputError, excerpt
from rlhf.files import locked
from rlhf.json_lines import read_lines
from rlhf.models.io.checkpoint import UNFINISHED, checkpoints_in
from rlhf.reporting.ledger import MARKERS, Ledger

_ID_COMMENT = "# The id of this run: "
_SCRATCH = re.compile(r"((.*\.)?(partial|removing)|model\.previous)(-\d+)?")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.rollouts = self.path / "rollouts.jsonl"
        self.report = self.path / "report.html"
        self.trained_prompts = self.path / ".trained_prompts"
        self.unfinished = self.path / UNFINISHED
        self.lock = self.path / ".lock"
        self.error = self.path / "error.txt"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.tensorboard = self.path / "tensorboard"
        self.ledger = Ledger(self.path)

    @property
    def targets(self) -> list[Path]:
        """The paths that a run must write to, with no choice of another name."""
        numbered = sorted(checkpoints_in(self.checkpoints))
        return [
            self.config,
            self.metrics,
            self.samples,
            self.report,
            self.trained_prompts,
            self.unfinished,
            self.ledger.path,
            self.model,
            *numbered,
        ]

    @property
    def contents(self) -> list[Path]:
        """What runs have written here: single files, and the folders of models and checkpoints."""
        parts = (file.relative_to(self.path).parts for file in self.ledger.files())
        shared = (self.checkpoints.name, self.tensorboard.name)
        return sorted({self.path.joinpath(*names[: 2 if names[0] in shared else 1]) for names in parts})

    @property
    def holds_a_run(self) -> bool:
        return bool(set(self.contents) & set(self.targets) - {self.report, self.unfinished})

    def check_logs(self) -> None:
        for path in (self.metrics, self.samples):
            for number, row in enumerate(read_lines(path), start=1):
                if not isinstance(row.get("step"), int | float):
                    raise InputError(
                        f"{path}, row {number}: `step` must be a number, as in every row that a run writes. "
                        "Fix or remove the row, or give a run's `output_dir`."
                    )

    @property
    def obstacles(self) -> list[Path]:
        """The user's files that a run would have to replace."""
        found = self.ledger.foreign(*self.targets)
        found += [path for path in (self.checkpoints, self.tensorboard) if os.path.lexists(path) and not path.is_dir()]
        found += [path for path in (self.config, self.metrics, self.samples, self.report) if path.is_dir()]
        if self.lock.is_symlink() or (self.lock.exists() and self.lock.stat().st_size):
            found.append(self.lock)
        return found

    def check_unobstructed(self) -> None:
        if obstacles := self.obstacles:
            raise InputError(
                f"The run would replace files that no run wrote, or that were changed since: "
                f"{excerpt(', '.join(map(str, obstacles)), 600)}. Move them, or choose another --output_dir."
            )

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

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.lock, f"Another run is writing to {self.path}. Stop it, or choose another --output_dir.")

    def begin(self, digest: str, clear: bool) -> None:
        """Removes leftovers and, with `clear`, an earlier run. Its config and model stay until they are replaced."""
        previous = self.model.with_suffix(".previous")
        if previous.is_dir() and not (os.path.lexists(self.model) or self.ledger.foreign(previous)):
            self.ledger.move(previous, self.model)  # a run was killed as it replaced the model
        if self.model.is_dir():
            self.ledger.write(self.unfinished, MARKERS[UNFINISHED])
        targets, stay = self.targets, (self.config, self.model, self.unfinished)
        # The logs go last, so that a kill leaves no checkpoint without its log lines.
        for place in sorted(self.contents, key=Path.is_file):
            if place == self.error or _SCRATCH.fullmatch(place.name) or (clear and place not in stay):
                (self.ledger.discard if place in targets and place.is_dir() else self.ledger.remove)(place)
        self.ledger.write(self.unfinished, f"{MARKERS[UNFINISHED]}{digest}\n")

    def was_left_unfinished(self, digest: str) -> bool:
        return self.unfinished.is_file() and digest.encode() in self.unfinished.read_bytes().split()

    def write_config(self, config: Config, run_id: str) -> None:
        values = public_values(config)
        values["overwrite"] = values["train"]["resume"] = False
        self.ledger.write(self.config, f"{dump_yaml(values)}{_ID_COMMENT}{run_id}\n")

    def read_run_id(self) -> str:
        """Returns "" for a run of release 0.1."""
        return self.config.read_text("utf-8", "replace").partition(_ID_COMMENT)[2].strip()

    def write_trained_prompts(self, hashes: Iterable[int]) -> None:
        """Stores the prompts' hashes, so that a later evaluation can skip them without the training data."""
        lines = "".join(f"{each:016x}\n" for each in hashes)
        self.ledger.write(self.trained_prompts, MARKERS[self.trained_prompts.name] + lines)

    def read_trained_prompts(self) -> set[int] | None:
        """Returns None for a run of release 0.1, which did not write them."""
        if not self.trained_prompts.is_file():
            return None
        try:
            return {int(line, 16) for line in self.trained_prompts.read_bytes().splitlines()[1:]}
        except ValueError:
            raise InputError(f"{self.trained_prompts} is damaged. Remove it.") from None
