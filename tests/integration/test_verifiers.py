"""An environment of the real `verifiers` library. `make test-long` runs this in an environment that has it."""

import importlib.util
import os
import sys
from pathlib import Path

import kit
import pytest

import rlhf

HAS_LIBRARY = bool(importlib.util.find_spec("verifiers"))
needs_library = pytest.mark.skipif(not HAS_LIBRARY, reason="verifiers is not installed")

TASKSET = """
import verifiers.v1 as vf

__all__ = ["Letters"]


class Data(vf.TaskData):
    letter: str


class Task(vf.Task[Data]):
    @vf.reward(weight=2.0)
    async def counted(self, trace: vf.Trace) -> float:
        return trace.last_reply.count(self.data.letter) + len(trace.last_reply) / 100


class Config(vf.TasksetConfig):
    letters: str = "a"


class Letters(vf.Taskset[Task, Config]):
    def load(self):
        return [Task(Data(prompt=f"Say {each}.", letter=each), self.config.task) for each in self.config.letters]
"""


@pytest.fixture(autouse=True)
def _taskset(monkeypatch, tmp_path):
    Path("say_letters.py").write_text(TASKSET)
    monkeypatch.delenv("PRIME_API_KEY", raising=False)
    monkeypatch.setenv("PATH", f"{kit.ROOT / '.venv/bin'}{os.pathsep}{os.environ['PATH']}")  # the library runs uv
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.long
@needs_library
def test_an_environment_trains_by_its_name(train, cli):
    args = {"taskset": {"letters": "etaoin"}, "agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}}
    data = [{"path": "verifiers:say-letters", "args": args, "val_split": 0.3}]
    once = {"rl": {"algorithm": "grpo", "iterations": 1, "rollouts": 4, "epochs": 1}, "train__eval_size": 1}
    last = train(agent="verifiers:say-letters", datasets=data, rewards=[], **once).metrics[1]
    assert last["rollout/unscored"] == 0 and last["policy/sampler_drift"] < 1e-4 and last["grad_norm"] > 0
    for row in kit.read_lines("run/rollouts.jsonl"):
        question, reply = (message["content"] for message in row["messages"])
        assert row["parts"]["agent/counted"] == pytest.approx(row["reward"] / 2)
        assert int(row["parts"]["agent/counted"]) == reply.count(question[-2])
    assert not [name for name in os.environ if name.startswith("RLHF_API_KEY")]
    assert "reward/parts/agent/counted" in cli("eval", "run")


@pytest.mark.long
@needs_library
@pytest.mark.parametrize(
    ("name", "message"), [("say-letters", "PRIME_API_KEY is not set.*type: docker"), ("no-such-set", "not found")]
)
def test_preflight_says_what_an_environment_needs(train, no_weights, name, message):
    with pytest.raises(rlhf.InputError, match=message):
        train(agent=f"verifiers:{name}", datasets=[], rewards=[])


@pytest.mark.skipif(HAS_LIBRARY, reason="verifiers is installed")
def test_without_the_library_preflight_names_the_extra(train):
    with pytest.raises(rlhf.InputError, match=r"rlhf-toolkit\[verifiers\]"):
        train(agent="verifiers:say-letters", datasets=[], rewards=[])
