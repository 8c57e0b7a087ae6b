"""Runs every check, and prints what a bug report needs."""

import io
import json
import platform
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from rlhf import __version__
from rlhf.backends import backend_for
from rlhf.errors import RunError, brief, printable
from rlhf.reporting.console import hide_library_bars
from rlhf.selftest import speed
from rlhf.selftest.checks import Check, Checks
from rlhf.types import Metrics

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "triton", "bitsandbytes", "deepspeed")


class Outcome(TypedDict):
    name: str
    ok: bool
    detail: str
    seconds: float


def print_selftest(as_json: bool) -> None:
    """Raises `RunError` after printing, if a check failed."""
    backend, outcomes, figures = backend_for(), [], Metrics()
    hardware, versions = backend.matmul_name(), _versions()
    if not as_json:
        print(f"{backend.name} ({hardware}), {backend.total_memory() / 2**30:.0f} GiB, {platform.platform()}")
        print(", ".join(f"{name} {version}" for name, version in versions.items()))

    def benchmark() -> str:
        figures.update(speed.measure(backend))
        return (
            "a Llama of {parameters:,} weights decodes {decode_tokens_per_second:,.0f} tokens/s "
            "({decode_times_transformers:.1f} times transformers, {decode_share_of_bandwidth:.0%} of "
            "{memory_gb_per_second:,.0f} GB/s) and trains on {train_tokens_per_second:,.0f} "
            "({train_times_transformers:.1f} times, {train_share_of_matmul_peak:.0%} of {matmul_tflops:.2f} TFLOP/s)"
        ).format_map(figures)

    hide_library_bars()
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(backend, Path(folder))
        for name, check in [*checks.of_paths(), *checks.of_trainers(), ("speed", benchmark)]:
            outcomes.append(outcome := _outcome(name, check))
            if not as_json:
                print(printable(f"{'ok' if outcome['ok'] else 'FAILED':7}{name:24}{outcome['detail']}"), flush=True)
    failed = [outcome["name"] for outcome in outcomes if not outcome["ok"]]
    if as_json:
        machine = {"device": backend.name, "hardware": hardware, "versions": versions}
        print(json.dumps(machine | {"ok": not failed, "checks": outcomes, "speed": figures}))
    if failed:
        raise RunError(f"These checks failed: {', '.join(failed)}. Please paste this output into a bug report.")


def _outcome(name: str, check: Check) -> Outcome:
    """Hides a run's own output, except for a warning that a fast path was switched off."""
    start, printed = time.perf_counter(), io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            ok, detail = True, check()
    except Exception as error:  # whatever went wrong belongs in the report
        ok, detail = False, str(error) if isinstance(error, RunError) else brief(error)
    if lost := [line for line in printed.getvalue().splitlines() if "is switched off" in line]:
        ok, detail = False, "; ".join([detail, *(line.partition(". The run")[0] for line in lost)])
    return {"name": name, "ok": ok, "detail": detail, "seconds": round(time.perf_counter() - start, 1)}


def _versions() -> dict[str, str]:
    found = {"rlhf": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
