"""What only a real GPU can show. `make gpu-check` runs these."""

import gc
import json
import os
from pathlib import Path

import kit
import pytest
import torch

from model_training.cli import main
from rlhf.backends.cuda.paged_cache import PagedCache
from rlhf.jobs import run
from rlhf.models.layers.quantization import can_quantize
from rlhf.training.loop import Loop

pytestmark = pytest.mark.long


def test_selftest_passes(capsys):
    status = main(["selftest", "--json"])
    report = json.loads(capsys.readouterr().out)
    with capsys.disabled():
        print(json.dumps(report, indent=1))
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert (status, report["device"]) == (0, "cuda")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_ppo_learns_with_its_frozen_models_offloaded(train, tiny, caplog, precision):
    result = train(
        model={"name": tiny("llama", hidden_size=128, initializer_range=0.02), "precision": precision},
        rewards=[kit.reward("letters"), {"model": tiny(labels=1), "precision": precision, "weight": 0.01}],
        memory={"offload_reference": True, "offload_rewards": True},
        rl={"iterations": 10, "rollouts": 32, "epochs": 2, "kl_coef": 0.001},
        train={"batch_size": 16, "eval_size": 32},
        guards__max_kl=None,
    )
    assert "switched off" not in caplog.text
    assert result.metrics[-1]["rollout_scores/mean"] > result.metrics[1]["rollout_scores/mean"]


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma4"])
def test_experts_and_recurrent_layers_keep_every_fast_path(train, recent, caplog, case, lora):
    model = {"name": recent(case, head_dim=16), "precision": "bf16", "lora": lora}
    last = train(model=model, rl={"algorithm": "grpo", "epochs": 1}).metrics[-1]
    assert "switched off" not in caplog.text and last["policy/sampler_drift"] < 0.05 and last["grad_norm"] > 0


@pytest.mark.parametrize("tuning", [{}, {"lora": {}}, {"lora": {}, "quantize": "4bit"}])
def test_the_memory_estimate_is_within_a_quarter_of_the_peak(recipe, tiny, peak_bytes, tuning):
    if "quantize" in tuning and not can_quantize():
        pytest.skip("bitsandbytes is not installed")
    width = 128 if os.environ.get("RLHF_SIMULATE_GPU") else 1024  # enough to dwarf the libraries' own workspaces
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    name = tiny("llama", **sizes, num_hidden_layers=width // 128 + 2, initializer_range=0.02)
    data = kit.write_lines(Path("data.jsonl"), [{"text": f"{chr(65 + row)}{'#@' * 60}"} for row in range(50)])
    config = recipe(
        "sft",
        model={"name": kit.stored_in(torch.bfloat16, name, "model"), "precision": "bf16", **tuning},
        datasets=[{"path": data}],
        train={"batch_size": 16, "max_tokens": 128, "max_steps": 2},
    )
    job = run.checked_job("sft", config)
    run.run(job)
    estimate = job.estimate(job.setup)
    assert estimate.device_peak - estimate.resident["CUDA"] == pytest.approx(peak_bytes(), rel=0.25)


real = pytest.mark.skipif(bool(os.environ.get("RLHF_SIMULATE_GPU")), reason="it needs CUDA's own allocator and graphs")


@real
def test_a_run_whose_memory_is_taken_away_gives_the_same_update(train, tiny, monkeypatch, request, caplog):
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 4, "head_dim": 256}
    sizes |= {"num_key_value_heads": 4}  # so that the cache takes 600 MB
    settings = {
        "model__name": tiny("qwen3", **sizes, initializer_range=0.02, max_position_embeddings=512),
        "rl": {"algorithm": "grpo", "iterations": 1, "rollouts": 64, "epochs": 1},
        "sampling": {"max_new_tokens": 256, "min_new_tokens": 256},
        "train__batch_size": 64,
    }
    whole, step = train(output="whole", **settings).metrics[-1], Loop._train_round

    def starved(loop):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + (550 << 20)) / loop.world.backend.total_memory()
        )
        step(loop)

    monkeypatch.setattr(Loop, "_train_round", starved)
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    assert train(**settings).metrics[-1]["grad_norm"] == pytest.approx(whole["grad_norm"], rel=0.01)
    assert all(f"memory in {work}" in caplog.text for work in ("decoding", "a pass", "a training step"))


@real
def test_a_run_goes_on_after_a_capture_has_failed(train, tiny, monkeypatch, caplog):
    attend = PagedCache.attend
    monkeypatch.setattr(PagedCache, "attend", lambda cache, *rest: attend(cache, *rest) + 0 * int(cache.positions[0]))
    assert train(model__name=tiny("llama")).metrics[-1]["grad_norm"] > 0
    assert caplog.text.count("is switched off") == 1 and "`cuda_graphs` is switched off" in caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and torch.rand(1, device="cuda").isfinite()
    torch.empty(1 << 28, device="cuda")
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held
