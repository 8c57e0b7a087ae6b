import inspect
import json
import re
import shutil
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import kit
import pandas
import pytest
import transformers

import rlhf
from rlhf.backends import backend_for
from rlhf.config import load_config
from rlhf.config.overrides import parse_flags
from rlhf.config.schema import Model
from rlhf.config.unused import unused_keys
from rlhf.data import corpus
from rlhf.errors import InputError
from rlhf.jobs.preflight.early_checks import Given, check_early
from rlhf.jobs.preflight.machine import check_disk
from rlhf.jobs.run import checked_job
from rlhf.models.weights.precision import Precision
from rlhf.reporting.run_folder import RunFolder
from rlhf.training import costs
from rlhf.training.engines.deepspeed_settings import DeepSpeedSettings
from rlhf.training.model_size import Size


def test_a_missing_column_exits_2_with_one_line(config_file):
    path = Path(config_file(rewards=[kit.reward("needs_answer")]))
    path.write_text(path.read_text().replace("  max_tokens: 64\n", ""))  # idle in this run, which draws a warning
    printed = kit.run([sys.executable, "trainer_rl.py", "--configs", path], 2)
    assert printed.startswith("error: The reward `needs_answer` needs `answer`") and printed.count("\n") == 1


def test_problems_come_together_before_any_weights(cli, config_file, no_weights, monkeypatch):
    """Those that need no PyTorch come first."""
    monkeypatch.setattr("rlhf.reporting.hub.get_token", lambda: None)
    Path("file").touch()
    later = {"sampling__max_new_tokens": 500, "train__batch_size": 9, "hub__repo": "me/it", "model__weights": "half"}
    path = config_file(rewards=[kit.reward("needs_answer"), kit.reward("nothing")], **later)
    printed = cli("rl", "--configs", path, "--output_dir", "file/run", status=2)
    causes = ["3 problems", "`answer`", "no `nothing`", "cannot be written"]
    assert [cause for cause in causes if cause not in printed] == []
    printed = cli("rl", "--configs", config_file(**later), status=2)
    causes = ["4 problems", "128 positions", "above `rl.rollouts`", "no Hub login", "needs bf16 or fp16"]
    assert [cause for cause in causes if cause not in printed] == []


def test_a_config_is_checked_with_no_machine_learning_library():
    script = (
        "import sys, rlhf; from model_training.cli import main; s = main(['rl', '--rl.epoch', '1']); assert 'torch' "
        "not in sys.modules; sys.exit(s)"
    )
    assert (
        kit.run([sys.executable, "-c", script], 2)
        == "error: --rl.epoch: unknown key `rl.epoch`. Did you mean `rl.epochs`?\n"
    )


COMMAND = "from model_training.cli import main; sys.exit(main(['rl', '--configs', sys.argv[1]]))"
LIBRARY = "import rlhf\ntry: rlhf.train(sys.argv[1])\nexcept rlhf.InputError as error: print(error); sys.exit(2)"


@pytest.mark.parametrize(
    ("start", "variables"),
    [(COMMAND, {}), (COMMAND, {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2}), (LIBRARY, {})],
    ids=["command", "rank", "library"],
)
def test_missing_files_and_wrong_signatures_are_refused_before_pytorch(config_file, start, variables):
    Path("own.py").write_text("def score(outputs, answer): ...\ndef loss(): ...")
    rewards = [{"function": "own.py:score"}, {"function": "absent.py:score"}, {"model": "./judge"}]
    path = config_file(rewards=rewards, model__name="./absent", rl__loss="own.py:loss", rl__ptx__datasets=["a.txt"])
    heavy = "import atexit, sys; atexit.register(lambda: print({'torch', 'transformers'} & set(sys.modules)))\n"
    printed = kit.run([sys.executable, "-c", heavy + start, path], 2, cwd=Path.cwd(), **variables)
    causes = ["needs `answer`", "no file", "`./judge` was not", "`./absent` was not", "must take", "a.txt: no such"]
    assert [cause for cause in causes if cause not in printed] == [] and printed.endswith("\nset()\n")


@pytest.mark.parametrize(("rank", "local_rank", "imported"), [(0, 0, "ab"), (2, 0, "b"), (1, 1, "")])
def test_which_ranks_import_a_reward_before_they_join(recipe, monkeypatch, rank, local_rank, imported):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    for name in "ab":
        Path(f"{name}.py").write_text(f"open('{name}.seen', 'w').close()\ndef score(outputs): ...")
    rewards = [{"function": "a.py:score", "run_on": "main"}, {"function": "b.py:score"}]
    check_early("rl", recipe(rewards=rewards), Given())
    assert "".join(sorted(path.stem for path in Path().glob("*.seen"))) == imported


def test_a_run_reads_its_data_once_even_with_no_cache(cli, config_file, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_GB", "0")
    monkeypatch.setattr(corpus, "as_records", spy := Mock(wraps=corpus.as_records))
    cli("check", "rl", "--configs", config_file())
    assert spy.call_count == 1


def test_the_keys_that_it_names_leave_the_weights_alone(recipe, train):
    grpo = {"rl.algorithm": "grpo"}
    idle = {"rl.gamma": 0.5, "rl.lam": 0.5, "rl.value_coef": 3, "rl.whiten_advantages": False, "rl.kl_horizon": 9}
    idle |= {"optimizer.head_lr": 1, "optimizer.momentum": 0.5, "optimizer.final_lr_ratio": 0.5, "train.epochs": 3}
    assert set(idle) <= set(unused_keys(recipe(**grpo | idle), "rl"))
    train(output="plain", **grpo)
    train(**grpo | idle)
    assert kit.largest_gap("plain", "run") == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__name": "./nowhere"}, "`./nowhere` was not found"),
        (
            {"model__name": None, "datasets": [], "rewards": []},
            "No reward is set(.|\n)*No model is set(.|\n)*No data is set",
        ),
        ({"model__tokenizer": "EleutherAI/pythia-14m"}, "do not belong together"),
        ({"model__chat_format": "template"}, "has no chat template"),
        ({"datasets__0__path": "missing.jsonl"}, "no such file"),
        ({"datasets__0__use": "eval"}, "No data is left"),
        ({"rewards": [kit.reward("troubled", args={"trouble": "nan"})]}, "returned nan.*trial call"),
        ({"rl__critic": "EleutherAI/pythia-14m"}, "another vocabulary"),
        ({"train__deepspeed": "absent.json"}, "absent.json does not exist"),
    ],
)
def test_wrong_input_is_refused_with_nothing_written(train, no_weights, overrides, message):
    with pytest.raises(InputError, match=message):
        train(**overrides)
    assert not Path("run").exists()


def test_exporting_the_best_needs_held_out_data(train, no_weights):
    with pytest.raises(InputError, match="no data is held out"):
        train("sft", train__export="best", datasets__0__val_split=0)


def test_check_trains_nothing(cli, config_file, no_weights):
    printed = cli("check", "rl", "--configs", config_file())
    assert "Estimated memory per rank" in printed and "All checks passed" in printed
    assert not Path("run").exists()


def test_too_little_disk(train, no_weights, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match="free some space"):
        train()


def test_either_critic_counts_on_the_disk(recipe, tiny, no_weights, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(300_000))
    checked_job("rl", recipe(model__lora={}, rl__algorithm="reinforce_pp"))
    for critic in (None, tiny(labels=1)):
        with pytest.raises(InputError, match="free some space"):
            checked_job("rl", recipe(model__lora={}, rl__critic=critic))


def test_the_settings_that_the_disk_check_names_do_need_less(monkeypatch):
    config = load_config(["defaults_rlhf", "pythia_rlhf", "pythia_df"])
    shape = {"hidden_size": 5120, "intermediate_size": 20480, "num_hidden_layers": 36, "num_attention_heads": 40}
    size = Size.of(transformers.GPTNeoXConfig(**shape, vocab_size=50288), config.model)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(200 << 30))
    with pytest.raises(InputError, match=r"need 573\.\d+ GiB") as refusal:
        check_disk(config, size, config.rl.iterations)
    flags = re.findall(r"With (--.*?) it is", str(refusal.value))[-1].split()
    check_disk(load_config(["defaults_rlhf", "pythia_rlhf", "pythia_df"], parse_flags(flags)), size, 100)


def test_overwrite_replaces_only_the_runs_own_files_and_never_its_input(train, trained):
    trained()
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="which it also reads"):
        train(overwrite=True, model__name="run/model")
    with RunFolder("run").locked(), pytest.raises(InputError, match="Another run is writing"):
        train(overwrite=True)
    assert len(train(overwrite=True, rl__iterations=1).metrics) == 2
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.fixture
def deepspeed_file(monkeypatch):
    def write(**values):
        Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": "2", "cpu_offload": "true"}} | values))
        for name, value in {
            "ACCELERATE_USE_DEEPSPEED": "true",
            "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json",
            "LOCAL_RANK": "0",
        }.items():
            monkeypatch.setenv(name, value)

    return write


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train_batch_size": 20}, "`train_batch_size` is 20, but `train.batch_size` is 40"),
        (
            {"train_micro_batch_size_per_gpu": "5", "gradient_accumulation_steps": 2},
            "2 ranks` is 20, but `train.batch_size` is 40",
        ),
        ({"gradient_accumulation_steps": 32}, "32 x 2, which must divide the batch, but `train.batch_size` is 40"),
        ({"train_micro_batch_size_per_gpu": 0}, "0 x 2, which must divide"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "is 0.5, but `optimizer.lr` is 0.001"),
        ({"zero_optimization": {"stage": 0}}, "Use 1, 2 or 3"),
        ({"zero_optimization": {"stage": 2, "overlap": True}}, "`zero_optimization.overlap`: Extra inputs"),
    ],
)
def test_a_conflict_with_the_deepspeed_file_shows_both_values(recipe, deepspeed_file, values, message):
    kit.need_deepspeed()
    deepspeed_file(**values)
    config = recipe("sft", train__batch_size=40)
    settings, two_ranks = DeepSpeedSettings.find(config), SimpleNamespace(size=2, backend=backend_for())
    with pytest.raises(InputError, match=message):
        settings.check(settings.fill_in(config, two_ranks), two_ranks)
        settings.check_keys()


def test_the_deepspeed_file_fills_in_what_the_config_leaves_open(recipe, deepspeed_file, caplog):
    kit.need_deepspeed()
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": "8", "total_num_steps": "auto"}}
    deepspeed_file(gradient_clipping="0.5", train_batch_size="auto", scheduler=scheduler, fp16={"enabled": "true"})
    job = checked_job("sft", recipe("sft", model__precision="auto"))
    optimizer = job.config.optimizer
    assert (optimizer.max_grad_norm, optimizer.schedule, optimizer.warmup_steps, optimizer.lr) == (
        0.5,
        "linear",
        8,
        1e-3,
    )
    assert (job.setup.sharding, job.setup.offloads_optimizer) == (2, True)
    assert "cannot run on a CPU" in caplog.text


def test_cpu_offload_with_no_compiler_says_so_and_plain_runs_need_none(train, deepspeed_file, monkeypatch):
    kit.need_deepspeed()
    monkeypatch.setenv("PATH", "/nowhere")
    assert train(output="plain").metrics
    deepspeed_file()
    with pytest.raises(InputError, match=r"c\+\+ is not on the PATH"):
        train()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("USE_FSDP", "true", "FSDP of version 1"), ("MIXED_PRECISION", "bf16", "switches on bf16")],
)
def test_the_launcher_is_never_overruled_silently(train, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"ACCELERATE_{variable}", value)
    with pytest.raises(InputError, match=message):
        train()


@pytest.mark.parametrize(("extra", "limit"), [([], 80e9), (["gpu_40gb"], 40e9)])
def test_the_12b_job_is_estimated_to_fit(extra, limit):
    config = load_config(["defaults_rlhf", {"memory": {"offload_rewards": False}}, "pythia_rlhf", *extra])
    shape = {
        "hidden_size": 5120,
        "num_hidden_layers": 36,
        "num_attention_heads": 40,
        "intermediate_size": 20480,
        "vocab_size": 50288,
    }
    size = Size.of(transformers.GPTNeoXConfig(**shape), Model())
    setup = costs.Setup(6, True, Precision("fp16", True), sharding=2, offloads_optimizer=True)
    estimate = costs.estimate_memory(config, size, setup, 2032, samples=True, frozen=[2 * 1.31e9])
    assert size.total == pytest.approx(11.84e9, rel=0.001)
    assert 24e9 < estimate.device_peak < limit


@pytest.mark.long
@pytest.mark.parametrize("model", ["70m", "160m"])
@pytest.mark.parametrize("trainer", ["rl", "sft"])
def test_the_memory_estimate_is_within_a_quarter_of_the_peak(real_data, tmp_path, trainer, model):
    script = (
        "import resource, sys; from model_training.cli import main; main(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    flags = [
        "--model.name",
        f"EleutherAI/pythia-{model}",
        "--datasets.0.path",
        real_data / "oasst_100_trees.jsonl",
        "--train.max_steps",
        2,
    ]
    printed = kit.run(
        [sys.executable, "-c", script, trainer, "--configs", "oasst_export", "small", *flags], cwd=tmp_path
    )
    estimated, measured = float(printed.split("per rank: ")[1].split()[0]), int(printed.split()[-1]) / 2**20
    print(f"{trainer} {model}: estimated {estimated} GiB, measured {measured:.2f}")
    assert estimated == pytest.approx(measured, rel=0.25)


def test_the_public_names_are_pinned():
    assert rlhf.__all__ == ["Event", "InputError", "Result", "RunError", "train"]
    assert list(inspect.signature(rlhf.train).parameters) == [
        "configs",
        "trainer",
        "overrides",
        "config_dir",
        "prompts",
        "eval_prompts",
        "rewards",
        "metric_fn",
        *("model", "tokenizer", "callbacks", "tools", "environment", "agent", "peft_config"),
    ]


def test_train_takes_prompts_and_functions_from_memory(recipe):
    seen = []
    result = rlhf.train(
        recipe(),
        prompts=[{"prompt": "a", "extra": (1, 2)}, {"prompt": "b", "extra": None}],
        eval_prompts=pandas.DataFrame({"prompt": ["a"], "extra": [3]}),
        rewards=[
            lambda prompts, extra: seen.extend(zip(prompts, extra, strict=True)) or [1] * len(extra),
            {"function": lambda outputs: [1] * len(outputs), "weight": 2},
        ],
        metric_fn=lambda extra: {"extra": extra},
    )
    assert set(seen) == {("a", (1, 2)), ("b", None), ("a", 3)}
    assert (result.metrics[-1]["reward/mean"], result.metrics[-1]["metrics/extra"]) == (3, 3)
    assert result.model.generate(**result.tokenizer("a", return_tensors="pt"), max_new_tokens=1).shape == (1, 2)


def test_leaving_a_chat_template_out_is_said(recipe, tiny, caplog):
    shutil.copytree(tiny(), "instruct")
    Path("instruct/chat_template.jinja").write_text("{% for m in messages %}<{{ m['content'] }}>{% endfor %}")
    checked_job("rl", recipe(model__name="instruct"))
    checked_job("rl", recipe(model__chat_format="plain"))
    assert "leaves out" not in caplog.text
    checked_job("rl", recipe(model__name="instruct", model__chat_format="plain"))
    assert "leaves out the chat template of instruct" in caplog.text
