"""Gives each rank its share of the CPU cores. Launchers give it one, on which CPU Adam takes seconds a step."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_LAUNCHERS = ("accelerate", "torchrun", "torch.distributed")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def share_cores(local_ranks: int) -> None:
    if os.environ.get("OMP_NUM_THREADS") == "1" and _launcher_chose():
        torch.set_num_threads(max(1, _cores() // local_ranks))


def _launcher_chose() -> bool:
    """A user's own choice shows in the launcher's environment or on its command line."""
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        words = launcher.cmdline()
        is_launcher = any(Path(word).name.startswith(_LAUNCHERS) for word in words[:3])
        has_flag = any(word.replace("-", "_").startswith("__num_cpu_threads") for word in words)
        return is_launcher and not has_flag and "OMP_NUM_THREADS" not in launcher.environ()
    return False


def _cores() -> int:
    """Returns the physical cores that this process may use. A container may be allowed fewer than it sees."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    with suppress(OSError, ValueError):  # the quota is `max` if there is none
        quota, period = map(int, _QUOTA.read_bytes().split())
        cores = min(cores, quota // period)
    return cores
