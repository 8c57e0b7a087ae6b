"""Finds the program in a reply, and grades it against a record's tests."""

import ast
import logging
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from reward_models.contract import Ungraded, plain
from reward_models.sandbox.bubblewrap import CONCURRENCY, Limits, SandboxFault, check_sandbox, run_program
from rlhf.data.readers.cells import is_empty, parsed
from rlhf.errors import excerpt
from rlhf.types import Json

log = logging.getLogger(__name__)

# Models also open a block in mid-sentence, close it on its last line of code, or leave it open.
_FENCED = re.compile(r"(?ms)(```+|^[ \t]*~~~+)[^\n`]*\n(.*?)(?:\1[`~]*[ \t]*$|^[ \t]*\1|\Z)")
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom


class Pair(NamedTuple):
    input: str
    output: str


Tests = str | tuple[Pair, ...]


def program_in(reply: str) -> str:
    """Returns the last fenced block, or else the entire reply."""
    reply = reply.replace("\r\n", "\n")
    blocks = [found[2] for found in _FENCED.finditer(reply) if found[2].strip()]
    return textwrap.dedent(blocks[-1] if blocks else reply)


def tests_in(cell: Json) -> Tests | None:
    """Returns Python source, pairs of input and output, or None for an empty cell. Raises `ValueError`."""
    if is_empty(value := parsed(plain(cell))) or not value:
        return None
    if isinstance(value, dict) and value.keys() >= {"inputs", "outputs"} and not value.get("fn_name"):
        value = list(zip(value["inputs"], value["outputs"], strict=True))
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str) for item in items):
        return _runnable("\n".join(textwrap.dedent(item.replace("\r\n", "\n")) for item in items))
    return tuple(map(_pair, items))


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


def _pair(item: Json) -> Pair:
    values = [item.get(key) for key in Pair._fields] if isinstance(item, dict) else item
    is_pair = isinstance(values, list | tuple) and len(values) == 2
    if not (is_pair and all(isinstance(value, str | int | float) for value in values)):
        raise ValueError(
            f"a test should be Python, or an `input` for the program to read and the `output` that it must print, "
            f"not {excerpt(repr(item), 80)}"
        )
    return Pair(*(str(value).replace("\r\n", "\n") for value in values))


def _runnable(source: str) -> str:
    """Adds the calls that a test runner would make, since tests that are only defined would pass any program."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"the tests are not valid Python: {error.msg}, on their line {error.lineno}") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    calls, has_test_cases = [], False
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or node.name in used:
            continue
        if isinstance(node, ast.ClassDef) and any("TestCase" in ast.unparse(base) for base in node.bases):
            has_test_cases = True
        elif node.name.lower().startswith("test") or node.name == "check":
            if not isinstance(node, ast.FunctionDef) or len(node.args.args) > len(node.args.defaults):
                raise ValueError(f"the tests define `{node.name}` and never run it; add a line that does")
            calls.append(f"{node.name}()")
    if has_test_cases and not re.search(r"\bmain\(|TextTestRunner", source):
        calls += ["import unittest", "unittest.main()"]
    if not calls and all(isinstance(node, _DEFINITIONS) for node in tree.body):
        raise ValueError("the tests only define things, so any program would pass; add a line that runs them")
    # With `exit=False`, unittest would run to its end whatever failed.
    source = re.sub(r"(unittest\.main\(.*\bexit\s*=\s*)False", r"\1True", source)
    return "\n".join([source, *calls])
