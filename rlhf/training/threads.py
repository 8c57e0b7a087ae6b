"""Gives each rank its share of the CPU cores. Launchers give it one, on which CPU Adam takes seconds a step."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from rlhf.resources import usable_cores

_LAUNCHERS = ("accelerate", "torchrun", "torch.distributed")


def share_cores(local_ranks: int) -> None:
    if os.environ.get("OMP_NUM_THREADS") == "1" and _launcher_chose():
        torch.set_num_threads(max(1, usable_cores() // local_ranks))


def _launcher_chose() -> bool:
    """A user's own choice shows in the launcher's environment or on its command line."""
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        words = launcher.cmdline()
        is_launcher = any(Path(word).name.startswith(_LAUNCHERS) for word in words[:3])
        has_flag = any(word.replace("-", "_").startswith("__num_cpu_threads") for word in words)
        return is_launcher and not has_flag and "OMP_NUM_THREADS" not in launcher.environ()
    return False
