"""Reads a record's tests: Python to run after a program, or pairs of its input and output."""

import ast
import textwrap
from typing import NamedTuple

from reward_models.contract import plain
from rlhf.data.readers.cells import is_empty, parsed
from rlhf.errors import excerpt
from rlhf.types import Json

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


def tests_in(cell: Json) -> Tests | None:
    """Returns Python source, pairs of input and output, or None for an empty cell. Raises `ValueError`."""
    if is_empty(value := parsed(plain(cell))) or not value:
        return None
    if isinstance(value, dict) and value.keys() >= {"inputs", "outputs"} and not value.get("fn_name"):
        return tests_in(list(zip(value["inputs"], value["outputs"], strict=True)))
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, str) for item in items):
        return _runnable("\n".join(textwrap.dedent(item.replace("\r\n", "\n")).strip() for item in items))
    return tuple(map(_pair, items))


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
    for node in tree.body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            raise ValueError(f"the comparison on the tests' line {node.lineno} can never fail; put `assert` before it")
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
