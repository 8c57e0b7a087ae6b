import functools
import gc
import logging
import os
from pathlib import Path

import families
import kit
import pytest
import torch
from hypothesis import HealthCheck, settings
from simulated_cuda import simulated_gpu

import rlhf
from reward_models.functions import import_function
from rlhf import backends
from rlhf.backends.base import switches
from rlhf.backends.cpu.native import library
from rlhf.config import load_config
from rlhf.config.yaml_files import dump_yaml
from rlhf.reporting.console import set_up_logging

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    max_examples=60,
    database=None,
)
settings.load_profile("seeded")
_build = functools.cache(library._load)


def pytest_collection_modifyitems(items):
    # On a new machine the launch line compiles DeepSpeed's CPU Adam. Started first, it keeps no other worker waiting.
    items.sort(key=lambda item: not item.name.startswith("test_the_launch_line"))


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all that the libraries imported, and stalls a test for a second
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # else Triton's bindings report every frozen object as a leak


@pytest.fixture(scope="session", autouse=True)
def _own_data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLHF_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("RLHF_CACHE_GB", raising=False)
        yield


@pytest.fixture(autouse=True)
def _own_folder_and_log(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    set_up_logging()
    monkeypatch.setattr(logging.getLogger("rlhf"), "propagate", True)
    import_function(f"{kit.REWARDS}:reset")()
    switches.clear()


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """A tiny run flushes two dozen times, and only a power cut could tell. A bad descriptor still fails."""
    monkeypatch.setattr(os, "fsync", os.fstat)


def _with_threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def two_threads():
    """`make test` gives each worker one thread, which would hide a race in a kernel or a sum in changing order."""
    yield from _with_threads(max(torch.get_num_threads(), 2))


@pytest.fixture
def one_thread():
    """A forked program has one thread, and PyTorch rounds otherwise with more."""
    yield from _with_threads(1)


@pytest.fixture(autouse=True)
def _threads_for_the_kernels(request):
    if {"backends", "models", "rollout"} & set(request.path.relative_to(kit.ROOT).parts):
        request.getfixturevalue("two_threads")


@pytest.fixture(autouse=True)
def _no_report(request, monkeypatch):
    """Drawing the charts takes longer than a tiny run, so only the tests that look at them do."""
    if "charts" not in request.fixturenames:
        monkeypatch.setattr("rlhf.reporting.charts.charts", lambda runs: [])


@pytest.fixture
def charts():
    pass


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model, made once for each set of arguments."""
    return functools.cache(lambda *args, **options: kit.make_model(tmp_path_factory.mktemp("model"), *args, **options))


@pytest.fixture(scope="session")
def recent(tmp_path_factory):
    """Like `tiny`, for a case of `families.RECENT`, or a family of `families.FAMILIES`."""

    def make(case, **changes):
        kind, options = families.RECENT.get(case, (case, {}))
        return families.make_family(tmp_path_factory.mktemp("model"), kind, **options | changes)

    return functools.cache(make)


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """Like `tiny`, for a family that sees images."""
    import vision

    return functools.cache(
        lambda *args, **more: vision.make_vision_model(tmp_path_factory.mktemp("vlm"), *args, **more)
    )


@pytest.fixture(scope="session")
def recipe(tiny, tmp_path_factory):
    """Gives the config of a run that takes a fraction of a second, with overrides by dotted key."""
    folder = tmp_path_factory.mktemp("data")
    rows = {"rl": [{"prompt": prompt, "echo": prompt} for prompt in kit.PROMPTS], "sft": kit.CHATS, "rm": kit.PAIRS}
    paths = {name: kit.write_lines(folder / f"{name}.jsonl", content) for name, content in rows.items()}
    paths |= {"dpo": paths["rm"], "distill": paths["sft"]}

    def build(trainer="rl", output="run", **overrides):
        base = {
            "output_dir": str(output),
            "model": {"name": tiny(), "precision": "fp32"},
            "datasets": [{"path": paths[trainer], "val_split": 0.2}],
            "rewards": [kit.reward("letters")],
            "sampling": {"max_prompt_tokens": 32, "max_new_tokens": 8},
            "rl": {"iterations": 2, "rollouts": 8, "epochs": 2},
            "distill": {"teacher": tiny(seed=1)} if trainer == "distill" else {},
            "train": {"batch_size": 4, "max_tokens": 64, "eval_size": 6},
            "optimizer": {"lr": 1e-3},
        }
        return load_config([base], {key.replace("__", "."): value for key, value in overrides.items()})

    return build


@pytest.fixture
def train(recipe):
    """Runs such a config in this process. Overrides are written `rl__iterations=3`."""
    return lambda trainer="rl", output="run", **overrides: rlhf.train(
        recipe(trainer, output, **overrides), trainer=trainer
    )


@pytest.fixture
def config_file(recipe, tmp_path):
    def write(trainer="rl", output="run", **overrides):
        path = tmp_path / f"{output}.yaml"
        path.write_text(dump_yaml(recipe(trainer, tmp_path / output, **overrides).model_dump(exclude_unset=True)))
        return str(path)

    return write


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, checks its exit status, and returns what it printed."""
    from model_training.cli import main

    def call(*arguments, status=0):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return call


@pytest.fixture
def real_data():
    if not os.environ.get("RLHF_TEST_DATA"):
        pytest.skip("set RLHF_TEST_DATA to the folder of public data files that docs/development.md lists")
    return Path(kit.ROOT, os.environ["RLHF_TEST_DATA"]).resolve()


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("weights were loaded")

    monkeypatch.setattr("rlhf.models.io.loading._load", refuse)


@pytest.fixture(scope="session")
def cpu():
    return torch.device("cpu")


@pytest.fixture
def gpu():
    """The simulated one, which a run then chooses."""
    with simulated_gpu() as device:
        yield device


@pytest.fixture
def cpp():
    if not library.suits_this_machine():
        pytest.skip("the C++ kernels are for Linux on x86-64 with AVX2")
    assert library.runs_on(torch.device("cpu"))


@pytest.fixture
def avx2(cpp, monkeypatch):
    monkeypatch.setattr(library, "_library", lambda: _build(False))


@pytest.fixture
def avx512(cpp, monkeypatch):
    if not library.cpu_capabilities().get("avx512_vnni"):
        pytest.skip("this CPU has no AVX-512 VNNI")
    monkeypatch.setattr(library, "_library", lambda: _build(True))


@pytest.fixture(params=["avx2", "avx512"])
def each_build(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def no_cpp(monkeypatch):
    monkeypatch.setattr(library, "_library", lambda: None)


@pytest.fixture(params=["cpp", "no_cpp"])
def either_kernels(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def no_backend(monkeypatch):
    """The CPU runs the plain operations, as a device with no backend would."""
    monkeypatch.setattr(backends, "_backend_class", lambda device: None)
    backends.backend_for.cache_clear()
    yield
    backends.backend_for.cache_clear()


@pytest.fixture(params=["cpp", "no_cpp", "no_backend"])
def each_backend(request):
    request.getfixturevalue(request.param)
