import contextlib
import re
import sys
import threading
import time

import kit
import psutil
import pytest
from reward_samples import CHAT, SAMPLES

from reward_models.contract import Reward
from rlhf.errors import RunError


def test_the_time_limit_also_holds_off_the_main_thread():
    def spin(_):
        while True:
            pass

    def call():
        with pytest.raises(RunError, match="time limit") as caught:
            Reward("spin", spin, timeout=0.1).per_token(SAMPLES, CHAT)
        errors.append(caught)

    errors, thread = [], threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(120)
    assert errors


def swallows(_):
    with contextlib.suppress(BaseException):
        time.sleep(600)
    return [0, 0, 0]


@pytest.mark.parametrize("function", [lambda _: re.fullmatch(r"(a+)+", "a" * 99 + "!"), swallows])
def test_the_time_limit_holds_against_a_regex_or_a_bare_except_and_leaves_no_process(function):
    before = set(psutil.Process().children())
    with pytest.raises(RunError, match=r"`f` passed its time limit of 0\.05 s"):
        Reward("f", function, timeout=0.05).per_token(SAMPLES, CHAT)
    assert set(psutil.Process().children()) <= before


def limited(body, seconds):
    script = (
        "import os; from reward_models import deadline; deadline._GRACE_SECONDS = 0.1\n"
        f"with deadline.time_limit({seconds}, 'Too slow.'): {body}"
    )
    return [sys.executable, "-c", script]


def test_native_code_that_never_yields_ends_the_process_with_the_message():
    assert kit.run(limited("sum(range(10**13))", 0.05), 1) == "error: Too slow. It could not be interrupted.\n"


def test_the_watchdog_ends_with_a_process_that_is_killed():
    # The watchdog shares the output pipe, so this returns only once it is gone.
    assert kit.run(limited("os.kill(os.getpid(), 9)", 3600), -9) == ""
