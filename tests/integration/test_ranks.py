"""Two real ranks, under DeepSpeed and DDP, against one process."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import kit
import pytest
import transformers

import rlhf

ENGINES = ["ddp", "zero1", "zero1_offload", "zero2", "zero2_offload", "zero3", "zero3_offload"]
# Odd sizes, uneven micro-batches, and a last batch that leaves one rank with nothing.
ODD = {
    "rl": {"rollouts": 11, "kl_target": 0.01, "kl_horizon": 16, "scale_reward": "running"},
    "train": {"batch_size": 5, "eval_size": 5, "eval_every": 3},
    "memory__micro_batch_tokens": 48,
    "optimizer": {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "head_lr": 0.01},
    "rewards": [kit.reward("checks_columns"), kit.reward("only_on_main", run_on="main")],
}
TROUBLES = {
    "raise": "raised KeyError",
    "nan": "returned nan",
    "short": "returned 4 scores",
    "hang": "time limit",
    "SIGTERM": "SIGTERM",
}
VARIANTS = {
    "lora": ("rl", {"model__lora": {}, "memory__gradient_checkpointing": True}, ["zero2_offload", "zero3"]),
    "ptx": ("rl", {"rl__ptx__datasets": ["builtin:review_openers"]}, ["ddp", "zero2_offload"]),
    "grpo": ("rl", {"rl__algorithm": "grpo", "rl__rollouts": 12}, ["zero2_offload"]),
    "sft": ("sft", {}, ["zero2_offload", "zero3", "pipeline"]),
    "checkpointing": ("sft", {"memory__gradient_checkpointing": True}, ["zero3"]),
    "rm": ("rm", {}, ["zero2_offload", "zero3"]),
    "dpo": ("dpo", {}, ["zero2_offload", "zero3"]),
    "distill": ("distill", {}, ["zero2_offload"]),
}


class Runs:
    def __init__(self, folder, recipe):
        self.folder, self.recipe, self.jobs = folder, recipe, []

    def config(self, output, trainer, length, **overrides):
        return self.recipe(
            trainer,
            self.folder / output,
            **ODD | {"rl__iterations" if trainer == "rl" else "train__max_steps": length} | overrides,
        )

    def alone(self, output, trainer="rl", length=1, **overrides):
        return rlhf.train(self.config(output, trainer, length, **overrides), trainer=trainer).run_dir

    def add(self, output, engine="zero2_offload", trainer="rl", length=1, nan=False, **overrides):
        if engine == "pipeline":
            overrides["pipeline__stages"] = 2
        elif engine != "ddp":
            zero = {
                "stage": int(engine[4]),
                "cpu_offload": engine.endswith("offload"),
                "stage3_param_persistence_threshold": 40,
            }
            (self.folder / f"{engine}.json").write_text(json.dumps({"zero_optimization": zero}))
            overrides["train__deepspeed"] = f"{engine}.json"
        name = output + "_resumed" * bool(overrides.get("train__resume"))
        self.jobs.append(
            [name, trainer, self.config(output, trainer, length, **overrides).model_dump(exclude_unset=True), nan]
        )

    def outcomes(self, name):
        return {(self.folder / f"{name}.{rank}.outcome").read_text() for rank in (0, 1)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, recipe, tiny):
    runs = Runs(tmp_path_factory.mktemp("ranks"), recipe)
    for engine in ENGINES:
        runs.add(engine, engine)
    for name, (trainer, overrides, engines) in VARIANTS.items():
        for engine in engines:
            runs.add(f"{name}_{engine}", engine, trainer, 1 if trainer == "rl" else 4, **overrides)
    for engine, trainer in [
        *((engine, "sft") for engine in [*ENGINES, "pipeline"]),
        ("zero2_offload", "rl"),
        ("zero2_offload", "rm"),
    ]:
        runs.add(f"whole_{trainer}_{engine}", engine, trainer, 6)
        runs.add(f"parts_{trainer}_{engine}", engine, trainer, 3)
        runs.add(f"parts_{trainer}_{engine}", engine, trainer, 6, train__resume=True)
    runs.add("tied", "pipeline", "sft", 8, model__name=tiny("gpt2"))
    runs.alone("one_then_two")
    runs.add("one_then_two", length=2, train__resume=True)
    for trouble in TROUBLES:
        arguments = {"trouble": trouble, "on_call": 4, "on_rank": 1}
        runs.add(trouble, length=3, rewards=[kit.reward("troubled", timeout=1, args=arguments)])
    runs.add("hang", length=3, rewards=[kit.reward("troubled")], train__resume=True)
    for precision in ("fp32", "bf16"):
        runs.add(f"nan_{precision}", trainer="sft", length=2, nan=True, model__precision=precision)
    runs.add("rollback", trainer="sft", length=2, nan=True, guards__max_skipped_steps=1)
    runs.add("bf16", length=2, model__precision="bf16")
    runs.add("bf16_parts", model__precision="bf16")
    runs.add("bf16_parts", length=2, model__precision="bf16", train__resume=True)
    runs.add("mixed", model={"precision": "bf16", "weights": "fp32"})
    (runs.folder / "jobs.json").write_text(json.dumps(runs.jobs))
    runs.printed = kit.run(
        [*kit.launcher(kit.ROOT / "configs/ddp.yaml"), kit.ROOT / "tests/many_runs.py", "jobs.json"], cwd=runs.folder
    )
    return runs


def texts(run):
    return [(row["prompt"], row["output"]) for row in kit.read_lines(run / "samples.jsonl")]


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_the_samples_and_the_update_of_one(runs, tiny, engine):
    one, two = runs.alone(f"one_{engine}"), runs.folder / engine
    assert kit.largest_gap(one, two) < 1e-5
    assert texts(one) == texts(two)
    assert kit.untimed(two)[-1] == pytest.approx(kit.untimed(one)[-1], abs=1e-3)
    assert kit.largest_gap(one, runs.alone(f"still_{engine}", optimizer__lr=0)) > 1e-3
    assert not any(
        transformers.AutoModelForCausalLM.from_pretrained(two / "model", output_loading_info=True)[1].values()
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_every_method_gives_one_processs_update(runs, name):
    trainer, overrides, engines = VARIANTS[name]
    one = runs.alone(f"one_{name}", trainer, 1 if trainer == "rl" else 4, **overrides)
    for engine in engines:
        assert kit.largest_gap(one, runs.folder / f"{name}_{engine}") < 1e-5


@pytest.mark.parametrize(
    "name", [*(f"sft_{engine}" for engine in ENGINES), "sft_pipeline", "rl_zero2_offload", "rm_zero2_offload"]
)
def test_resuming_is_bit_for_bit(runs, name):
    whole, parts = runs.folder / f"whole_{name}", runs.folder / f"parts_{name}"
    assert kit.largest_gap(whole, parts) == 0
    assert kit.untimed(whole) == kit.untimed(parts) and len(kit.untimed(parts)) == 7


def test_a_pipeline_keeps_tied_embeddings_tied(runs, tiny):
    assert kit.largest_gap(runs.alone("one_tied", "sft", 8, model__name=tiny("gpt2")), runs.folder / "tied") < 1e-5


def test_a_run_moves_between_rank_counts(runs):
    whole = runs.alone("two_iterations", length=2)
    shutil.copytree(runs.folder / "zero2_offload", runs.folder / "two_then_one")
    for moved in (runs.alone("two_then_one", length=2, train__resume=True), runs.folder / "one_then_two"):
        assert kit.largest_gap(whole, moved) < 1e-5


@pytest.mark.parametrize("trouble", TROUBLES)
def test_trouble_on_one_rank_ends_both_with_one_message(runs, trouble):
    (message,) = runs.outcomes(trouble)
    assert TROUBLES[trouble] in message and "kept at iteration 1" in message
    assert runs.outcomes("hang_resumed") == {"done"}


def test_a_nan_on_one_rank_skips_the_step_on_both(runs):
    for precision in ("fp32", "bf16"):
        assert kit.untimed(runs.folder / f"nan_{precision}")[-1]["guards/skipped_steps"] == 1
    assert kit.untimed(runs.folder / "rollback")[-1]["guards/rollbacks"] == 1


def test_16_bit_weights_under_zero_2(runs):
    first = kit.untimed(runs.folder / "bf16")
    assert {str(tensor.dtype) for tensor in kit.weights(runs.folder / "bf16").values()} == {"torch.bfloat16"}
    assert abs(first[1]["policy/kl"]) < 0.1 and first[1]["policy/sampler_drift"] < 0.05 and first[2]["policy/kl"] != 0
    assert kit.largest_gap(runs.folder / "bf16", runs.folder / "bf16_parts") == 0
    assert "bf16 matmuls." in runs.printed and runs.outcomes("mixed") == {"done"}


def test_the_launch_line_on_real_data_with_real_pythia(real_data, tmp_path):
    configs = ["--configs", "defaults", "defaults_rlhf", "pythia_rlhf", "oasst_export", "small"]
    flags = [
        "--datasets.0.path",
        real_data / "oasst1_en_validation.jsonl",
        "--output_dir",
        tmp_path / "run",
        "--train.max_steps",
        2,
    ]
    printed = kit.run([*kit.launcher(), "trainer_rl.py", *configs, *flags])
    assert printed.count("Engine: DeepSpeed ZeRO-2 with DeepSpeedCPUAdam, offloaded to the CPU; world size 2") == 1
    assert printed.count("Before and after") == 1 and "[INFO]" not in printed
    assert kit.untimed(tmp_path / "run")[-1]["eval/kl"] > 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").config.hidden_size == 512


def test_a_launcher_file_may_hold_the_deepspeed_settings_itself(config_file):
    command = [
        *kit.launcher(kit.ROOT / "configs/zero3_offload.yaml"),
        "-m",
        "rlhf",
        "dpo",
        "--configs",
        config_file("dpo"),
    ]
    assert "ZeRO-3 with DeepSpeedCPUAdam, offloaded to the CPU; world size 2" in kit.run(command)


def test_under_a_launcher_one_rank_reports_wrong_input(config_file):
    command = [
        *kit.launcher(),
        "-m",
        "model_training.trainer_rl",
        "--configs",
        config_file(rewards=[kit.reward("needs_answer")]),
    ]
    assert kit.run(command, 1).count("needs `answer`") == 1
    assert "needs `answer`" in Path("run/error.txt").read_text()


def test_a_killed_rank_ends_the_other(config_file):
    """With no launcher to clean up, as when the other rank is on another host."""
    path = config_file(rewards=[kit.reward("troubled", args={"trouble": "SIGKILL", "on_call": 4, "on_rank": 1})])
    group = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": kit.free_port(), "OMP_NUM_THREADS": 1}
    first, second = (
        kit.start([sys.executable, "trainer_rl.py", "--configs", path], RANK=rank, LOCAL_RANK=rank, **group)
        for rank in (0, 1)
    )
    kit.finish(second, -9)
    assert "error: Lost contact with another rank" in kit.finish(first, 1)


@pytest.mark.long
def test_two_hosts_with_no_shared_folder_survive_a_cut_link(config_file, tmp_path):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    hosts = [f"rlhf{os.getpid()}{side}" for side in "ab"]
    path = config_file(output_dir="run", rl__iterations=60, train={"timeout": 20, "checkpoint_every": 2})

    def start(*flags):
        cluster = ["--num_machines", 2, "--main_process_ip", "192.0.2.1", "--main_process_port", 29500]
        launch = [*kit.launcher(kit.ROOT / "configs/zero2.yaml")[:-2], *cluster]
        return [
            kit.start(
                [
                    "ip",
                    "netns",
                    "exec",
                    host,
                    *launch,
                    "--machine_rank",
                    rank,
                    kit.ROOT / "trainer_rl.py",
                    "--configs",
                    path,
                    *flags,
                ],
                tmp_path / host,
                GLOO_SOCKET_IFNAME="link0",
                OMP_NUM_THREADS=1,
            )
            for rank, host in enumerate(hosts)
        ]

    try:
        for host in hosts:
            kit.run(["ip", "netns", "add", host])
            (tmp_path / host).mkdir()
        kit.run(["ip", "link", "add", "link0", "netns", hosts[0], "type", "veth", "peer", "link0", "netns", hosts[1]])
        for number, host in enumerate(hosts, start=1):
            for command in (f"address add 192.0.2.{number}/30 dev link0", "link set link0 up", "link set lo up"):
                kit.run(["ip", "-n", host, *command.split()])
        processes = start()
        while not list((tmp_path / hosts[0]).glob("run/checkpoints/0*")) and processes[0].poll() is None:
            time.sleep(0.05)
        kit.run(["ip", "-n", hosts[1], "link", "set", "link0", "down"])
        assert all("error: Lost contact with another rank" in kit.finish(process, 1) for process in processes)
        kit.run(["ip", "-n", hosts[1], "link", "set", "link0", "up"])
        assert "Resumed from" in "".join(map(kit.finish, start("--train.resume", "true")))
    finally:
        for host in hosts:
            kit.start(["ip", "netns", "delete", host]).communicate()
    assert [row["iteration"] for row in kit.untimed(tmp_path / hosts[0] / "run")] == list(range(61))
    assert not (tmp_path / hosts[1] / "run/model").exists()
