import os
import sys
from pathlib import Path

import kit
import pytest

from rlhf.training import threads

_RANK = """
import torch
from rlhf.training import threads
threads.usable_cores = lambda: 6
threads.share_cores(2)
print("threads", torch.get_num_threads())
"""


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        (["/bin/python", "/bin/accelerate", "launch"], {}, 3),
        (["python", "-m", "torch.distributed.run"], {}, 3),
        (["/bin/python", "/bin/accelerate", "launch", "--num_cpu_threads_per_process=1"], {}, None),
        (["/bin/python", "/bin/torchrun"], {"OMP_NUM_THREADS": "1"}, None),
        (["bash"], {}, None),
    ],
)
def test_a_rank_gets_its_share_of_the_cores_unless_the_user_chose(monkeypatch, words, variables, expected):
    parent, chosen = type("Parent", (), {"cmdline": lambda: words, "environ": lambda: variables}), [None]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("psutil.Process", lambda _: parent)
    monkeypatch.setattr("torch.set_num_threads", chosen.append)
    monkeypatch.setattr(threads, "usable_cores", lambda: 6)
    threads.share_cores(2)
    assert chosen[-1] == expected


def test_a_containers_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr("rlhf.resources._QUOTA", quota := Path("cpu.max"))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for text, cores in [("max 100000\n", 32), ("450000 100000\n", 4)]:
        quota.write_text(text)
        assert threads.usable_cores() == cores


@pytest.mark.long
def test_the_real_launcher_is_recognised(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    Path("rank.py").write_text(_RANK)
    assert kit.run([*kit.launcher(), "rank.py"], cwd=Path.cwd(), PYTHONPATH=":".join(sys.path)).count("threads 3") == 2
