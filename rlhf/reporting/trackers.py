"""Logs metrics to wandb and TensorBoard."""

import logging
import os
import time
import uuid
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from rlhf.config.schema import Config, Tracking
from rlhf.errors import InputError, Problems, brief
from rlhf.reporting.ledger import Ledger
from rlhf.reporting.run_folder import RunFolder
from rlhf.reporting.shared_settings import shared_settings
from rlhf.types import Json, Metrics

log = logging.getLogger(__name__)


def check_trackers(settings: Tracking) -> None:
    problems = Problems()
    for name in ("wandb", "tensorboard"):
        if getattr(settings, name) and not find_spec(name):
            problems.add(f"`tracking.{name}` is on, but it is not installed. Run `pip install {name}`.")
    problems.raise_any()
    if settings.wandb and _lacks_wandb_login():
        log.warning("wandb has no login, so it logs offline. Run `wandb login`, and later `wandb sync` on the run.")


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def _wandb() -> ModuleType:
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def _lacks_wandb_login() -> bool:
    """Whether wandb is in online mode but has no credentials. This contacts no server."""
    wandb = _wandb()
    try:
        settings = wandb.setup().settings
        if settings.mode not in ("online", "shared") or wandb.run:
            return False
        return not wandb.login(prompt=False, verify=False)
    except (wandb.Error, ValueError) as error:
        raise InputError(f"wandb refuses its settings or login ({brief(error)}). Run `wandb login`.") from None


class Wandb:
    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        wandb = _wandb()
        self._table = wandb.Table
        options = config.tracking.model_dump(exclude={"wandb", "tensorboard"})
        options |= {"id": run_id, "dir": folder.path, "config": shared_settings(config), "resume": "allow"}
        # wandb's symlinks would overwrite any file with one of these names.
        symlinks = [folder.path / "wandb" / name for name in ("latest-run", "debug.log", "debug-internal.log")]
        free = all(path.is_symlink() or not path.exists() for path in symlinks)
        # wandb would also send the command line, the console, the git remote and the code, which may all hold keys.
        private = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}
        options["settings"] = wandb.Settings(init_timeout=30, **private, **{} if free else {"symlink": False})
        try:
            self.run = wandb.init(mode="offline" if _lacks_wandb_login() else None, **options)
        except wandb.Error as error:
            log.warning("wandb did not start (%s), so it logs offline. Run `wandb sync` later.", brief(error))
            self.run = wandb.init(mode="offline", **options)
        # wandb's own step cannot go back, and after a rollback ours does.
        self.run.define_metric("*", step_metric="step")

    def record(self, step: int, metrics: Metrics, samples: list[dict[str, Json]]) -> None:
        table = {"samples": self._table(list(samples[0]), [list(row.values()) for row in samples])} if samples else {}
        self.run.log({"step": step, **metrics, **table})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, folder: Path, ledger: Ledger | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)  # files are read in the order of their names, which start with the second
        suffix = f".{new_run_id()}"
        self.writer = SummaryWriter(str(folder), filename_suffix=suffix)
        self._last_step: int | None = None
        if ledger:
            ledger.add(next(folder.glob(f"*{suffix}")))

    def record(self, step: int, metrics: Metrics, samples: list[dict[str, Json]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        if self._last_step is None or step <= self._last_step:
            # After a resume or a rollback, this makes TensorBoard drop what it has from this step on.
            self.writer._get_file_writer().add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)
        self._last_step = step
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()
