import shutil
import threading
from contextlib import chdir
from pathlib import Path

import kit
import pytest
from forks import Fork
from huggingface_hub import constants
from local_hub import TOKEN, LocalHub
from ranks import alone, job, on_two_ranks  # noqa: F401

import rlhf
from reward_models.functions import import_function


@pytest.fixture
def fork():
    """Starts a `Fork`, which ends with the test at the latest."""
    started = []

    def start(program, *arguments, **variables):
        started.append(Fork(program, *arguments, **variables))
        return started[-1]

    yield start
    for process in started:
        process.close()


@pytest.fixture
def fork_ranks(fork):
    """Starts two of them, with the variables that a launcher would set."""

    def start(program, *arguments, ranks=2):
        group = {
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": kit.free_port(),
        }
        return [fork(program, *arguments, RANK=rank, LOCAL_RANK=rank, **group) for rank in range(ranks)]

    return start


@pytest.fixture
def launch(fork):
    """Runs a script on two ranks through Accelerate's launcher, and returns what they printed."""

    def run(launcher_file, *script_and_flags, status=0):
        return fork("launch", *map(str, [*kit.launcher(launcher_file)[2:], *script_and_flags])).finish(status)

    return run


@pytest.fixture(scope="session")
def trained(recipe, tmp_path_factory):
    """Like `train`, but copies the folder of a run that is made once. Tests share it, so call it before any patch."""
    folders = {}

    def copy(trainer="rl", output="run", **overrides):
        if (key := repr((trainer, overrides))) not in folders:
            with chdir(tmp_path_factory.mktemp("trained")):
                folders[key] = rlhf.train(recipe(trainer, **overrides), trainer=trainer).run_dir.absolute()
            import_function(f"{kit.REWARDS}:reset")()
        return Path(shutil.copytree(folders[key], output))

    return copy


@pytest.fixture
def local_hub(tmp_path):
    with LocalHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.options = {
            "cwd": tmp_path,
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_DISABLE_XET": 1,
            "HF_TOKEN": TOKEN,
        }
        yield server
        server.shutdown()


@pytest.fixture
def hub_here(local_hub, monkeypatch, tmp_path):
    """Points this process's client at the local Hub."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for name, value in {
        "ENDPOINT": local_hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": local_hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # This shared client keeps its first address, so later tests would wait for a Hub that is gone.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    return local_hub
