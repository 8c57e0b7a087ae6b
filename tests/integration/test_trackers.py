"""wandb, which is only ever pointed at this machine, and TensorBoard."""

import os
import shutil
from pathlib import Path

import kit
import pytest
import wandb
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from rlhf.config.schema import Tracking
from rlhf.errors import InputError
from rlhf.reporting.trackers import TensorBoard, check_trackers


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A self-hosted address as `wandb login --host` stores it, with no login yet."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    host = f"127.0.0.1:{kit.free_port()}"
    Path("WANDB_CONFIG_DIR").mkdir()
    Path("WANDB_CONFIG_DIR/settings").write_text(f"[default]\nbase_url = http://{host}\n")
    wandb.teardown()
    yield host
    wandb.teardown()


@pytest.mark.parametrize("login", [None, "netrc", "identity token"])
def test_wandb_finds_its_own_logins(server, monkeypatch, caplog, login):
    if login == "netrc":
        Path("NETRC").write_text(f"machine {server}\n  login user\n  password local-{'a' * 40}\n")
    elif login:
        Path("jwt").write_text("a.b.c")
        monkeypatch.setenv("WANDB_IDENTITY_TOKEN_FILE", str(Path("jwt").absolute()))
    check_trackers(Tracking(wandb=True))
    assert ("wandb has no login" in caplog.text) == (login is None)


def test_a_malformed_key_is_refused(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "short")
    with pytest.raises(InputError, match="Run `wandb login`"):
        check_trackers(Tracking(wandb=True))


def test_wandb_offline_holds_for_one_who_is_logged_in(server, monkeypatch, train, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\n")  # what `wandb offline` writes
    Path("run/wandb").mkdir(parents=True)
    Path("run/wandb/debug.log").write_text("mine")
    train("sft", train__max_steps=1, tracking__wandb=True)
    assert [path.name[:11] for path in Path("run/wandb").glob("*run-*")] == ["offline-run"]
    assert "logs offline" not in caplog.text and Path("run/wandb/debug.log").read_text() == "mine"


def points(folder, tag):
    """As both of TensorBoard's Python readers see them."""
    events = event_accumulator.EventAccumulator(folder).Reload().Scalars(tag)
    tensors = plugin_event_accumulator.EventAccumulator(folder).Reload().Tensors(tag)
    assert [event.step for event in tensors] == [event.step for event in events]
    return [(event.step, event.value) for event in events]


def test_tensorboard_repeats_no_step_after_a_resume(train):
    options = {"tracking__tensorboard": True, "train__checkpoint_every": 1, "train__max_steps": 3}
    train("sft", **options)
    shutil.rmtree("run/checkpoints/000003")
    train("sft", **options, train__resume=True)
    assert [step for step, _ in points("run/tensorboard", "train/loss")] == [1, 2, 3]


def test_tensorboard_forgets_what_a_rollback_undid():
    board = TensorBoard(Path("board"))
    for value, step in enumerate([0, 1, 2, 3, 2]):
        board.record(step, {"loss": value}, [])
    board.close(failed=False)
    assert points("board", "loss") == [(0, 0), (1, 1), (2, 4)]
