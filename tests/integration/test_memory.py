"""What a run keeps on a GPU, what it is estimated to, and what it is told when that is too much."""

import re
import runpy
import shlex
from pathlib import Path

import families
import kit
import pytest
import torch
import transformers
from simulated_cuda import counting, simulated_gpu
from simulated_cuda.memory import live_bytes

import rlhf
from rlhf.backends.cuda import CudaBackend
from rlhf.config import load_config
from rlhf.config.schema import Model
from rlhf.jobs import run
from rlhf.jobs.preflight import sizes
from rlhf.models.prediction import Distribution
from rlhf.models.weights.offload import FrozenModel
from rlhf.models.weights.precision import Precision
from rlhf.training import costs
from rlhf.training.engines.base import Engine
from rlhf.training.model_size import Size

SHAPE = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "dtype": "bfloat16"}
SIZES = {"decode_rows": 64, "micro_batch_tokens": 2048}
SETTLED = {"memory": SIZES | dict.fromkeys(["gradient_checkpointing", "offload_reference", "offload_rewards"], False)}
SEVEN_B = {
    "llama": transformers.LlamaConfig(**SHAPE, intermediate_size=11008, vocab_size=32000),
    "mistral": transformers.MistralConfig(**SHAPE, intermediate_size=14336, num_key_value_heads=8),
    "qwen2": transformers.Qwen2Config(
        **SHAPE | {"num_hidden_layers": 28, "hidden_size": 3584, "num_attention_heads": 28},
        intermediate_size=18944,
        num_key_value_heads=4,
        vocab_size=152064,
    ),
}


@pytest.mark.parametrize("family", SEVEN_B)
@pytest.mark.parametrize(("quantize", "limit"), [(None, 24), ("4bit", 12)])
def test_grpo_on_7b_is_estimated_to_fit_one_small_gpu(family, quantize, limit):
    settings = {
        "model": {"lora": {}, "quantize": quantize},
        "rl": {"algorithm": "grpo", "rollouts": 8, "group_size": 8},
        "sampling": {"max_prompt_tokens": 256, "max_new_tokens": 768},
        "train": {"batch_size": 8},
        "memory": {"gradient_checkpointing": True, "micro_batch_tokens": 1024},
    }
    config = load_config([SETTLED, settings])
    size = Size.of(SEVEN_B[family], config.model)
    setup = costs.Setup(1, True, Precision("bf16", False, True), device_bytes=limit * costs.GIB)
    estimate = costs.estimate_memory(config, size, setup, 1024, samples=True)
    print(estimate.summary(True))
    assert limit / 2 < estimate.device_peak / costs.GIB <= limit


def test_ppo_on_70b_is_estimated_to_fit_16_gpus_only_with_a_server():
    table = runpy.run_path(kit.ROOT / "benchmarks/sizes.py")
    served, local = (table["estimate"]("70B", 16, "zero3_offload.yaml", keys) for keys in (["sampling.server"], []))
    assert served.device_peak < 80e9 < local.device_peak


LARGE = {
    "Qwen3-30B-A3B": transformers.Qwen3MoeConfig(
        **{"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4},
        **{"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        dtype="bfloat16",
    ),
    "Qwen3.5-9B": transformers.Qwen3_5Config(
        text_config={"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 12288, "vocab_size": 248320}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 32},
        dtype="bfloat16",
    ),
}


@pytest.mark.parametrize(
    ("name", "billions", "card", "limit"), [("Qwen3-30B-A3B", 30.5, 80, 80), ("Qwen3.5-9B", 8.95, 48, 45)]
)
def test_grpo_with_lora_on_a_large_recent_model_fits_with_no_memory_key_set(
    recipe, no_weights, gpu, monkeypatch, tiny, name, billions, card, limit
):
    of = Size.of
    monkeypatch.setattr(Size, "of", lambda _, *rest, **options: of(LARGE[name], *rest, **options))
    monkeypatch.setattr(sizes, "fastest_memory", lambda config, _, real=sizes.fastest_memory: real(config, LARGE[name]))
    monkeypatch.setattr(CudaBackend, "total_memory", lambda _: card << 30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Host", (), {"total": 1 << 40, "available": 1 << 40}))
    monkeypatch.setattr("rlhf.jobs.preflight.machine.check_disk", lambda *_: None)
    model = {"name": tiny("qwen3", max_position_embeddings=4096), "lora": {}, "precision": "bf16"}
    work = {"rl": {"algorithm": "grpo", "rollouts": 256}, "train__batch_size": 64, "sampling__max_new_tokens": 1024}
    job = run.checked_job("rl", recipe(model=model, **work))
    print(job.estimate(job.setup).summary(True), job.config.memory, job.size.trainable)
    assert job.size.total / 1e9 == pytest.approx(billions, abs=0.05) and job.config.memory.micro_batch_tokens >= 4096
    assert limit / 2 < job.estimate(job.setup).device_peak / costs.GIB < limit


def test_pinned_blocks_are_counted_as_powers_of_two():
    config = load_config([SETTLED, {"memory": {"offload_reference": True}, "sampling": {"max_new_tokens": 32}}])
    size, setup = Size.of(SEVEN_B["llama"], Model()), costs.Setup(8, True, Precision("bf16", True), 2, True)
    host = costs.estimate_memory(config, size, setup, 1024, samples=True).host
    assert host["reference"] == 2 * (32 * (4 * 2**24 + 3 * 2**26 + 2 * 2**12) + 2 * 2**27 + 2**12)
    assert host["optimizer"] == 8 * (size.total // 8) + 12 * 2**30


LORA, RECOMPUTED = {"model__lora": {}}, {"memory__gradient_checkpointing": True}
# The responses are most of each sequence, since the estimate does not count on a shared prompt.
GRPO = LORA | {"rl__algorithm": "grpo", "sampling__max_prompt_tokens": 2}
GRPO |= dict.fromkeys(["sampling__min_new_tokens", "sampling__max_new_tokens"], 48)
_WIDE = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 4, "initializer_range": 0.02}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
_HYBRID = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
SMALL = {
    "qwen3_moe": _WIDE | _EXPERTS,
    "qwen3_5_text": _WIDE | _HYBRID | {"intermediate_size": 384},
    "qwen3_5_moe_text": _WIDE | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48},
}


@pytest.mark.parametrize(
    ("kind", "trainer", "settings"),
    [
        ("llama", "sft", {}),
        ("llama", "sft", LORA),
        ("llama", "rl", LORA | RECOMPUTED | {"model__quantize": "4bit"}),
        *kit.long(*((kind, "rl", GRPO | more) for kind in SMALL for more in ({}, RECOMPUTED))),
        *kit.long(*((kind, "sft", more) for kind in SMALL for more in ({}, LORA, LORA | {"model__quantize": "4bit"}))),
    ],
)
def test_the_estimate_is_within_15_percent_of_the_live_bytes(recipe, tiny, caplog, kind, trainer, settings):
    if kind in SMALL:
        model = families.make_family("m", kind, torch.bfloat16, **SMALL[kind])
    else:
        folder = tiny("llama", hidden_size=128, intermediate_size=384, num_hidden_layers=3)
        model = kit.stored_in(torch.bfloat16, folder, "m")
    texts = [letter + "#@" * 24 for letter in "qzxjkv#@%&"]
    data = kit.write_lines(Path("data.jsonl"), [{"text" if trainer == "sft" else "prompt": text} for text in texts])
    config = recipe(
        trainer,
        model__name=model,
        model__precision="bf16",
        datasets=[{"path": data, "val_split": 0.1}],
        rl={"iterations": 1, "rollouts": 8, "epochs": 1},
        sampling={"max_prompt_tokens": 50, "max_new_tokens": 2},
        train={"batch_size": 4, "max_tokens": 50, "max_steps": 2, "eval_size": 1},
        **settings,
    )
    with simulated_gpu(), live_bytes() as live:
        job = run.checked_job(trainer, config)
        run.run(job)
    estimate = job.estimate(job.setup)
    print(estimate, live)
    assert "switched off" not in caplog.text
    assert estimate.device_peak - estimate.resident["CUDA"] == pytest.approx(live.peak, rel=0.15)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{"model__lora": {}}, {"model__trainable_layers": 1}])
def test_frozen_weights_are_16_bit_and_no_number_changes(recipe, tiny, gpu, stored, settings):
    settings |= {"model__name": kit.stored_in(stored, tiny("llama"), "m"), "model__precision": "bf16"}
    logprobs, types = {}, {}
    for weights in ("auto", "fp32"):
        trainee = run.load(run.checked_job("rl", recipe(**settings, model__weights=weights)))
        reference, policy = trainee.frozen_copy(share=True), trainee.trainable()
        with torch.no_grad():
            batch = kit.random_batch(0, count=2)
            logprobs[weights] = torch.cat([model(batch).logprobs(Distribution(320)) for model in (reference, policy)])
        types[weights] = {name: weight.dtype for name, weight in reference.model.named_parameters() if weight.ndim > 1}
        assert {weight.dtype for weight in policy.parameters() if weight.requires_grad} == {torch.float32}
    assert torch.equal(logprobs["auto"], logprobs["fp32"]) and set(types["fp32"].values()) == {torch.float32}
    # The embeddings and the head shrink only if they lose nothing.
    assert types["auto"] == {name: torch.bfloat16 if ".layers." in name else stored for name in types["auto"]}


@pytest.mark.parametrize("has_room", [True, False])
def test_an_offloaded_model_is_pinned_and_crosses_once_if_it_fits(tiny, gpu, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(CudaBackend, "spare_memory", lambda _: 0)
    frozen, batch = FrozenModel(kit.load(tiny()), gpu, offload=True), kit.random_batch(0, count=1)
    weights = list(frozen.model.parameters())
    whole, blocks = (
        sum(w.nbytes for w in part) for part in (weights, frozen.model.model.base_model.layers.parameters())
    )
    with counting() as tally, frozen.in_use():
        for _ in range(3):
            frozen.model(batch)
    assert tally.moved["H2D pinned"] == pytest.approx(whole + 2 * blocks * (not has_room), rel=0.1)
    assert not tally.moved["H2D pageable"] and all(weight.is_pinned() for weight in weights)


@pytest.mark.parametrize(
    ("gib", "needed"), [(200, None), (80, "--model.lora.r 8"), (14, "--model.quantize 4bit"), (3, "still too much")]
)
def test_a_run_that_does_not_fit_is_told_what_would(cli, config_file, monkeypatch, no_weights, gpu, gib, needed):
    of = Size.of
    monkeypatch.setattr(Size, "of", lambda _, *rest, **options: of(SEVEN_B["llama"], *rest, **options))
    monkeypatch.setattr(CudaBackend, "total_memory", lambda _: gib << 30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Host", (), {"total": 1 << 40}))
    monkeypatch.setattr("rlhf.jobs.preflight.machine.check_disk", lambda *_: None)
    check = ["check", "rl", "--configs", config_file(model__precision="bf16")]
    printed = cli(*check)
    if not needed:
        assert "probably be killed" not in printed
        return
    assert needed in printed and ("quantize" in printed) == (gib < 80)
    flags = shlex.split(re.search(r"With (--.*) it would", printed)[1])
    assert ("probably be killed" in cli(*check, *flags)) == (gib == 3)


def test_running_out_of_memory_gives_advice_and_keeps_the_checkpoint(train, monkeypatch):
    settings, step = {"train__max_steps": 2, "train__checkpoint_every": 1}, Engine.step

    def fails_the_second(engine, *arguments):
        if engine.updates:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
        return step(engine, *arguments)

    with monkeypatch.context() as patch, pytest.raises(rlhf.RunError, match=r"With --.* estimated .*--train.resume"):
        patch.setattr(Engine, "step", fails_the_second)
        train("sft", **settings)
    train("sft", **settings, train__resume=True)
    assert kit.largest_gap("run", train("sft", "unbroken", **settings).run_dir) == 0


def test_a_teacher_that_the_ranks_share_out_is_counted_by_its_share():
    size, precision = Size.of(SEVEN_B["llama"], Model()), Precision("bf16", True)
    one, sixteen = (
        costs.teacher_bytes(load_config([SETTLED]), size, costs.Setup(ranks, True, precision, stage))
        for ranks, stage in ((1, 0), (16, 3))
    )
    assert one == 2 * size.total and one / 16 < sixteen < one / 6
