"""Finds the program in a reply, and grades it against a record's tests."""

import ast
import logging
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from reward_models.contract import Ungraded, plain
from reward_models.sandbox import CONCURRENCY, Limits, SandboxFault, check_sandbox, run_program
from rlhf.data.readers.cells import is_empty, parsed
from rlhf.errors import excerpt
from rlhf.types import Json

log = logging.getLogger(__name__)

_OPENING = re.compile(r"[^`]*(?:`[^`]+`[^`]*)*?(```+)[^`]*|\s*(~~~+).*")  # models also open a block in mid-sentence
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
# It runs even if the tests ran their cases themselves, since most of unittest's runners only print a failure.
_RUN_CASES = """
import unittest as _unittest
_result = _unittest.TestResult()
_unittest.TestSuite(map(_unittest.defaultTestLoader.loadTestsFromTestCase, [{}])).run(_result)
assert _result.testsRun and _result.wasSuccessful()"""


class Pair(NamedTuple):
    input: str
    output: str


Tests = str | tuple[Pair, ...]


def program_in(reply: str) -> str:
    """Returns the last fenced block, or else the entire reply."""
    lines, blocks, fence, depth = reply.replace("\r\n", "\n").split("\n"), list[list[str]](), "", 0
    for line in lines:
        words, indent = line.strip(), len(line) - len(line.lstrip())
        if not fence:
            if found := _OPENING.fullmatch(line):
                fence, depth = found[1] or found[2], indent
                blocks.append([])
        elif words.startswith(fence) and indent < depth + 4:  # one that is indented further is inside a docstring
            fence = ""
        elif words.endswith(fence) and (code := words.rstrip(fence)) and fence not in code:
            blocks[-1].append(line.rstrip().rstrip(fence))
            fence = ""
        else:
            blocks[-1].append(line)
    if fence and len(blocks) == 1 and lines[-len(blocks[0]) - 1].strip() == fence:
        before = lines[: -len(blocks[0]) - 1]
        blocks = [before] if _is_code("\n".join(before)) else blocks  # then the prompt had opened the block
    texts = [text for text in map("\n".join, blocks) if text.strip()]
    return textwrap.dedent(texts[-1] if texts else "\n".join(lines))


def _is_code(text: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return any(isinstance(node, ast.Call | ast.Assign | ast.FunctionDef) for node in ast.walk(ast.parse(text)))
    return False


def tests_in(cell: Json) -> Tests | None:
    """Returns Python source, pairs of input and output, or None for an empty cell. Raises `ValueError`."""
    if is_empty(value := parsed(plain(cell))) or not value:
        return None
    if isinstance(value, dict) and value.keys() >= {"inputs", "outputs"} and not value.get("fn_name"):
        return tests_in(list(zip(value["inputs"], value["outputs"], strict=True)))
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
    is_call = isinstance(item, dict) and item.get("testtype", "stdin") != "stdin"
    if is_call or not (is_pair and all(isinstance(value, str | int | float) for value in values)):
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
    calls, cases = list[str](), list[str]()
    for node in (node for node in tree.body if isinstance(node, _DEFINITIONS)):
        bases = [ast.unparse(base) for base in getattr(node, "bases", ())]
        if any("TestCase" in base or base in cases for base in bases):
            cases.append(node.name)
        elif node.name in used or not (node.name.lower().startswith("test") or node.name == "check"):
            continue
        elif isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, _DEFINITIONS) and each.name.startswith("test")]
            calls += [_call_of(method, f"{node.name}().") for method in methods]
        else:
            calls.append(_call_of(node))
    calls += [_RUN_CASES.format(", ".join(cases))] if cases else []
    statements = [node for node in tree.body if not isinstance(node, _DEFINITIONS)]
    is_active = any(
        isinstance(node, ast.Assert | ast.Call | ast.Raise) for each in statements for node in ast.walk(each)
    )
    if len(statements) < len(tree.body) and not (calls or is_active):
        raise ValueError("the tests only define things, so any program would pass; add a line that runs them")
    return "\n".join([source, *calls])


def _call_of(test: ast.stmt, owner: str = "") -> str:
    if not isinstance(test, ast.FunctionDef) or len(test.args.args) > len(test.args.defaults) + bool(owner):
        raise ValueError(f"the tests define `{getattr(test, 'name', '')}` and never run it; add a line that does")
    return f"{owner}{test.name}()"
