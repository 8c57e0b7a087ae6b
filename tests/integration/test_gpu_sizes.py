"""A run's sizes follow the GPU, and shrink when its memory runs out."""

import json
import re
import runpy
from pathlib import Path

import kit
import pytest
from simulated_cuda import counting
from starving import running_out

import rlhf
from rlhf.backends.cuda import CudaBackend
from rlhf.config import load_config
from rlhf.jobs import run
from rlhf.rollout import local_sampler
from rlhf.selftest.workload import QWEN3, byte_tokenizer
from rlhf.training import costs
from rlhf.training.loop import Loop


@pytest.fixture
def qwen3(no_weights, monkeypatch, gpu):
    """Gives the checked job of GRPO on 256 long rollouts, for a folder that has a Qwen3's config and no weights."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Host", (), {"total": 1 << 40, "available": 1 << 40}))
    monkeypatch.setattr("rlhf.jobs.preflight.machine.check_disk", lambda *_: None)

    def check(name, **overrides):
        (load,) = (load for load in QWEN3 if load.name == name)
        load.config.save_pretrained("model")
        byte_tokenizer(load.vocabulary).save_pretrained("model")
        Path("model/model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
        data = kit.write_lines(Path("data.jsonl"), [{"prompt": prompt} for prompt in load.prompts(100)])
        inputs = {"model": {"name": "model"}, "datasets": [{"path": data}], "rewards": [kit.reward("letters")]}
        return run.checked_job("rl", load_config([load.settings, inputs | {"output_dir": "run"}], overrides))

    return check


@pytest.mark.parametrize("name", ["0.6B", "1.7B", "8B-LoRA"])
def test_an_80_gb_gpu_decodes_256_rollouts_at_once(qwen3, caplog, name):
    job = qwen3(name)
    memory, estimate = job.config.memory, job.estimate(job.setup)
    assert memory.decode_rows == 256 and memory.micro_batch_tokens >= 4096
    assert not (memory.gradient_checkpointing or memory.offload_reference or memory.offload_rewards)
    assert "memory.decode_rows" in caplog.text and estimate.device_peak <= costs.FILL * job.setup.device_bytes
    # No row has to pause either, even if all reach the limit.
    cache = 256 * (128 + 1024) * 2 * job.size.cached
    room = local_sampler.CACHE_SHARE * (job.setup.device_bytes - sum(estimate.resident.values()))
    assert cache < room or job.config.model.lora


def test_a_small_gpu_recomputes_and_offloads_only_as_it_must(qwen3, monkeypatch, caplog):
    monkeypatch.setattr(CudaBackend, "total_memory", lambda _: 16 << 30)
    job = qwen3("0.6B", **{"memory.micro_batch_tokens": 4096})
    assert job.config.memory.gradient_checkpointing and job.config.memory.micro_batch_tokens == 4096
    assert "would not fit without it" in caplog.text


def test_the_stored_config_leaves_the_next_device_its_own_choice(qwen3):
    memory = qwen3("0.6B", **{"memory.decode_rows": 8}).stored_config.memory
    assert (memory.decode_rows, memory.micro_batch_tokens, memory.gradient_checkpointing) == (8, "auto", "auto")


def test_a_deterministic_run_has_the_sizes_of_every_device(qwen3):
    memory = qwen3("0.6B", **{"train.deterministic": True}).config.memory
    assert (memory.decode_rows, memory.micro_batch_tokens) == (64, 2048)


@pytest.mark.parametrize("lora", [None, {}])
def test_no_graph_is_captured_after_the_first_iteration(train, tiny, gpu, monkeypatch, lora):
    captures, step = [], Loop._train_round

    def counted(loop):
        result = step(loop)
        captures.append(tally.launches["capture"])
        return result

    monkeypatch.setattr(Loop, "_train_round", counted)
    with counting() as tally:
        rl = {"algorithm": "grpo", "iterations": 3, "rollouts": 12, "epochs": 1}
        model = {"name": tiny("qwen3"), "precision": "bf16", "lora": lora}
        train(model=model, rl=rl, sampling__max_new_tokens=3, train={"batch_size": 12, "eval_size": 2, "eval_every": 1})
    assert 0 < captures[0] == captures[-1] == tally.launches["capture"]


@pytest.mark.long
@pytest.mark.parametrize(("load", "seconds"), list(zip(QWEN3, (12, 15, 40), strict=True)))
def test_the_calculated_time_of_an_iteration_has_not_grown(load, seconds):
    assert (
        seconds / 2
        < runpy.run_path(kit.ROOT / "benchmarks/gpu_calculated.py")["calculate"](load)["iteration"]
        <= seconds
    )


@pytest.fixture
def short(tiny):
    rewards = [kit.reward("by_first_token"), {"model": tiny(labels=1), "precision": "fp32"}]
    settings = {"model__name": tiny("llama"), "rewards": rewards, "optimizer__eps": 1e-4, "train__eval_size": 2}
    return settings | {"rl": {"iterations": 1, "rollouts": 8, "epochs": 1}, "sampling__max_new_tokens": 12}


def test_one_rank_of_two_runs_out_of_memory_and_the_weights_are_the_same(recipe, fork_ranks, train, short):
    job = "rl", recipe("rl", "starved", **short).model_dump(exclude_unset=True), False
    first, second = (rank.finish() for rank in fork_ranks("train_short_of_memory_on_rank_1", job))
    assert [json.loads(Path(f"outcomes-{rank}.json").read_text()) for rank in (0, 1)] == [["done"]] * 2
    assert second.count("memory in a pass") == 2 and "Rank 1's GPU ran out of memory in decoding" in second
    assert "memory in a training step" in first and "training step" not in second
    assert re.search("lie in [12] buffers", first)  # which are DDP's, so the retry has made no second copy
    train("rl", "whole", **short)
    assert kit.largest_gap("starved", "whole") < 2e-5
    assert kit.untimed("starved")[-1]["grad_norm"] == pytest.approx(kit.untimed("whole")[-1]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("place", ["backward", *kit.long("decoding", "scoring")])
def test_only_the_smallest_size_fails_with_advice(train, gpu, short, monkeypatch, caplog, place):
    step = Loop._train_round

    def starved(loop):
        with running_out(place, again=True):
            return step(loop)

    monkeypatch.setattr(Loop, "_train_round", starved)
    with pytest.raises(rlhf.RunError, match=r"(?s)even for one sequence.*more ranks") as caught:
        train(**short)
    assert "--train.resume" in str(caught.value) and "which is done again" in caplog.text
