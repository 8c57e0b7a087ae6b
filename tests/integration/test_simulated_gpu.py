"""Whole runs on the simulated GPU, which raises wherever CUDA would."""

import itertools
import json
from pathlib import Path

import kit
import pytest
from simulated_cuda import simulated_gpu

SHORT = {"rl": {"iterations": 1, "rollouts": 4, "epochs": 1}, "sampling__max_new_tokens": 3}
SHORT |= {"rewards": [kit.reward("by_first_token")]}  # so few letters would often score alike, and teach nothing
SHORT |= {"train": {"batch_size": 4, "max_steps": 1, "max_tokens": 32, "eval_size": 2}, "optimizer__eps": 1e-4}
FRUGAL = {"memory": {"offload_reference": True, "offload_rewards": True, "gradient_checkpointing": True}}


@pytest.mark.parametrize("trainer", ["rl", "sft", "rm", "dpo", "distill"])
def test_each_trainer_gives_the_cpus_update(train, tiny, trainer, caplog):
    settings = SHORT | FRUGAL | {"rewards": [{"model": tiny(labels=1), "precision": "fp32"}], "sampling__top_p": 0.8}
    with simulated_gpu():
        train(trainer, "gpu", **settings)
    assert "on cuda" in caplog.text and "switched off" not in caplog.text
    train(trainer, "cpu", **settings)
    assert kit.largest_gap("gpu", "cpu") < 1e-4 and kit.untimed("gpu")[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        ("dpo", {"dpo__loss": "kto"}),
        ("dpo", {"dpo__loss": "orpo"}),
        ("distill", {"distill__on_policy": True, "rewards": [], "memory__offload_reference": True}),
    ],
)
def test_each_other_loss_gives_the_cpus_update(train, trainer, settings):
    with simulated_gpu():
        train(trainer, "gpu", **SHORT | settings)
    train(trainer, "cpu", **SHORT | settings)
    assert kit.largest_gap("gpu", "cpu") < 1e-4 and kit.untimed("gpu")[-1]["grad_norm"] > 0


def test_each_engine_runs_on_two_gpus(recipe, fork_ranks, tiny):
    def job(name, trainer, stage=0, offload=False, **overrides):
        if stage:
            kit.need_deepspeed()
            zero = {"stage": stage, "cpu_offload": offload, "stage3_param_persistence_threshold": 40}
            Path(f"{name}.json").write_text(json.dumps({"zero_optimization": zero | {"reduce_bucket_size": 4096}}))
            overrides["train__deepspeed"] = f"{name}.json"
        config = recipe(trainer, name, **SHORT | {"model__precision": "bf16"} | overrides)
        return trainer, config.model_dump(exclude_unset=True), False

    jobs = {
        "DDP": job("ddp", "rl", model__lora={}),
        "ZeRO-1": job("zero1", "rm", 1),
        "ZeRO-2": job("zero2", "distill", 2, offload=True),
        "ZeRO-3": job("zero3", "rl", 3, model__name=tiny("qwen3")),
        "pipeline": job("pipeline", "sft", pipeline__stages=2),
    }
    printed = "".join(rank.finish() for rank in fork_ranks("train_each_on_a_simulated_gpu", *jobs.values()))
    assert [json.loads(Path(f"outcomes-{rank}.json").read_text()) for rank in (0, 1)] == [["done"] * len(jobs)] * 2
    assert printed.count("world size 2 on cuda") == len(jobs) and "switched off" not in printed
    for engine, (_, config, _) in jobs.items():
        assert engine in printed and kit.untimed(config["output_dir"])[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("engine", "trainer"),
    [
        *((name, "sft") for name in ("fsdp2", "tensor", "zero_bubble")),
        *kit.long(("2bw", "sft"), ("fsdp2", "rl"), ("tensor", "rl")),
    ],
)
def test_each_way_to_split_a_model_gives_the_cpus_update(on_two_ranks, job, alone, engine, trainer):
    length = 1 if trainer == "rl" else 2
    cpu, gpu = (job(name, engine, trainer, length=length, model__precision="fp32") for name in ("cpu", "gpu"))
    half = job("half", engine, trainer, length=length, model__precision="bf16")
    if engine == "2bw":  # its update is a step late, so one process does not give it
        on_two_ranks(cpu)
    else:
        alone("cpu", trainer, length=length)
    printed = on_two_ranks(gpu, half, program="train_each_on_a_simulated_gpu")
    assert printed.count("world size 2 on cuda") == 2 and "switched off" not in printed
    assert kit.largest_gap("cpu", "gpu") < 1e-4 and kit.untimed("half")[-1]["grad_norm"] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "lora"), [*itertools.product(["zero2", "zero3", "fsdp2", "tensor"], [None, {}]), ("zero_bubble", None)]
)
def test_fused_layers_give_the_cpus_update_under_each_engine(on_two_ranks, job, alone, tiny, engine, lora):
    trainer = "sft" if engine == "zero_bubble" else "rl"
    settings = {"length": 2, "model": {"name": tiny("qwen3"), "precision": "fp32", "lora": lora}}
    alone("cpu", trainer, **settings)
    printed = on_two_ranks(job("gpu", engine, trainer, **settings), program="train_each_on_a_simulated_gpu")
    assert "fused_layers" in printed and "switched off" not in printed and kit.largest_gap("cpu", "gpu") < 1e-4
