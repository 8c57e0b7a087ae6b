"""Runs the checks in a worker process, and prints what a bug report needs.

A wrong kernel can crash or hang a process, or leave its GPU unusable. A new worker then goes on with the next check.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

import rlhf
from rlhf.errors import InputError, RunError, excerpt, printable
from rlhf.json_lines import Row, append_lines, read_lines

WORKER = [sys.executable, "-m", "rlhf.selftest.worker"]
CHECK_SECONDS = 600


def print_selftest(as_json: bool, speed: bool, names: Sequence[str]) -> None:
    """`names` selects checks by how their names begin. Raises `RunError` after printing, if a check failed."""
    machine, outcomes = Row(), list[Row]()
    with tempfile.TemporaryDirectory() as folder:
        for row in _rows(Path(folder), speed, names):
            if "ok" in row:
                outcomes.append(row)
            elif "hardware" in row and not machine:
                machine = row
            else:
                continue
            if not as_json:
                print(printable(_line(row)), flush=True)
    if not outcomes:
        raise InputError(f"No check begins with {' or '.join(names)}. Run `rlhf selftest` to see their names.")
    failed = [outcome["name"] for outcome in outcomes if not outcome["ok"]]
    if as_json:
        figures = {each["name"].removeprefix("speed/"): each.pop("figures") for each in outcomes if "figures" in each}
        print(json.dumps(machine | {"ok": not failed, "checks": outcomes, "speed": figures}))
    if failed:
        raise RunError(f"These checks failed: {', '.join(failed)}. Please paste this output into a bug report.")


def _line(row: Row) -> str:
    if "ok" in row:
        return f"{'ok' if row['ok'] else 'FAILED':7}{row['name']:28}" + row["detail"].replace("\n", "\n" + 9 * " ")
    versions = ", ".join(f"{name} {version}" for name, version in row["versions"].items())
    return f"{row['device']} ({row['hardware']}), {row['memory_gib']:.0f} GiB, {row['platform']}\n{versions}"


def _rows(folder: Path, speed: bool, names: Sequence[str]) -> Iterator[Row]:
    """Yields the journal's rows as they come. A worker skips the checks that the journal shows as started."""
    journal, output, seen = folder / "journal.jsonl", folder / "output.txt", 0
    append_lines(journal, [{"speed": speed, "names": list(names)}])
    path = os.pathsep.join(filter(None, [str(Path(rlhf.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    while "finished" not in (before := read_lines(journal))[-1]:
        with output.open("wb") as file:
            worker = psutil.Popen([*WORKER, journal], stdout=file, stderr=file, env=os.environ | {"PYTHONPATH": path})
        try:
            status, since = None, time.monotonic()
            while status is None and time.monotonic() - since < CHECK_SECONDS:
                with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    status = worker.wait(0.2)
                if new := (rows := read_lines(journal))[seen:]:
                    seen, since = len(rows), time.monotonic()
                    yield from new
        finally:
            with suppress(psutil.Error):
                for process in (*worker.children(recursive=True), worker):
                    process.kill()
        last_words = excerpt(" ".join(output.read_text(errors="replace").split())[-300:], 300)
        cause = f"gave no result in {CHECK_SECONDS} s" if status is None else f"ended with status {int(status)}"
        if "started" in rows[-1]:
            detail = f"its process {cause}: {last_words}"
            seconds = round(time.monotonic() - since, 1)
            append_lines(journal, [{"name": rows[-1]["started"], "ok": False, "detail": detail, "seconds": seconds}])
        elif not any("ok" in row or "finished" in row for row in rows[len(before) :]):
            raise RunError(f"The selftest could not start. Its process {cause}: {last_words}")
