"""The toolkit as users install it: outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import site
import sys
from pathlib import Path

import kit
import pytest

import rlhf

QUICK = ["--rl.iterations", 1, "--rl.rollouts", 4, "--train.batch_size", 4, "--train.eval_size", 4]


def installed(source, tmp_path):
    """A new environment that borrows the dependencies from this one, but not the checkout."""
    copy, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(kit.ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    kit.run([sys.executable, "-m", "venv", "--without-pip", environment])
    if source == "wheel":
        kit.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy])
        (target,) = tmp_path.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            kit.run(["git", *command.split()], cwd=copy)
        target = f"git+{copy.as_uri()}"
    kit.run([sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", target])
    shutil.rmtree(copy)
    (packages,) = environment.glob("lib/*/site-packages")
    assert {path.name for path in packages.iterdir() if "-" not in path.name} == {
        "rlhf",
        "reward_models",
        "model_training",
    }
    sources = [{path.name for path in root.glob("rlhf/backends/cpu/native/*.*")} for root in (packages, kit.ROOT)]
    assert sources[0] == sources[1]
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return environment / "bin"


@pytest.mark.parametrize("source", kit.long("wheel", "git"))
def test_the_demo_and_the_launch_line_run_from_an_installed_copy(tmp_path, config_file, source):
    programs, work = installed(source, tmp_path), tmp_path / "work"
    work.mkdir()
    assert "runs/sentiment_demo/model, and the report" in kit.run(
        [programs / "rlhf", "rl", "--configs", "sentiment_demo", *QUICK], cwd=work
    )
    kit.run([programs / "rlhf", "init"], cwd=work)
    launch = [
        programs / "python",
        "-m",
        "accelerate.commands.launch",
        *kit.launcher(work / "configs/accelerate_config.yaml")[2:],
    ]
    # The same ninja as in the other tests: another version would compile DeepSpeed's ops again, and so would they.
    path = f"{os.environ['PATH']}:{kit.BIN}"
    printed = kit.run([*launch, "trainer_rl.py", "--configs", "defaults", config_file()], cwd=work, PATH=path)
    assert "ZeRO-2 with DeepSpeedCPUAdam" in printed and (tmp_path / "run/model/model.safetensors").is_file()


def test_the_package_runs_as_a_module():
    assert kit.run([sys.executable, "-m", "rlhf", "--version"]).strip() == rlhf.__version__


def test_init_keeps_what_is_there(cli):
    Path("trainer_rl.py").write_text("mine")
    assert "Kept trainer_rl.py" in cli("init")
    assert Path("trainer_rl.py").read_text() == "mine"
    assert Path("trainer_sft.py").read_text() == (kit.ROOT / "trainer_sft.py").read_text()


def test_open_assistants_package_of_the_same_name_is_noticed(tmp_path):
    (tmp_path / "model_training/custom_datasets").mkdir(parents=True)
    (tmp_path / "model_training/__init__.py").touch()
    assert "pip uninstall model_training" in kit.run([kit.BIN / "rlhf", "--help"], 2, PYTHONPATH=tmp_path)
