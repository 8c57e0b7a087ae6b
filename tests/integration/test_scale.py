"""FSDP2, tensor parallelism and the pipeline schedules on CPU ranks, and checkpoints written by every rank."""

import copy
import itertools
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import kit
import pytest
import torch
from ranks import settings
from vllm_servers import StandIn

from rlhf.config import load_config
from rlhf.data.order import Seeds
from rlhf.errors import InputError, RunError
from rlhf.jobs.run import checked_job, load
from rlhf.models.io.checkpoint import Checkpoint
from rlhf.training.checkpoints import writer
from rlhf.training.engines.base import Engine

long = pytest.mark.long
LORA = {"model__lora": {}, "memory__gradient_checkpointing": True}


def assert_equal_one_process(alone, runs, trainer, **overrides):
    alone("one", trainer, **overrides)
    for run in runs:
        assert kit.largest_gap("one", run) < 1e-5, run
        assert kit.untimed(run)[-1] == pytest.approx(kit.untimed("one")[-1], abs=1e-3), run


@pytest.mark.parametrize(
    ("trainer", "overrides"),
    [
        ("rl", {"length": 2}),
        ("dpo", LORA | {"length": 4}),
        *kit.long(("rl", LORA), ("rm", {"length": 4}), ("distill", {"length": 4})),
    ],
)
def test_fsdp2_and_tensor_parallelism_give_one_processs_weights(on_two_ranks, job, alone, trainer, overrides):
    printed = on_two_ranks(*(job(engine, engine, trainer, **overrides) for engine in ("fsdp2", "tensor")))
    assert "FSDP2 over 2 ranks" in printed and "tensor parallelism over 2 ranks" in printed
    assert_equal_one_process(alone, ["fsdp2", "tensor"], trainer, **overrides)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", *kit.long("llama", "mistral", "qwen2", "qwen3", "phi3")])
def test_each_family_splits(on_two_ranks, job, alone, tiny, kind):
    options = {"length": 3, "model__name": kit.stored_in(torch.float16, tiny(kind), Path(kind).absolute())}
    engines = ["tensor", "zero_bubble", "fsdp2"]
    on_two_ranks(*(job(engine, engine, "sft", **options) for engine in engines))
    assert_equal_one_process(alone, engines, "sft", **options)
    assert 0 < kit.read_lines("zero_bubble/metrics.jsonl")[-1]["time/bubble_share"] < 1


def test_zero_bubble_gives_one_processs_weights_without_the_kernels(on_two_ranks, job, train, tiny, no_cpp):
    options = {"model__name": tiny("gpt2")}
    on_two_ranks(job("split", "zero_bubble", "sft", **options), program="train_without_the_kernels")
    train("sft", "one", **settings("sft", **options))
    assert kit.largest_gap("one", "split") < 1e-5


@long
def test_a_family_off_the_fast_path_and_an_adapter_export_under_fsdp2(on_two_ranks, job, alone, tiny):
    plain, adapter = {"model__name": tiny("opt")}, {"model__lora": {"export": "adapter"}}
    on_two_ranks(job("plain", "fsdp2", **plain), job("adapter", "fsdp2", **adapter))
    assert_equal_one_process(alone, ["plain"], "rl", **plain)
    files = (Path(run, "model/adapter_model.safetensors") for run in ("adapter", alone("own", **adapter)))
    torch.testing.assert_close(*map(kit.load_file, files), atol=1e-5, rtol=0)


@long
def test_four_ranks_as_two_by_two(on_two_ranks, job, alone, tiny):
    options, engines = (
        {"length": 4, "model__name": tiny("gpt2"), "model__chat_format": "plain"},
        ["tensor", "pipeline", "zero_bubble", "fsdp2"],
    )
    jobs = [job(engine, engine, "sft", **options) for engine in [*engines, "2bw"]]
    printed = on_two_ranks(*jobs, job("ppo", "tensor", **LORA), ranks=4)
    assert "FSDP2 over 2 ranks and tensor parallelism over 2" in printed and "in 2 replicas" in printed
    assert_equal_one_process(alone, engines, "sft", **options)
    assert kit.largest_gap("ppo", alone("ppo_alone", **LORA)) < 1e-5
    assert_equal_a_delayed_loop("2bw", jobs[-1][1])


@long
def test_three_stages(on_two_ranks, job, alone, tiny):
    options, engines = (
        {"length": 4, "model__name": tiny("llama", num_hidden_layers=4), "model__chat_format": "plain"},
        ["pipeline", "zero_bubble", "2bw"],
    )
    jobs = [job(engine, engine, "sft", **options, pipeline__stages=3) for engine in engines]
    on_two_ranks(*jobs, ranks=3)
    assert_equal_one_process(alone, engines[:2], "sft", **options)
    assert_equal_a_delayed_loop("2bw", jobs[-1][1])


def assert_equal_a_delayed_loop(run, values, skipping=()):
    config = load_config([values], {"pipeline.stages": 1, "output_dir": "unused"})
    job, settings, size = checked_job("sft", config), config.optimizer, config.train.batch_size
    model = kit.plain(config.model_name)
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": settings.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer, older = torch.optim.AdamW(groups, settings.lr, tuple(settings.betas), settings.eps), copy.deepcopy(model)
    for step in range(config.train.max_steps):
        batch = job.train.take(Seeds(config.seed).draw("examples", len(job.train), step * size, size))
        (-kit.plain_logprobs(older, batch).mean()).backward()
        for parameter, used in zip(model.parameters(), older.parameters(), strict=True):
            parameter.grad, used.grad = used.grad, None
        older.load_state_dict(model.state_dict())
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step() if step not in skipping else None
    torch.testing.assert_close(kit.plain(f"{run}/model").state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_2bw_is_a_delayed_update_that_resumes_exactly_and_skips_a_nan(on_two_ranks, job):
    def two_bw(output, length=6, **overrides):
        return job(output, "2bw", "sft", length=length, model__chat_format="plain", **overrides)

    half = {"model__precision": "fp16"}
    on_two_ranks(
        whole := two_bw("whole"),
        *[two_bw("parts", 2), two_bw("parts", train__resume=True), two_bw("nan", nan=True)],
        *[two_bw("half", **half), two_bw("half_parts", 2, **half), two_bw("half_parts", train__resume=True, **half)],
        two_bw("rollback", nan=True, guards__max_skipped_steps=1),
    )
    assert_equal_a_delayed_loop("whole", whole[1])
    assert_equal_a_delayed_loop("nan", whole[1], skipping=[0])
    assert kit.largest_gap("whole", "parts") == kit.largest_gap("half", "half_parts") == 0
    assert kit.untimed("nan")[-1]["guards/skipped_steps"] == kit.untimed("rollback")[-1]["guards/rollbacks"] == 1
    assert kit.untimed("half")[-1]["loss_scale"] > 1 and kit.untimed("half")[-1]["grad_norm"] > 0
    assert any(
        name.startswith("previous/") for name in Checkpoint.open(Path("whole/checkpoints/000006")).state["tensors"]
    )


@long
def test_2bw_ends_within_2_percent_of_1f1b_on_real_data(on_two_ranks, real_data):
    def on(schedule):
        config = {
            "output_dir": schedule,
            "model": {"name": "EleutherAI/pythia-14m", "precision": "fp32"},
            "datasets": [{"path": str(real_data / "oasst1_en_validation.jsonl"), "val_split": 0.1}],
            "train": {"batch_size": 8, "max_tokens": 128, "eval_every": 0, "checkpoint_every": 0},
            "optimizer": {"lr": 1e-4, "schedule": "linear", "warmup_steps": 8},
            "pipeline": {"stages": 2, "schedule": schedule},
        }
        return "sft", config, False

    on_two_ranks(on("1f1b"), on("2bw"))
    (start, *_, plain), (*_, delayed) = (kit.read_lines(f"{name}/metrics.jsonl") for name in ("1f1b", "2bw"))
    print(*(f"step {row['step']}: {row['eval/loss']:.4f}" for row in (start, plain, delayed)))
    assert delayed["eval/loss"] == pytest.approx(plain["eval/loss"], rel=0.02)
    assert delayed["eval/loss"] < 0.98 * start["eval/loss"]


ENGINES = ["zero2_offload", "zero3", "fsdp2", "tensor", "zero_bubble"]


@pytest.mark.parametrize(
    "moves",
    [
        list(itertools.pairwise([*ENGINES, ENGINES[0]])),
        pytest.param(list(itertools.permutations(ENGINES, 2)), marks=long),
    ],
)
def test_a_checkpoint_of_each_engine_resumes_on_the_others(on_two_ranks, job, alone, train, moves):
    firsts = [job(engine, engine, "sft", length=2) for engine in ENGINES]
    seconds = [job(f"{a}-{b}", b, "sft", length=4, train__resume=a) for a, b in moves]
    on_two_ranks(*firsts, *seconds, program="train_saving_in_the_background")
    train("sft", "on_one", **settings("sft", 4, train__resume="fsdp2"))
    assert_equal_one_process(alone, ["on_one", *(f"{a}-{b}" for a, b in moves)], "sft", length=4)
    for engine in ENGINES:
        files = {path.name for path in Path(engine, "checkpoints/000002").iterdir()}
        assert files == {"state.json", "tensors-0000.safetensors", "tensors-0001.safetensors"}


@pytest.mark.parametrize("engine", ["fsdp2", *kit.long("tensor", "zero_bubble", "2bw", "zero3")])
def test_sigkill_in_a_background_save_loses_nothing(fork_ranks, on_two_ranks, job, engine):
    options = {"length": 6, "train__checkpoint_every": 2, "train__eval_every": 0}
    survivor, victim = fork_ranks("train_saving_in_the_background", job("killed", engine, "sft", **options))
    victim.finish(-signal.SIGKILL)
    survivor.close()
    assert [path.name for path in Path("killed/checkpoints").glob("0*")] == ["000002"]
    on_two_ranks(job("killed", engine, "sft", **options, train__resume=True), job("whole", engine, "sft", **options))
    assert kit.largest_gap("killed", "whole") == 0 and kit.untimed("killed") == kit.untimed("whole")
    assert not list(Path("killed/checkpoints").glob("partial*"))


def test_a_rank_with_a_disk_of_its_own_sends_its_share(on_two_ranks, job, alone):
    options = {"length": 3, "train__checkpoint_every": 1}
    on_two_ranks(job("two", "fsdp2", "sft", **options), program="train_with_no_shared_disk")
    ours, right = (Checkpoint.open(Path(run, "checkpoints/000003")) for run in ("two", alone("one", "sft", **options)))
    ours.verify()
    for name in right.state["tensors"]:
        torch.testing.assert_close(ours.tensor(name), right.tensor(name), atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", ["fsdp2", pytest.param("zero3", marks=long)])
def test_with_a_server_no_rank_holds_more_than_a_block(on_two_ranks, job, alone, tiny, request, engine):
    request.addfinalizer((server := StandIn(tiny("llama"))).close)
    options = {"model__name": tiny("llama"), "sampling__server": server.url, "rl__staleness": 1, "length": 2}
    on_two_ranks(job("two", engine, **options), program="train_and_note_the_most_that_is_whole")
    assert Path("whole-0.txt").read_text() == Path("whole-1.txt").read_text() == "1"
    assert_equal_one_process(alone, ["two"], "rl", **options)


def test_the_launcher_file(launch, config_file):
    assert "FSDP2 over 2 ranks" in launch(
        kit.ROOT / "configs/fsdp2.yaml", kit.ROOT / "trainer_rl.py", "--configs", config_file()
    )


def test_what_cannot_be_split_is_refused(train, no_weights):
    with pytest.raises(InputError, match=r"`parallel.tensor: 3` needs 3 ranks or a multiple and heads"):
        train(parallel__tensor=3)


def test_fp32_files_are_not_rounded_to_the_type_that_their_config_names(on_two_ranks, job, alone, tiny):
    name = shutil.copytree(tiny("llama"), os.path.abspath("mislabelled"))
    config = Path(name, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    on_two_ranks(job("two", "fsdp2", "sft", model__name=name))
    assert_equal_one_process(alone, ["two"], "sft", model__name=name)


def test_an_adapter_on_16_bit_weights_is_merged_in_fp32(on_two_ranks, job, tiny):
    options = {"model": {"precision": "bf16", "weights": "half", "lora": {}}, "optimizer__lr": 1e-6}
    options["model"]["name"] = base = kit.stored_in(torch.bfloat16, tiny("llama"), Path("base").absolute())
    on_two_ranks(job("fsdp2", "fsdp2", **options), job("zero2", "zero2_offload", **options))
    before = kit.plain(base).model.layers[0].mlp.up_proj.weight
    for run in ("fsdp2", "zero2"):
        assert (kit.plain(f"{run}/model").model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.9


def test_a_starting_model_that_has_changed_is_not_mixed_into_an_export(recipe, tiny):
    job = checked_job("rl", recipe(model__name=shutil.copytree(tiny("llama"), "base")))
    trainee = load(job)
    kit.plain("base").apply(
        lambda m: torch.nn.init.zeros_(m.weight) if isinstance(m, torch.nn.Linear) else None
    ).save_pretrained("other")
    Path("other/model.safetensors").replace("base/model.safetensors")
    with pytest.raises(RunError, match="no longer holds the weights"):
        trainee.fresh_copy()


def test_a_failure_waits_for_the_save_that_is_under_way(train, monkeypatch):
    write_file, step, has_failed = writer.write_file, Engine.step, threading.Event()

    def fails_the_second(engine, *arguments):
        if engine.updates:
            has_failed.set()
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
        return step(engine, *arguments)

    monkeypatch.setattr(writer, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(writer, "write_file", lambda *a: (has_failed.wait(30), time.sleep(0.5), write_file(*a))[-1])
    monkeypatch.setattr(Engine, "step", fails_the_second)
    with pytest.raises(RunError, match="ran out of memory"):
        train("sft", train__max_steps=2, train__checkpoint_every=1)
    Checkpoint.open(Path("run/checkpoints/000001")).verify()


def test_snapshots_that_share_their_memory_hold_what_a_plain_save_does(train, monkeypatch):
    settings = {"train__max_steps": 4, "train__checkpoint_every": 1, "train__keep_checkpoints": 4}
    train("sft", "plain", **settings)
    monkeypatch.setattr(writer, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(Engine, "saved_values", 50_000)  # about half, as on a rank with a large share
    train("sft", **settings)
    for path in Path("plain/checkpoints").iterdir():
        assert (
            Checkpoint.open(path).state["files"] == Checkpoint.open("run/checkpoints" / Path(path.name)).state["files"]
        )
