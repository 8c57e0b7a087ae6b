"""The process that runs the checks, and writes each one's outcome to a journal."""

import io
import platform
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from rlhf import __version__
from rlhf.backends import backend_for
from rlhf.backends.base import Backend
from rlhf.errors import RunError, brief
from rlhf.json_lines import Row, append_lines, read_lines
from rlhf.reporting.console import hide_library_bars
from rlhf.selftest import speed
from rlhf.selftest.checks import Check, Checks

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "triton", "bitsandbytes", "deepspeed")


def work(journal: Path) -> None:
    """The journal's first row says what to run. Returns early if the next check needs a fresh process."""
    (request, *rows), backend = read_lines(journal), backend_for()
    append_lines(journal, [_machine(backend)])
    hide_library_bars()
    checks = dict(Checks(backend, journal.parent).all())
    for load in speed.workloads(backend) if request["speed"] else ():
        checks[f"speed/{load.name}"] = partial(speed.measure, backend, load)
    started = {row.get("started") for row in rows}
    names = [name for name in checks if name not in started and name.startswith(tuple(request["names"]) or "")]
    for name in names:
        append_lines(journal, [{"started": name}])
        append_lines(journal, [outcome := _outcome(name, checks[name])])
        has_profiled = name.startswith("speed/") and name != names[-1]  # which would slow the next timings
        if has_profiled or (not outcome["ok"] and backend.is_gpu and not _responds(backend)):
            return
    append_lines(journal, [{"finished": True}])


def _outcome(name: str, check: Check) -> Row:
    """Hides a run's own output, except for a warning that a fast path was switched off."""
    start, printed = time.perf_counter(), io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            result = check()
        found = {"ok": True} | ({"detail": result} if isinstance(result, str) else result)
    except Exception as error:  # whatever went wrong belongs in the report
        found = {"ok": False, "detail": str(error) if isinstance(error, RunError) else brief(error)}
    if lost := [line for line in printed.getvalue().splitlines() if "is switched off" in line]:
        causes = (line.partition(". The run")[0] for line in lost)
        found |= {"ok": False, "detail": "; ".join([str(found["detail"]), *causes])}
    return {"name": name, **found, "seconds": round(time.perf_counter() - start, 1)}


def _responds(backend: Backend) -> bool:
    with suppress(RuntimeError):
        return bool(torch.rand(1, device=backend.device).isfinite())
    return False


def _machine(backend: Backend) -> Row:
    versions = {"rlhf": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "device": backend.name,
        "hardware": backend.matmul_name(),
        "memory_gib": round(backend.total_memory() / 2**30, 1),
        "platform": platform.platform(),
        "versions": versions,
    }


if __name__ == "__main__":
    work(Path(sys.argv[1]))
