"""A full disk, too many open files, an editor and a signal lose nothing, in any command that writes."""

import errno
import json
import os
import pydoc
import random
import re
import shutil
import signal
import sys
import time
from contextlib import chdir
from pathlib import Path

import kit
import pytest
from failing_disk import FailingDisk

import rlhf
from model_training.cli import main
from rlhf.config.catalog import Catalog
from rlhf.errors import InputError, RunError
from rlhf.jobs.outputs.output_folder import filling
from rlhf.jobs.outputs.resumable_output import resumable_output
from rlhf.json_lines import read_lines
from rlhf.models.io.checkpoint import Checkpoint, checkpoints_in
from rlhf.training.checkpoints import writer
from rlhf.training.loop import Loop

OFTEN = {"rl__epochs": 1, "train__checkpoint_every": 1, "train__eval_every": 1, "train__eval_size": 2}
ADVICE = {errno.ENOSPC: "Free some disk space", errno.EMFILE: "ulimit -n"}


def scenario(name, config_file, tiny):
    """The command that makes the earlier results, the one that fails, and where it writes."""
    config = ["--configs", config_file(**OFTEN), "--output_dir", "work/run"]
    Path("space.yaml").write_text("optimizer.lr: {low: 1e-4, high: 1e-2, log: true}")
    sweep = ["sweep", "rl", *config, "--space", "space.yaml", "--rl.iterations", 1, "--trials"]
    generate = ["generate", tiny(), *config, "--samples", 4, "--keep-best", 2, "--sampling.stop", "e", "--prompts", 6]
    return {
        "run": (None, ["rl", *config]),
        "resume": (["rl", *config], ["rl", *config, "--train.resume", "true", "--rl.iterations", 3]),
        "overwrite": (["rl", *config], ["rl", *config, "--overwrite", "true", "--seed", 1, "--rl.iterations", 1]),
        "sweep": ([*sweep, 1], [*sweep, 2]),
        "export": (["rl", *config], ["export", "work/run", "--output", "work/out"]),
        "generate": (None, [*generate, "--memory.decode_rows", 2, "--output", "work/out.jsonl"]),
    }[name]


def results():
    """Every model, and every log without what depends on the clock."""
    found = {path: path.read_bytes() for path in Path("work").rglob("model.safetensors") if "." not in path.parent.name}
    for path in Path("work").rglob("*.jsonl"):
        rows = read_lines(path)
        if path.name == "sweep.jsonl":
            found[path] = [row["values"] for row in rows if row.get("values")]
        else:
            found[path] = [{k: v for k, v in row.items() if not k.startswith(("time/", "throughput/"))} for row in rows]
    return found


def file_names():
    """Without checkpoints, of which a failure and a resume may keep more."""
    return {path for path in Path("work").rglob("*") if not re.search(r"checkpoints/\d+(/|$)", str(path))}


SCENARIOS = ["run", "resume", "overwrite", "sweep", "export", "generate"]


@pytest.mark.parametrize(
    ("name", "code", "samples"),
    [
        *((name, errno.ENOSPC, 3) for name in SCENARIOS),
        *((name, errno.EMFILE, 3) for name in ("resume", "export", "generate")),
        *kit.long(*((name, code, 60) for name in SCENARIOS for code in ADVICE)),
    ],
)
def test_a_failure_at_any_operation_is_told_loses_nothing_and_the_command_then_finishes(
    name, code, samples, config_file, tiny, cli, capsys
):
    earlier, command = scenario(name, config_file, tiny)
    Path("work").mkdir()
    if earlier:
        cli(*earlier)
    before = results()
    shutil.copytree("work", "start")
    with FailingDisk("work", code).installed() as calm:
        cli(*command)
    expected, names, seeds, stops = results(), file_names(), random.Random(f"{name} {code}"), 0
    for first in seeds.sample(range(1, calm.operations + 1), min(samples, calm.operations)):
        shutil.rmtree("work")
        shutil.copytree("start", "work")
        capsys.readouterr()
        with FailingDisk("work", code, first, seeds.choice([1, sys.maxsize])).installed() as disk:
            status = main(list(map(str, command)))
        printed = capsys.readouterr().err
        case = f"from operation {first}, {disk.failures} times: {printed}"
        assert disk.failures and status in (0, 1) and "Traceback" not in printed, case
        if status:
            (message,) = re.findall(r"(?m)^error: .*", printed)
            assert os.strerror(code) in message and ADVICE[code] in message, case
            assert not re.search("damaged|no run wrote|not found|no sweep wrote", printed), case
            for path in (path for path in before if path.suffix == ".safetensors"):
                if not path.exists():  # the disk refused both renames, and the next run undoes the first
                    path = path.parent.with_suffix(".previous") / path.name
                assert path.read_bytes() in (*before.values(), *expected.values()), case
            for path in (path for folder in Path("work").rglob("checkpoints") for path in checkpoints_in(folder)):
                Checkpoint.open(path).verify()
            assert all(path.read_bytes()[-1:] in b"\n" for path in Path("work").rglob("*.jsonl")), case
            cli(*command)
            stops += 1
            assert file_names() == names, case
        assert results() == expected, case
    assert stops


def test_a_save_that_fails_in_the_background_is_told_at_the_next_step_and_made_up_for(train, monkeypatch):
    write_file, step, failures = writer.write_file, Loop._train_round, [OSError(errno.ENOSPC, "No space left")] * 2

    def fail_twice(*arguments):
        if failures:
            raise failures.pop()
        return write_file(*arguments)

    options = {"train": {"max_steps": 8, "checkpoint_every": 4, "eval_every": 0, "batch_size": 2}}
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"000004 could not be written.*kept at step 4"):
        patch.setattr(writer, "WORTH_A_THREAD", 0)
        patch.setattr(writer, "write_file", fail_twice)
        # A step takes longer than the failing save, as it does for a real model.
        patch.setattr(
            Loop, "_train_round", lambda loop: (time.sleep(0.1), loop.snapshots._writer.finish_within(60), step(loop))
        )
        train("sft", **options)
    assert os.listdir("run/checkpoints") == ["000004"] and not failures
    train("sft", **options)
    train("sft", "calm", **options)
    assert kit.largest_gap("run", "calm") == 0 and kit.untimed("run") == kit.untimed("calm")


def test_a_log_that_only_rank_0_cannot_write_stops_both_ranks_with_a_save(recipe, fork_ranks):
    job = "sft", recipe("sft", train__max_steps=6).model_dump(exclude_unset=True), False
    for rank in fork_ranks("train_with_a_log_that_fills_up", job):
        rank.finish()
    for rank in range(2):
        (outcome,) = json.loads(Path(f"outcomes-{rank}.json").read_text())
        assert re.search("logs in .* could not be written.*Free some disk space.*kept at step 2", outcome)
    assert [row["step"] for row in read_lines(Path("run/metrics.jsonl"))] == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the open files")
def test_files_that_a_reward_leaks_are_named_and_the_run_is_still_saved(config_file, fork):
    Path("leak.py").write_text(
        "import os, resource\n"
        "def score(outputs, trainer_state):\n"
        "    if trainer_state.global_step:\n"
        "        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))\n"
        "        [os.open(__file__, os.O_RDONLY) for _ in range(200)]\n"
        "    return list(map(len, outputs))\n"
    )
    printed = fork("command", "rl", "--configs", config_file(rewards=[{"function": "leak.py:score"}])).finish(1)
    assert re.search(r"Too many open files.*ulimit -n.* of the open files are .*leak\.py.*kept at iteration 1", printed)
    Checkpoint.open(Path("run/checkpoints/000001")).verify()


def fail_at(iteration):
    return lambda event: 1 / (event.iteration != iteration)


def test_no_preset_overwrites_and_an_overwritten_model_stays_until_the_new_one_is_complete(trained, recipe):
    assert not [name for name, layer in Catalog().all().items() if layer.values.get("overwrite")]
    earlier = (trained() / "model/model.safetensors").read_bytes()
    with pytest.raises(RunError):
        rlhf.train(recipe(overwrite=True, seed=1), callbacks=fail_at(0))
    assert Path("run/model/model.safetensors").read_bytes() == earlier
    rlhf.train(recipe(seed=1, train__resume=True))
    assert Path("run/model/model.safetensors").read_bytes() != earlier and not Path("run/.unfinished").exists()


def test_only_the_very_same_command_goes_on_without_being_told(recipe, caplog):
    Path("r.py").write_text(code := "def score(outputs):\n    return [len(text) for text in outputs]\n")
    own = {"rewards": [{"function": "r.py:score"}]}
    with pytest.raises(RunError):
        rlhf.train(recipe(**own), callbacks=fail_at(1))
    shutil.copytree("run", "unfinished")
    with pytest.raises(InputError, match="holds an earlier run"):
        rlhf.train(recipe(**own, optimizer__lr="auto"))
    assert len(rlhf.train(recipe(**own)).metrics) == 3 and "Resumed from" in caplog.text
    shutil.rmtree("run")
    shutil.move("unfinished", "run")
    Path("r.py").write_text(code.replace("len", "-len"))
    with pytest.raises(InputError, match="holds an earlier run"):
        rlhf.train(recipe(**own))


def test_a_run_that_stopped_early_and_failed_to_export_only_exports(recipe, trained, monkeypatch):
    trained()
    config = recipe(rl__iterations=4, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="model could not be written"):
        patch.setattr("rlhf.jobs.run.model_card", lambda *_: open("/no/such/file"))  # noqa: SIM115
        rlhf.train(config, callbacks=lambda event: event.iteration == 1 and event.stop())
    assert rlhf.train(recipe(rl__iterations=4)).metrics[-1]["iteration"] == 1
    assert "stopped at iteration 1" in Path("run/model/README.md").read_text()


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.rstrip(b"\n"),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n",
        lambda data: data + data[:30],
    ],
    ids=["no last newline", "CRLF", "Notepad", "half a line"],
)
def test_logs_that_an_editor_saved_or_a_kill_cut_resume_as_clean_ones(trained, train, save):
    trained(output="calm", rl__iterations=3, **OFTEN)
    for path in trained(**OFTEN).glob("*.jsonl"):
        path.write_bytes(save(path.read_bytes()))
    resumed = train(rl__iterations=3, train__resume=True, **OFTEN).metrics
    assert [row["iteration"] for row in resumed] == [0, 1, 2, 3]
    for name in ("samples.jsonl", "rollouts.jsonl"):
        assert read_lines(Path("run", name)) == read_lines(Path("calm", name))
    assert Path("run/model/README.md").read_text() == Path("calm/model/README.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("}\n", "}", "line 1"), ('"step": 4', '"step": "4"', "row 2: `step`"), ('"step": 4, ', "", "row 2: `step`")],
)
def test_a_broken_line_in_a_log_is_named_before_training(trained, train, cli, old, new, named):
    path = trained() / "metrics.jsonl"
    path.write_text(path.read_text().replace(old, new, 1))
    assert f"metrics.jsonl, {named}" in cli("report", "run", status=2)
    with pytest.raises(InputError, match=f"metrics.jsonl, {named}"):
        train(rl__iterations=3, train__resume=True)
    assert os.listdir("run/checkpoints") == ["000002"]


@pytest.mark.parametrize("moment", ["os.chdir(BOX)", ""], ids=["at import", "in a call"])
def test_code_that_changes_the_working_directory_moves_nothing(recipe, tiny, cli, tmp_path, moment):
    Path("box").mkdir()
    shutil.copytree(tiny(), "base")
    shutil.copy(recipe().datasets[0].path, "data.jsonl")
    Path("r.py").write_text(
        f"import os\nBOX = os.path.abspath('box')\n{moment}\n"
        "def score(outputs):\n    os.chdir(BOX)\n    return list(map(len, outputs))\n"
    )
    Path("space.yaml").write_text("seed: [1, 2]")
    own = {"model__name": "base", "datasets__0__path": "data.jsonl", "rewards": [{"function": "r.py:score"}]}
    Path("c.yaml").write_text(json.dumps(recipe(**own, rl__iterations=1).model_dump(exclude_unset=True)))
    for command in (
        "rl --configs c.yaml",
        "generate run --prompts 2 --output out.jsonl",
        "compare base run --samples 2 --output out.json",
        "sweep rl --configs c.yaml --space space.yaml --trials 2 --output_dir sweep",
    ):
        with chdir(tmp_path):
            cli(*command.split())
    assert not os.listdir("box")
    assert all(map(os.path.exists, ["run/model", "out.jsonl", "out.json", "sweep/trial_002/model"]))
    assert "output_dir: sweep/trial_002\n" in Path("sweep/trial_002/config.yaml").read_text()
    stored = Checkpoint.open(Path("run/checkpoints/000001")).state
    assert (stored["config"]["model"]["name"], stored["directory"]) == ("base", str(tmp_path))


def terminate_at(monkeypatch, target, call=1):
    module, _, name = target.rpartition(".")
    holder, calls = pydoc.locate(module), iter(range(1, 10**6))
    real = getattr(holder, name)

    def signalling(*arguments, **options):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments, **options)

    monkeypatch.setattr(holder, name, signalling)


def test_sigterm_stops_generate_and_only_the_same_command_finishes_its_file(config_file, tiny, cli, monkeypatch):
    flags = ["generate", tiny(), "--configs", config_file(), "--memory.decode_rows", 1, "--output"]
    cli(*flags, "calm.jsonl")
    terminate_at(monkeypatch, "rlhf.jobs.commands.generate._groups", call=3)
    assert re.search(r"Stopped by SIGTERM\. .*out\.jsonl is incomplete", cli(*flags, "out.jsonl", status=1))
    assert "another model, config" in cli(*flags, "out.jsonl", "--seed", 5, status=2)
    assert "after its first 8 lines" in cli(*flags, "out.jsonl")
    assert Path("out.jsonl").read_text() == Path("calm.jsonl").read_text()
    assert "there already" in cli(*flags, "out.jsonl", status=2)


def test_sigterm_leaves_nothing_of_an_export_and_a_kill_nothing_in_its_way(trained, cli, monkeypatch):
    trained()
    terminate_at(monkeypatch, "rlhf.jobs.commands.export._card")
    assert "Stopped by SIGTERM. Nothing was exported" in cli("export", "run", "-o", "out", status=1)
    assert not Path("out").exists()
    Path("out/rlhf-export.partial/model").mkdir(parents=True)
    Path("out/model.safetensors").write_text("moved before the kill")
    cli("export", "run", "-o", "out")
    assert sorted(os.listdir("out")) == sorted(os.listdir("run/model"))


def test_a_report_that_cannot_be_written_leaves_the_earlier_one(trained, cli):
    earlier = (trained() / "report.html").read_bytes()
    with FailingDisk("run", errno.ENOSPC, first=1).installed():
        assert "Free some disk space" in cli("report", "run", status=1)
    assert Path("run/report.html").read_bytes() == earlier and not list(Path("run").glob("*partial"))


def test_a_tracker_that_fails_does_not_end_the_run(train, monkeypatch, caplog):
    monkeypatch.setattr("rlhf.reporting.trackers.TensorBoard.record", lambda *_: os.write(-1, b""))
    assert len(train(tracking__tensorboard=True).metrics) == 3 and caplog.text.count("TensorBoard failed") == 1


@pytest.mark.parametrize("moment", ["trial_002/checkpoints/000001", "trial_001/model"], ids=["in a trial", "between"])
def test_an_outage_stops_a_sweep_and_the_same_command_goes_on(config_file, cli, monkeypatch, moment):
    Path("r.py").write_text(
        "import os\ndef score(outputs):\n"
        "    assert not os.path.exists(os.environ.get('DOWN_AFTER', '')), 'the grader is down'\n"
        "    return list(map(len, outputs))\n"
    )
    Path("space.yaml").write_text("optimizer.lr: {low: 1e-4, high: 1e-2, log: true}")
    config = config_file(output="sweep", rewards=[{"function": "r.py:score"}], **OFTEN)
    command = ["sweep", "rl", "--configs", config, "--space", "space.yaml", "--trials", 3]
    monkeypatch.setenv("DOWN_AFTER", f"sweep/{moment}")
    for _ in range(2):
        assert re.search("the grader is down.*Run the same command again", cli(*command, status=1))
    monkeypatch.delenv("DOWN_AFTER")
    with open("sweep/sweep.jsonl", "a") as journal:
        journal.write('{"op_code": 4, "wor')
    printed = cli(*command)
    assert "failed" not in printed and ("Resumed from" in printed) == ("checkpoints" in moment)
    assert len(list(Path("sweep").glob("trial_*/model"))) == 3


def test_a_signal_in_a_trials_last_step_stops_the_sweep(config_file, cli, monkeypatch):
    Path("space.yaml").write_text("seed: [1, 2]")
    terminate_at(monkeypatch, "rlhf.training.engines.base.Engine.step")
    config = config_file("sft", "sweep", train__max_steps=1)
    assert "Stopped by SIGTERM" in cli("sweep", "sft", "--configs", config, "--space", "space.yaml", status=1)
    assert [path.name for path in Path("sweep").glob("trial_*")] == ["trial_001"]


def test_a_reward_that_sleeps_on_its_own_thread_still_leaves_a_save(train):
    trouble = kit.reward("troubled", timeout=1, args={"trouble": "hang", "on_call": 5})
    with pytest.raises(RunError, match=r"passed its time limit.*kept at iteration [12]"):
        train(rewards=[trouble], rl__staleness=1, rl__iterations=4)
    assert checkpoints_in(Path("run/checkpoints"))


def test_a_trial_that_always_stops_the_sweep_can_be_given_up(config_file, cli):
    Path("r.py").write_text(
        "def score(outputs, n, trainer_state):\n    return [1 / (n - trainer_state.global_step)] * len(outputs)"
    )
    Path("space.yaml").write_text("rewards.0.args.n: [4]")
    config = config_file(output="sweep", rewards=[{"function": "r.py:score", "args": {"n": 4}}])
    command = ["sweep", "rl", "--configs", config, "--space", "space.yaml", "--trials", 1]
    assert re.search(r"delete \S*trial_001 to give it up", cli(*command, status=1))
    shutil.rmtree("sweep/trial_001")
    assert "No trial finished" in cli(*command, status=1) and not Path("sweep/trial_001").exists()


def test_a_sweep_of_an_earlier_release_goes_on_with_that_releases_defaults(config_file, cli):
    Path("space.yaml").write_text("seed: [1, 2]")
    command = ["sweep", "rl", "--configs", config_file(output="sweep", rl__iterations=1), "--space", "space.yaml"]
    cli(*command, "--trials", 1)
    journal = Path("sweep/sweep.jsonl")
    text = journal.read_text().replace(f'"version": "{rlhf.__version__}"', '"other": 0')
    for key, then in {"lam": "0.95", "scale_reward": r"\"none\""}.items():
        text = text.replace(rf"\"{key}\": \"auto\"", rf"\"{key}\": {then}")
    journal.write_text(text.replace(r"\"max_environments\": 4096, ", ""))
    assert "another config" in cli(*command, "--trials", 2, "--rl.lam", 0.5, status=2)
    cli(*command, "--trials", 2)
    stored = Path("sweep/trial_002/config.yaml").read_text()
    assert "lam: 0.95" in stored and "scale_reward: none" in stored


def test_two_commands_never_write_to_one_output(trained):
    with resumable_output(path := Path("out.jsonl").absolute(), "digest") as first:
        first.append([{"group": 0}])
        with pytest.raises(InputError, match="Another command is writing"), resumable_output(path, "digest"):
            pass
    assert read_lines(path) == [{"group": 0}] and os.listdir() == ["out.jsonl"]
    finished = shutil.copytree(trained() / "model", "out")  # by an export that ended while this one was starting
    with pytest.raises(RunError, match="Something else has written"), filling(Path(finished)):
        pass
    assert sorted(os.listdir("out")) == sorted(os.listdir("run/model"))
