"""The manual's toy objective, trainer and kind of reward each take one new file, and at most one more line."""

import json
import re
import shutil
import sys
from pathlib import Path

import kit
import pytest

MANUAL = (kit.ROOT / "docs/extending.md").read_text()
PROGRAM = """
import json, sys, rlhf
assert rlhf.__file__.startswith(sys.argv[2]), rlhf.__file__
for trainer, config in json.loads(sys.argv[1]):
    rlhf.train(config, trainer=trainer)
"""


def add_the_toys():
    """Copies the source here, and applies each block of the manual that starts with a path."""
    for package in ("rlhf", "reward_models", "configs"):
        shutil.copytree(kit.ROOT / package, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocks = re.findall(r"```python\n# (rlhf/\S+\.py)(?:, in (\w+))?\n(.*?)```", MANUAL, re.DOTALL)
    for path, table, text in blocks:
        if table:
            assert text.count("\n") == 1
            text = Path(path).read_text().replace(f"{table} = {{\n", f"{table} = {{\n{text}")
        else:
            assert not Path(path).exists()
        Path(path).write_text(text)
    assert [bool(table) for _, table, _ in blocks] == [False, True, False, False, True]


@pytest.mark.long
def test_the_toys_train(recipe):
    add_the_toys()
    rl, sft = (recipe(trainer, trainer).model_dump(exclude_unset=True) for trainer in ("rl", "sft"))
    rl["rl"] |= {"algorithm": "baseline", "iterations": 18, "rollouts": 32}
    rl["rewards"] = [{"count": "e", "most": 5}]
    sft["train"] |= {"epochs": 3}
    kit.run([sys.executable, "-c", PROGRAM, json.dumps([["rl", rl], ["focal", sft]]), Path.cwd()], cwd=Path.cwd())

    first, *_, last = kit.untimed("rl")
    assert last["reward/parts/count"] > first["reward/parts/count"] + 1 and last["losses/value_loss"] > 0
    assert "Baseline" in Path("rl/model/README.md").read_text()
    first, *_, last = kit.untimed("sft")
    assert last["eval/loss"] < first["eval/loss"] - 0.5 and last["train/focal_loss"] > 0
