"""wandb and TensorBoard."""

import logging
import netrc
import os
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlparse

from rlhf.config.schema import Config, Tracking
from rlhf.config.yaml_files import read_yaml
from rlhf.errors import Problems, brief
from rlhf.reporting.run_folder import RunFolder
from rlhf.types import Metrics

log = logging.getLogger(__name__)


class Tracker(Protocol):
    def record(self, step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None: ...

    def close(self, failed: bool) -> None: ...


def check_trackers(settings: Tracking) -> None:
    problems = Problems()
    for name in ("wandb", "tensorboard"):
        if getattr(settings, name) and not find_spec(name):
            problems.add(f"`tracking.{name}` is on, but it is not installed. Run `pip install {name}`.")
    problems.raise_any()
    if settings.wandb and _wandb_mode() == "offline" and "WANDB_MODE" not in os.environ:
        log.warning("wandb has no login, so it logs offline. Run `wandb login`, and later `wandb sync` on the run.")


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def _wandb_mode() -> Any:
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        stored = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, netrc.NetrcParseError):
        stored = None
    return "online" if stored or os.environ.get("WANDB_API_KEY") else "offline"


class Wandb:
    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._table = wandb.Table
        options = config.tracking.model_dump(exclude={"wandb", "tensorboard"})
        options |= {"id": run_id, "dir": folder.path, "config": dict(read_yaml(folder.config)), "resume": "allow"}
        options["settings"] = wandb.Settings(console="off", init_timeout=30)
        try:
            self.run = wandb.init(mode=_wandb_mode(), **options)
        except wandb.Error as error:
            log.warning("wandb did not start (%s), so it logs offline. Run `wandb sync` later.", brief(error))
            self.run = wandb.init(mode="offline", **options)
        # wandb's own step cannot go back, and after a rollback ours does.
        self.run.define_metric("*", step_metric="step")

    def record(self, step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        table = {"samples": self._table(list(samples[0]), [list(row.values()) for row in samples])} if samples else {}
        self.run.log({"step": step, **metrics, **table})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder))

    def record(self, step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()
