"""Two ranks as users start them, through `accelerate launch`."""

import os
import shutil
import time
from pathlib import Path

import kit
import pytest
import transformers


def test_the_launch_line_on_real_data_with_real_pythia(real_data, tmp_path):
    configs = ["--configs", "defaults", "defaults_rlhf", "pythia_rlhf", "oasst_export", "small"]
    flags = ["--datasets.0.path", real_data / "oasst1_en_validation.jsonl", "--output_dir", tmp_path / "run"]
    flags += ["--train.max_steps", 2, "--train.eval_size", 4]
    printed = kit.run([*kit.launcher(), "trainer_rl.py", *configs, *flags])
    assert printed.count("Engine: DeepSpeed ZeRO-2 with DeepSpeedCPUAdam, offloaded to the CPU; world size 2") == 1
    assert printed.count("Before and after") == 1 and "[INFO]" not in printed
    assert kit.untimed(tmp_path / "run")[-1]["eval/kl"] > 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").config.hidden_size == 512


@pytest.mark.long
def test_a_launcher_file_may_hold_the_deepspeed_settings_itself(launch, config_file):
    command = [kit.ROOT / "rlhf/__main__.py", "dpo", "--configs", config_file("dpo")]
    printed = launch(kit.ROOT / "configs/zero3_offload.yaml", *command)
    assert "ZeRO-3 with DeepSpeedCPUAdam, offloaded to the CPU; world size 2" in printed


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


def test_the_ddp_launcher_gives_the_update_of_one_process(launch, config_file, train):
    options = {"train__max_steps": 2, "optimizer__eps": 1e-4}
    command = [kit.ROOT / "trainer_sft.py", "--configs", config_file("sft", **options)]
    printed = launch(kit.ROOT / "configs/ddp.yaml", *command)
    assert "world size 2" in printed and "DeepSpeed" not in printed
    assert kit.largest_gap("run", train("sft", "one", **options).run_dir) < 1e-5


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
