"""No command changes a file that no run wrote, or that the run reads."""

import json
import os
import random
import shutil
from pathlib import Path

import kit
import pytest

import rlhf
from model_training.cli import main
from rlhf.errors import InputError, RunError
from rlhf.reporting.run_folder import RunFolder
from rlhf.training.checkpoints.store import Checkpoints

FIXTURE = kit.ROOT / "tests/fixtures/format_1"
IN_THE_WAY = [
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "report.html",
    "rlhf_files.json",
    ".lock",
    "model",
    "model/README.md",
    "model/notes.txt",
    "model/chat_template.jinja",
    "model/sft/config.json",
    "checkpoints",
    "checkpoints/000002/notes.txt",
    "checkpoints/000002/tensors-0007.safetensors",
    "checkpoints/000009/state.json",
    "tensorboard",
]
BESIDE = [
    "notes.txt",
    "error.txt",
    "config.partial",
    "rlhf_files.partial",
    "model.partial",
    "model.partial/config.json",
    "model.previous/config.json",
    "model.removing/config.json",
    "checkpoints/partial/state.json",
    "checkpoints/removing/a",
    "checkpoints/000002.previous/state.json",
    "checkpoints/000002.abandoned/state.json",
    "checkpoints/000001.removing/a",
    "checkpoints/000001-best/state.json",
    "checkpoints/500/state.json",
    "checkpoints/checkpoint-500/weights.pt",
    "tensorboard/exp/events",
    "tensorboard/events.out.tfevents.1.host.1.0",
]
SMALL = {
    "rl__epochs": 1,
    "train__eval_every": 1,
    "train__checkpoint_every": 1,
    "train__keep_checkpoints": 1,
    "train__keep_best": False,
}


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhf.reporting.charts.charts", lambda runs: [])
        rlhf.train(recipe(output=folder, **SMALL | {"train__keep_checkpoints": 2, "tracking__tensorboard": True}))
    return folder


@pytest.fixture
def run(finished):
    return Path(shutil.copytree(finished, "run"))


def lay(path, link=False):
    """Puts a user's file, or a link to one, in the place of whatever is there."""
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    file = Path(f"elsewhere-{path.name}").absolute() if link else path
    file.write_text(f'{{"mine": "{path.name}"}}\n')
    if link:
        path.symlink_to(file)
    return path


def state_of(paths):
    return {path: (path.is_symlink(), path.read_bytes()) for path in paths if path.is_file()}


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 30))])
def test_no_command_changes_foreign_files(seed, finished, config_file, monkeypatch, capsys):
    seeds, folder = random.Random(seed), Path("run")
    if seed % 3:
        shutil.copytree(finished, folder)
    if seed % 3 == 2:
        (folder / "rlhf_files.json").unlink()  # known by content alone
    blocked = seed % 2
    names = seeds.sample(BESIDE, 12) + seeds.sample(IN_THE_WAY, 3 * blocked)
    names = [name for name in names if not any(name.startswith(f"{other}/") for other in names)]
    before = state_of([lay(folder / name, link=seeds.random() < 0.25) for name in names])
    config = ["--configs", config_file(**SMALL, tracking__tensorboard=True)]
    commands = [
        ["rl", *config, "--overwrite", "true"],
        ["rl", *config, "--train.resume", "true", "--rl.iterations", "3"],
        ["rl", *config, "--overwrite", "true", "--train.resume", "run/checkpoints/000001"],
        ["rl", *config],
        ["rl", *config, "--rl.nonsense", "1"],
        ["report", "run"],
        ["report", "run", "--output", str(seeds.choice(list(before)))],
    ]
    monkeypatch.setenv("LOCAL_RANK", "0")  # as under a launcher, which brings error.txt
    for command in seeds.sample(commands, len(commands)):
        status = main(command)
        assert state_of(before) == before, command
        assert status in (0, 2), capsys.readouterr().err
        if command is commands[0] and not blocked:
            assert status == 0, capsys.readouterr().err


@pytest.mark.parametrize("name", IN_THE_WAY)
def test_a_file_in_the_way_is_named_before_weights_load(run, train, no_weights, name):
    path = lay(run / name)
    before = state_of(run.rglob("*"))
    with pytest.raises(InputError, match=f"no run wrote.*{path}"):
        train(overwrite=True)
    assert state_of(run.rglob("*")) == before


def test_a_folder_that_no_run_wrote_is_not_called_a_run(train, no_weights):
    lay(Path("run/config.yaml")), lay(Path("run/model/net.py"))
    with pytest.raises(InputError, match=r"run/config.yaml, \S*run/model/net.py") as refusal:
        train()
    assert "earlier run" not in str(refusal.value) and "--overwrite" not in str(refusal.value)


def test_renamed_checkpoints_are_offered_and_never_removed(run, train):
    shutil.rmtree("run/model")
    for name, new in {"000001": "keep", "000002": "000002-best"}.items():
        (run / "checkpoints" / name).rename(run / "checkpoints" / new)
    before = state_of(run.glob("checkpoints/*/*"))
    with pytest.raises(InputError, match=r"--train\.resume \S*run/checkpoints/000002-best"):
        train(train__resume=True)
    train(**SMALL, train__resume="run/checkpoints/keep")
    train(**SMALL, overwrite=True)
    assert state_of(before) == before


def test_a_run_resumes_from_a_backup_of_its_checkpoints_alone(train, caplog):
    train(rl__iterations=1)
    shutil.copytree("run/checkpoints", "restored/checkpoints")
    assert train(output="restored", train__resume=True).metrics[-1]["iteration"] == 2
    assert "Resumed from" in caplog.text


def test_a_report_from_before_the_marker_is_replaced(run, cli):
    report = run / "report.html"
    page = report.read_text()
    report.write_text(page.replace("<!-- Written by rlhf-toolkit -->", ""))
    assert report.read_text() != page and not RunFolder(run).obstacles
    cli("report", "run")
    assert "<!-- Written by rlhf-toolkit -->" in report.read_text()


def test_a_file_dropped_during_the_run_keeps_its_checkpoint(run, caplog):
    lay(run / "checkpoints/000001/notes.txt")
    before = state_of(run.glob("checkpoints/*/*"))
    Checkpoints(run / "checkpoints").prune(keep=1, keep_best=False)
    assert state_of(before) == before and "no run wrote run/checkpoints/000001/notes.txt" in caplog.text
    with pytest.raises(RunError, match=r"notes\.txt is in the way"):
        RunFolder(run).ledger.discard(run / "checkpoints/000001")


def test_checkpoints_behind_a_link_resume_and_are_not_overwritten(run, train):
    (run / "checkpoints").rename("big_disk")
    (run / "checkpoints").symlink_to(Path("big_disk").absolute())
    with pytest.raises(InputError, match="is a link"):
        train(overwrite=True)
    train(**SMALL, train__resume=True, rl__iterations=4)
    assert sorted(os.listdir("big_disk")) == ["000002", "000004"]  # the one that it started from stays


@pytest.mark.parametrize(
    ("trainer", "reads"),
    [
        ("rl", {"model__name": "run"}),
        ("rl", {"model__name": "run/model/sft"}),
        ("rl", {"model__name": "adapter"}),
        ("rl", {"model__name": "linked"}),
        ("rl", {"model__tokenizer": "run/model"}),
        ("rl", {"rl__critic": "run/model"}),
        ("rl", {"rewards": [{"model": "adapter"}]}),
        ("rl", {"rewards": [kit.reward("troubled", args={"trouble": "run/samples.jsonl"})]}),
        ("rl", {"rewards": [kit.reward("troubled", args={"trouble": [{"in": "run/samples.jsonl"}]})]}),
        ("rl", {"datasets": ["run/samples.jsonl"]}),
        ("rl", {"datasets": ["run"]}),
        ("rl", {"rl__ptx__datasets": ["run/samples.jsonl"]}),
        ("distill", {"distill__teacher": "run/model"}),
    ],
)
def test_what_a_run_reads_is_never_replaced(run, train, tiny, no_weights, trainer, reads):
    if "run/model/sft" in reads.values():
        shutil.copytree(tiny(), "run/model/sft")
    if ["run"] in reads.values():  # wrong data is refused even earlier, so only what reads as prompts may stay
        for file in {*Path("run").rglob("*.json*")} - {Path("run/samples.jsonl")}:
            file.unlink()
    Path("adapter").mkdir(), Path("linked").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "run/model"}))
    for file in Path("run/model").iterdir():
        Path("linked", file.name).symlink_to(file.absolute())
    with pytest.raises(InputError, match=r"would replace \S*run/.*, which it also reads"):
        train(trainer, overwrite=True, **reads)


def test_a_folder_of_the_first_release_is_ours(monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "fixture"))
    stranger = lay(Path("run/checkpoints/000002/notes.txt"))
    with pytest.raises(InputError, match=f"changed since: {stranger.absolute()}. Move"):
        rlhf.train("run/config.yaml", overrides={"overwrite": True})
    stranger.unlink()
    assert len(rlhf.train("run/config.yaml", overrides={"overwrite": True, "rl.iterations": 1}).metrics) == 2
    assert os.listdir("run/checkpoints") == ["000001"]


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.long)])
def test_a_kill_at_any_change_on_disk_leaves_a_folder_that_resumes(run, train, monkeypatch, stride):
    """The disk as it is before each rename or removal is what a SIGKILL there would leave."""
    moments = []

    def photographed(change):
        def call(*arguments, **options):
            if Path(arguments[0]).absolute().is_relative_to(run.absolute()):
                moments.append(shutil.copytree("run", f"moment{len(moments)}"))
            return change(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, photographed(getattr(os, name)))
        train(**SMALL, overwrite=True)
        train(**SMALL, train__resume=True, rl__iterations=3)
    assert len(moments) > 50
    assert [path for moment in moments for path in RunFolder(moment).obstacles] == []
    for moment in moments[::stride]:
        train(output=moment, **SMALL, train__resume=True, rl__iterations=3)
        assert kit.largest_gap(moment, "run") == 0 and kit.untimed(moment) == kit.untimed("run")


def test_the_report_and_the_error_replace_their_own(run, cli, monkeypatch):
    for _ in range(2):
        cli("report", "run", "run")
    lay(Path("report.html"))
    assert "report.html is there already" in cli("report", "run", "run", status=2)
    monkeypatch.setenv("LOCAL_RANK", "0")
    for key in ("first", "second"):
        cli("rl", "--output_dir", "run", f"--{key}", 1, status=2)
    assert "`second`" in Path("run/error.txt").read_text()


def test_every_file_follows_the_umask(train):
    old = os.umask(0o027)
    try:
        train("sft", train__max_steps=1)
    finally:
        os.umask(old)
    files = [*Path("run/model").iterdir(), *Path("run").glob("checkpoints/*/*")]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
