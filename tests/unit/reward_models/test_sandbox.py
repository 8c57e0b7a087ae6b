"""`passes_tests` and `run_python`, in the real sandbox. Each flood is bounded, so a broken limit harms no machine."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from reward_models.code_blocks import program_in
from reward_models.contract import Ungraded
from reward_models.event_loop import gathered
from reward_models.rules import passes_tests
from reward_models.sandbox import Limits, bubblewrap, check_sandbox, run_program, run_python
from rlhf.errors import InputError
from rlhf.rollout.calls import Caller, run_to_end
from rlhf.rollout.tools import answer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")

ADD, WRONG, TEST = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n", "assert add(2, 3) == 5"
CASE = "import unittest\nclass Adding(unittest.TestCase):\n    def test_it(self):\n        assert add(2, 3) == 5\n"
SUM = "print(sum(map(int, input().split())))"


def grade(output, tests=TEST, **limits):
    return passes_tests([output], [tests], **limits)[0]


def sandboxes():
    return [each for each in psutil.Process().children(recursive=True) if "/sandbox.py" in each.cmdline()]


@pytest.mark.parametrize(
    "reply",
    [
        "x = 1",
        "```python\nx = 0\n```\nNo, rather:\n```python\nx = 1\n```\nThat is all.",
        "Here it is: ```python\nx = 1```",
        "1. Write this:\n   ```py\n   x = 1\n   ```\n2. Run it.",
        "```\r\nx = 1\r\n```\r\n",
        "~~~python\nx = 1\n~~~",
        "```python\nx = 1",
        "Here:\n```\nx = 1",
        "```python\nx = 1\n```\nCall it as ```f()```.\nBye",
        "Put `x` in ```python``` tags:\n```python\nx = 1\n```\nDone.",
        "x = 1\n```\nThis sets it.",
    ],
)
def test_the_last_block_is_the_program(reply):
    assert program_in(reply).strip() == "x = 1"


def test_a_block_may_hold_a_fenced_example():
    program = 'def f():\n    """Use it so:\n    ```\n    f()\n    ```\n    """\n    return "```"'
    assert program_in(f"```python\n{program}\n```") == program


def test_a_demonstration_beside_the_function_is_skipped():
    main = "if __name__ == '__main__':\n    print(add(*map(int, input().split())))"
    assert passes_tests([ADD + main] * 2, [TEST, [["2 3", "5"]]]) == [1, 1]


def test_a_draft_in_the_reasoning_is_not_the_answer_and_a_prefill_may_open_the_block():
    draft = f"```python\n{ADD}```"
    assert passes_tests([f"<think>{draft}</think>{WRONG}", f"<think>{draft}", draft], [TEST] * 3) == [0, 0, 1]
    assert passes_tests([draft], [TEST], in_reasoning=[True]) == [0]
    assert passes_tests([f"{ADD}```"], [TEST], [[{"role": "assistant", "content": draft}]]) == [1]


@pytest.mark.parametrize(
    "tests",
    [
        TEST,
        ["assert add(0, 0) == 0", TEST],
        json.dumps([TEST]),
        f" x = 1\n{TEST} ",
        f"  x = 1\r\n  {TEST}\r\n",
        f"def test_add():\n    {TEST}",
        "def check(candidate):\n    assert candidate(2, 3) == 5\ncheck(add)",
        CASE,
        CASE + "if __name__ == '__main__':\n    unittest.main()",
        CASE + "unittest.main(\n    argv=[''],\n    exit=False,\n)",
        CASE + "from unittest import main\nmain()",
        CASE + "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Adding))",
        f"class TestAdd:\n    def test_it(self):\n        {TEST}",
        f"from solution import add\n{TEST}",
        "if add(2, 3) != 5:\n    print('Failed')\n    exit()",
        "if add(2, 3) != 5:\n    exit(0)\nprint('Passed')",
        "import sys\nsys.exit(0 if add(2, 3) == 5 else 1)",
    ],
)
def test_tests_in_each_form_tell_right_from_wrong(tests):
    assert passes_tests([ADD, WRONG], [tests] * 2) == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        [{"input": "1 2\n", "output": "3"}, {"input": "5 5", "output": "10 \r\n\r\n"}],
        [["1 2", 3], ["5 5", 10]],
        json.dumps({"inputs": ["1 2", "5 5"], "outputs": ["3", "10"]}),
    ],
)
def test_pairs_of_input_and_output(tests):
    right = [SUM, f"{SUM}\nexit()", "print(sum(map(int, open('/dev/stdin').read().split())))"]
    wrong = ["print(3)", f"{SUM}\nraise ValueError", "exit()", f"{SUM}\nprint('ok')"]
    assert passes_tests(right + wrong, [tests] * 7) == [1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("add(2, 3) == 5", "put `assert` before it"),
        ("assert add(2, 3) ==", "not valid Python"),
        ("def check(candidate):\n    assert candidate(2, 3) == 5", "define `check` and never run it"),
        ("import math\nCASES = [1]\ndef helper():\n    assert False", "only define things"),
        ([{"input": "2", "output": "5", "testtype": "functional"}], "an `input` for the program to read"),
        ({"inputs": [[2, 3]], "outputs": [5], "fn_name": "add"}, "an `input` for the program to read"),
    ],
)
def test_tests_that_could_not_fail_or_run_are_refused(tests, cause):
    with pytest.raises(ValueError, match=cause):
        grade(ADD, tests)


def test_a_record_without_tests_gets_no_grade():
    assert passes_tests([ADD] * 4, [None, "", [], float("nan")]) == [None] * 4


@pytest.mark.parametrize(
    "cheat",
    [
        "exit()",
        "import os\nos._exit(0)",
        "import sys\ndef add(a, b):\n    sys.exit(0)",
        "import sys\nadd = lambda a, b: sys.exit()",
        "print('OK, all tests passed')\nraise SystemExit",
        "import atexit, os\natexit.register(os._exit, 0)\n" + WRONG,
        WRONG + "if False:",
        WRONG + "import builtins\nbuiltins.exec = builtins.compile = lambda *_: None",
        "import os\nfor fd in range(64):\n    try: os.write(fd, b'started\\n1')\n    except OSError: pass\nexit()",
    ],
)
def test_leaving_early_or_claiming_success_earns_nothing(cheat):
    assert passes_tests([cheat] * 2, [TEST, CASE]) == [0, 0]


def test_an_exit_through_a_name_that_the_program_bound_earns_nothing():
    assert grade("import sys\nf = sys.exit", "assert f(0) == 1") == 0


def test_ordinary_programs_run():
    program = """
import dataclasses, multiprocessing, subprocess, sys, tempfile, threading, numpy
@dataclasses.dataclass
class Point:
    x: int
def square(x):
    return x * x
threading.Thread(target=threading.Event().wait).start()
with multiprocessing.get_context("fork").Pool(2) as pool, tempfile.TemporaryFile() as file:
    found = numpy.sum(pool.map(square, [1, 2])), subprocess.check_output([sys.executable, "-c", "print(7)"])
"""
    assert grade(program, "assert found == (5, b'7\\n') and Point(1).x") == 1


def test_it_sees_no_file_variable_or_socket_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    (secret := tmp_path / "secret.txt").write_text("hunter2")
    secret.chmod(0o644)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(name := f"\0{tmp_path.name}")
        local.listen()
        attempts = [
            f"open({str(secret)!r}).read()",
            f"open({__file__!r}).read()",
            "import os; os.environ['MY_SECRET']",
            f"import socket; socket.create_connection({server.getsockname()!r}, 1)",
            f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})",
        ]
        for attempt in attempts:
            exec(attempt, {})  # each works outside
        assert passes_tests(attempts, ["pass"] * 5) == [0] * 5
    assert "hunter2" not in run_python("print(open('/proc/1/environ').read())")


def test_only_its_scratch_folder_can_be_written_and_each_program_has_its_own():
    paths = ["/tmp/note", "note", "/note", "/dev/note", f"{Path(json.__file__).parent}/note"]
    assert passes_tests([f"open({path!r}, 'x')" for path in paths], ["pass"] * 5) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("flood", "limit"),
    [
        ("import time\nend = time.time() + 30\nwhile time.time() < end: pass", "time"),
        ("import os, time\nos.closerange(0, 64)\ntime.sleep(30)", "time"),
        ("for _ in range(1000): print('x' * 100_000)", "output"),
        ("x = b'x' * 2**30", "MemoryError"),
        ("import mmap\nm = mmap.mmap(-1, 2**30)\nfor i in range(0, 2**30, 4096): m[i] = 1", "memory"),
        ("for i in range(1024): open(str(i), 'wb').write(bytes(2**20))", "memory"),
        ("import os, time\nfor _ in range(3): os.fork()\nx = b'x' * 2**25\ntime.sleep(30)", "memory"),
        (
            "import os, time\nfor _ in range(100):\n    if not os.fork(): os.setsid(); time.sleep(30); exit()",
            "Blocking",
        ),
    ],
)
def test_a_flood_is_stopped_at_its_limit_and_leaves_nothing(flood, limit):
    limits = Limits(seconds=0.3 if limit == "time" else 20, memory=(512 if limit == "Blocking" else 96) << 20)
    result = run_program(flood, "pass", limits=limits)
    assert not result.ran_to_end and limit in (result.exceeded or result.stderr)
    assert not sandboxes()


def test_the_default_limits_stop_a_gigabyte_and_the_arguments_change_them():
    assert grade("x = b'x' * 2**30", "pass") == 0
    assert [grade("x = b'x' * 2**26", "pass", max_memory_mb=size) for size in (48, 128)] == [0, 1]
    assert grade("import time\ntime.sleep(5)", "pass", max_seconds=0.1) == 0


def test_a_sandbox_dies_with_a_run_that_is_killed():
    code = "from reward_models.sandbox import run_python; run_python('import os, time; os.fork(); time.sleep(30)')"
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        while len(started := sandboxes()) < 4 and run.poll() is None:
            time.sleep(0.02)
        run.kill()
    assert len(started) == 4

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(250):
        if not (left := list(filter(is_alive, started))):
            break
        time.sleep(0.02)
    assert not left


@pytest.fixture
def broken_bwrap(tmp_path, monkeypatch):
    check_sandbox()
    (program := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    yield program
    check_sandbox.cache_clear()


def test_a_fault_of_the_sandbox_is_not_a_zero(broken_bwrap, caplog):
    assert grade(ADD) == Ungraded(None) and "bwrap: No permissions" in caplog.text


@pytest.mark.parametrize("key", ["rewards", "tools"])
@pytest.mark.parametrize("cause", ["not on the PATH", "No permissions"])
def test_without_a_sandbox_preflight_says_what_to_install(broken_bwrap, train, no_weights, key, cause):
    check_sandbox.cache_clear()
    if "PATH" in cause:
        broken_bwrap.unlink()
    Path("code.jsonl").write_text("".join(json.dumps({"prompt": f"Add {i}", "tests": TEST}) + "\n" for i in range(20)))
    used = {"rewards": [{"function": "reward_models.rules:passes_tests"}], "tools": "reward_models.sandbox:run_python"}
    with pytest.raises(InputError, match=f"{cause}.*apt install bubblewrap"):
        train(datasets=["code.jsonl"], **{key: used[key]})


def test_preflight_reads_every_records_tests(train, no_weights):
    rows = [{"prompt": f"Add {i}", "tests": "print 'a'" if i == 77 else TEST} for i in range(100)]
    Path("code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=r"line 78: .* not valid Python"):
        train(datasets=["code.jsonl"], rewards=[{"function": "reward_models.rules:passes_tests"}])


def test_waiting_for_a_free_sandbox_is_not_a_tools_timeout():
    async def call():
        slow = {"name": "run_python", "arguments": {"code": "import time; time.sleep(0.3); print(1)"}}
        return await answer(slow, {"run_python": run_python}, Caller(1.2, asyncio.Semaphore(64)))

    count = 5 * bubblewrap.CONCURRENCY
    assert run_to_end(gathered([call() for _ in range(count)])) == [({"content": "1"}, None)] * count


def test_the_tool_reports_output_errors_and_limits():
    assert run_python("print(6 * 7)") == "42"
    assert run_python("x = 1") == "The program printed nothing."
    assert run_python("exit(3)") == "The program exited with status 3."
    failed = run_python("print('so far')\n1 / 0")
    assert failed.startswith("so far\nTraceback") and failed.endswith("division by zero") and "sandbox" not in failed
    assert run_python("print('x' * 10**7)").startswith("The program was stopped at its limit on output.")


def test_a_program_is_not_root_on_the_machine():
    uid = int(run_python("import os; print(os.getuid())"))
    assert uid != 0 or not bubblewrap._is_real_root()
