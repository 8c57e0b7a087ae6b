"""Compares two formulas with `math-verify`, in a subprocess.

A model may write 9^9^9^9. Such arithmetic cannot be interrupted off the main thread or capped in memory, but a process
can be limited in both. Run as a script, this file is that process: it imports nothing of ours, and exits at EOF.
"""

import atexit
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from typing import Any

log = logging.getLogger("rlhf.rewards")

_CPU_SECONDS = 5.0  # CPU time rather than wall time, so that a busy machine gives the same scores
_MEMORY_BYTES = 2**30
_lock = threading.Lock()


@functools.lru_cache(maxsize=4096)
def same_value(expected: str, given: str) -> bool:
    with _lock:
        worker, reply = _worker(os.getpid()), b""
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(json.dumps([expected, given, _CPU_SECONDS]).encode() + b"\n")
            if not (reply := worker.stdout.readline()):
                worker.wait()
        finally:
            if not reply:  # also if the caller is interrupted, or the next request would read the late reply
                _worker.cache_clear()
                _stop(worker)
    if reply:
        return bool(json.loads(reply))
    if worker.returncode >= 0:  # exceeding a limit kills it by a signal, which gives a negative code
        raise RuntimeError(f"the process that runs math-verify ended with status {worker.returncode}")
    log.warning("Comparing %.60r with %.60r took too much time or memory, so it counts as wrong.", given, expected)
    return False


@functools.cache
def _worker(owner: int) -> subprocess.Popen[bytes]:
    """Starts one worker per process id, since a fork must not share its parent's pipes."""
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # keeps the terminal's Ctrl-C from reaching the worker
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with worker:
        worker.kill()


def _small_and_different(*formulas: Any) -> bool:
    """math-verify rounds to six places, after which all small numbers are equal."""
    if not all(getattr(formula, "is_number", False) for formula in formulas):
        return False
    try:
        first, second = (complex(formula.doit()) for formula in formulas)
    except (TypeError, OverflowError):
        return False
    return max(abs(first), abs(second)) < 1e-3 and abs(first - second) > 5e-3 * abs(first)


def _serve() -> None:
    import resource

    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()  # it warns that its own time limits are off
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        *formulas, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, its signal ends the process
        expected, given = (
            parse(rf"\boxed{{{formula}}}", [LatexExtractionConfig()], "first_match", "first_match", parsing_timeout=0)
            for formula in formulas
        )
        equal = verify(expected, given, timeout_seconds=None) and not _small_and_different(expected[0], given[0])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(equal), flush=True)


if __name__ == "__main__":
    _serve()
