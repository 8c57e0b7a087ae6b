"""Runs programs against their tests, each in a sandbox."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from reward_models.code_tests import Pair, Tests
from reward_models.contract import Ungraded
from reward_models.sandbox import CONCURRENCY, Limits, SandboxFault, check_sandbox, run_program

log = logging.getLogger(__name__)


def grade(programs: Sequence[str], tests: Sequence[Tests | None], limits: Limits) -> list[float | Ungraded | None]:
    check_sandbox()
    jobs = list(zip(programs, tests, strict=True))
    distinct = list(dict.fromkeys(jobs))  # the responses of a group are often the same
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        grades = dict(zip(distinct, pool.map(lambda job: _grade(job[0], job[1], limits), distinct), strict=True))
    return [grades[job] for job in jobs]


def _grade(program: str, tests: Tests | None, limits: Limits) -> float | Ungraded | None:
    if tests is None:
        return None
    try:
        if not program.strip():
            return 0.0
        if isinstance(tests, str):
            return float(run_program(program, tests, limits=limits).ran_to_end)
        return float(all(_prints(program, pair, limits) for pair in tests))
    except SandboxFault as fault:
        log.warning("The sandbox failed (%s), so a response is not scored.", fault)
        return Ungraded(None)


def _prints(program: str, pair: Pair, limits: Limits) -> bool:
    """The expected output never enters the sandbox."""
    limits = replace(limits, output=limits.output + 2 * len(pair.output.encode()))
    result = run_program(program, stdin=pair.input, limits=limits)
    return not (result.status or result.exceeded) and _lines(result.stdout) == _lines(pair.output)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]
