"""Agents as functions and as commands: what they are given, what they return, and how they fail."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import kit
import numpy as np
import psutil
import pytest
from agent_kit import HI, ask, play, succeed

from rlhf.errors import InputError

ASKS = """
import json, os, subprocess, sys, time, urllib.request
record = json.load(sys.stdin)
body, key = json.dumps({"messages": record["messages"]}).encode(), os.environ["OPENAI_API_KEY"]
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, {"Authorization": "Bearer " + key})).read()
"""


def command(code):
    return {"command": [sys.executable, "-S", "-c", ASKS + code]}


def outcomes(transcripts):
    return [(each.sample.turns.ending, each.sample.failure) for each in transcripts]


def has_ended(pid):
    for _ in range(250):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
        time.sleep(0.02)
    return False


def test_a_function_gets_what_it_names():
    def agent(api_key, /, base_url, Number, missing=7, **others):
        assert (Number, missing, others) == (0, 7, {"messages": HI, "prompt": "Hi", "model": "policy"})
        ask(base_url, api_key)
        return {"score": np.float32(0.5), "steps": 2, "lock": threading.Lock}

    assert succeed(agent).sample.turns.agent_reward == {"score": 0.5, "steps": 2, "lock": str(threading.Lock)}


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda base_url, api_key, numbers: 0, "needs `numbers`.*Did you mean `number`"),
        (lambda messages: 0, "must take `base_url` and `api_key`"),
        (dict, "should be a function"),
        ({"command": "no-such-program --fast"}, "there is no program `no-such-program`"),
        ("nowhere.py:run", "there is no file"),
    ],
)
def test_an_agent_that_cannot_run_is_refused(agent, message):
    with pytest.raises(InputError, match=message):
        play(agent)


def raises(error):
    raise error


def spins():
    end = time.monotonic() + 20
    while time.monotonic() < end:
        time.sleep(0.001)


FAULTS = [
    (lambda: 1 / 0, "error", f"raised ZeroDivisionError: division by zero ({__file__}, line"),
    (lambda: sys.exit(3), "error", "SystemExit: 3"),
    (lambda: raises(KeyboardInterrupt()), "error", "KeyboardInterrupt"),
    (lambda: raises(TimeoutError("its own")), "error", "its own"),
    (lambda: raises(asyncio.CancelledError()), "error", "CancelledError"),
    (lambda: "The answer", "error", "'The answer' as its reward"),
    (lambda: float("nan"), "error", "nan as its reward"),
    (lambda: {"reward": 1}, "error", "under `score`"),
]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_fault_costs_only_its_own_rollout(is_async):
    def plain(base_url, api_key, number):
        ask(base_url, api_key)
        return FAULTS[number][0]() if number < len(FAULTS) else 1

    async def awaits(base_url, api_key, number):
        await asyncio.to_thread(ask, base_url, api_key)
        return FAULTS[number][0]() if number < len(FAULTS) else 1

    *failed, last = outcomes(play(awaits if is_async else plain, count=len(FAULTS) + 1))
    assert last == ("answered", "")
    for (ending, failure), (_, expected, cause) in zip(failed, FAULTS, strict=True):
        assert ending == expected and cause in failure


def test_a_hung_function_is_ended_and_one_that_never_asks_fails():
    threads = []

    def agent(base_url, api_key, number):
        if number == 1:
            threads.append(threading.current_thread())
            spins()
        return 1 if number else ask(base_url, api_key) and None

    fine, hung, silent = outcomes(play(agent, count=3, agent_timeout=0.5))
    assert fine == ("answered", "") and hung == ("timeout", "it passed `sampling.agent_timeout` (0.5 s)")
    assert silent == ("error", "it ended without a reply from the endpoint")
    threads[0].join(5)
    assert not threads[0].is_alive()


@pytest.mark.parametrize("blocks", [False, True])
def test_a_hung_async_agent_costs_only_its_own_rollout_even_if_it_blocks(blocks, caplog):
    released = threading.Event()

    async def agent(base_url, api_key, number):
        if not number:
            released.wait(20) if blocks else await asyncio.sleep(20)
        await asyncio.to_thread(ask, base_url, api_key)

    transcripts = play(agent, count=3, agent_timeout=0.5)
    released.set()
    assert [each.sample.turns.ending for each in transcripts] == ["timeout", "answered", "answered"]
    assert [len(each.turns) for each in transcripts] == [0, 1, 1] and ("held up the others" in caplog.text) == blocks


def test_a_failure_quotes_the_endpoints_refusal():
    ((_, failure),) = outcomes(play(lambda base_url, api_key: ask(base_url, api_key, logprobs=True) and None))
    assert failure.endswith("refused it: This endpoint does not support `logprobs`. Remove `logprobs`")


def test_a_commands_last_line_is_its_reward():
    lines = ["0.5", '{"score": 1, "steps": 2}', "null", "None", "", "Done!"]
    ending = "print('x' * 10**6 * (record['number'] < 4)); print(LINES[record['number']], end='\\r\\n\\n')"
    *scored, wrong = play(command(f"LINES = {lines}\n{ending}"), count=6)
    rewards = [each.sample.turns.agent_reward for each in scored]
    assert rewards == [{"score": 0.5}, {"score": 1, "steps": 2}, *[{"score": None}] * 3]
    assert "'Done!' as its reward" in wrong.sample.failure


def test_a_commands_children_end_with_it_however_it_ends():
    code = """
children = [subprocess.Popen(["sleep", "30"], start_new_session=leaves).pid for leaves in (False, True)]
json.dump([os.getpid(), *children], open(f"pids{record['number']}", "w"))
[lambda: print(1), lambda: sys.exit("No such file"), lambda: time.sleep(30)][record["number"]]()
"""
    fine, failed, hung = outcomes(play(command(code), count=3, agent_timeout=2))
    assert fine == ("answered", "") and failed == ("error", "it exited with status 1: 'No such file'")
    assert hung[0] == "timeout"
    assert all(has_ended(pid) for number in range(3) for pid in json.loads(Path(f"pids{number}").read_text()))


@pytest.mark.long
def test_a_command_ends_with_a_run_that_is_killed():
    agent = command("open('pid', 'w').write(str(subprocess.Popen(['sleep', '60']).pid)); time.sleep(60)")
    script = f"import sys; sys.path.append({str(kit.ROOT / 'tests')!r}); import agent_kit; agent_kit.play({agent!r})"
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        while run.poll() is None and not (Path("pid").exists() and Path("pid").read_text()):
            time.sleep(0.05)
        run.kill()
    assert has_ended(int(Path("pid").read_text()))
