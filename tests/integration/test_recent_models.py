"""Whole runs on mixtures of experts, hybrids and multimodal wrappers, and on the plain path."""

from pathlib import Path

import families
import kit
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from simulated_cuda import simulated_gpu

import rlhf
from rlhf.backends.cuda import linear_attention
from rlhf.config import load_config
from rlhf.jobs import run
from rlhf.models.layers import logit_transform
from rlhf.models.layers.head import FusedHead
from rlhf.models.layers.logit_transform import LogitTransform, observed_transform
from rlhf.models.prediction import Distribution
from rlhf.types import Tokens

BRIEF = {"train__max_steps": 2, "rl__iterations": 1, "train__eval_size": 2, "sampling__max_new_tokens": 4}
ENGINES = ["zero2_offload", "fsdp2"]


@pytest.mark.parametrize(
    ("case", "lora", "engines"),
    [
        ("qwen3_5_moe", None, ENGINES),
        *kit.long(*((case, None, ENGINES) for case in families.RECENT if case != "qwen3_5_moe")),
        *kit.long(*((case, {}, [*ENGINES, "zero3", "ddp"]) for case in families.RECENT)),
        *kit.long(*((case, None, ["zero3"]) for case in ("qwen3_5_moe", "gpt_oss", "gemma4", "gemma2", "mamba2"))),
    ],
)
def test_two_ranks_give_one_processs_update(on_two_ranks, job, alone, recent, case, lora, engines):
    overrides = {"model__name": recent(case), "model__lora": lora, "rl__algorithm": "grpo", "rl__rollouts": 8}
    overrides |= {"rl__epochs": 1, "memory__gradient_checkpointing": lora is not None}
    on_two_ranks(*(job(engine, engine, **overrides) for engine in engines))
    alone("one", **overrides)
    assert all(kit.largest_gap("one", engine) < 2e-5 for engine in engines)
    batch = kit.random_batch(0, count=1)
    start, end = (
        kit.plain_logprobs(kit.plain(name), batch)
        for name in (recent(case), "fsdp2/model" if "fsdp2" in engines else "one/model")
    )
    assert (start - end).abs().max() > 1e-3


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_5", "olmo3"])
@pytest.mark.parametrize("key", ["parallel__tensor", "pipeline__stages"])
def test_what_cannot_be_split_is_refused(train, recent, no_weights, case, key):
    with pytest.raises(rlhf.InputError, match=r"a dense.* model on the fast path"):
        train("sft", model__name=recent(case), **{key: 2})


@pytest.mark.parametrize(
    "case", ["qwen3_moe", *kit.long("gpt_oss", "granitemoe", "qwen3_5_moe", "gemma4 with experts")]
)
def test_an_adapter_on_experts_loads_in_peft(train, recent, case):
    train(
        "sft",
        model={"name": recent(case), "lora": {"export": "adapter"}, "chat_format": "plain"},
        optimizer__lr=0.02,
        **BRIEF,
    )
    adapters, batch = load_file("run/model/adapter_model.safetensors"), kit.random_batch(0)
    assert all(weight.any() for weight in adapters.values()) and any(".experts." in name for name in adapters)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("run/model")
    ours = kit.load("run/checkpoints/000002")(batch).logprobs(Distribution(320))
    torch.testing.assert_close(ours, kit.plain_logprobs(theirs, batch).detach(), atol=1e-4, rtol=0)


def test_gemma_4s_new_tokens_reach_a_merged_export_and_are_refused_for_an_adapter(train, recent):
    model = {"name": recent("gemma4"), "added_tokens": ["<plan>"], "chat_format": "plain"}
    with pytest.raises(rlhf.InputError, match="an adapter cannot hold their embeddings"):
        train("sft", model=model | {"lora": {"export": "adapter"}})
    train("sft", model=model | {"lora": {}}, **BRIEF)
    batch = [Tokens.of([5, 320, 7], [8, 9])]
    ours = kit.load("run/checkpoints/000002")(batch).logprobs(Distribution(320))
    torch.testing.assert_close(ours, kit.plain_logprobs(kit.plain("run/model"), batch).detach(), atol=1e-4, rtol=0)


@pytest.fixture
def wrapped():
    """Qwen3.5 as it was released: with a vision tower, a draft head that transformers skips, and a processor."""
    name = kit.make_model("base", "qwen3_5")
    save_file(load_file("base/model.safetensors") | {"mtp.fc.weight": torch.rand(4, 4)}, "base/model.safetensors")
    Path("base/preprocessor_config.json").write_text("{}")
    return name


def assert_wrapper_is_whole(folder, draft=True):
    before, after = load_file("base/model.safetensors"), load_file(f"{folder}/model.safetensors")
    assert after.keys() == before.keys() - ({"mtp.fc.weight"} if not draft else set())
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed and all(name.startswith(("model.language_model.", "lm_head.")) for name in changed)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert type(model).__name__ == model.config.architectures[0] and not any(report.values())
    assert Path(folder, "preprocessor_config.json").exists()


@pytest.mark.parametrize("lora", [None, {}])
def test_a_text_model_is_exported_in_its_wrapper(train, wrapped, cli, lora):
    train("sft", model={"name": wrapped, "lora": lora}, **BRIEF)
    assert_wrapper_is_whole("run/model")
    if lora is None:
        cli("export", "run/checkpoints/000002", "--output", "again")
        assert_wrapper_is_whole("again")
        train("sft", "onward", model__name="run/checkpoints/000002", **BRIEF)
        assert_wrapper_is_whole("onward/model")


def test_a_wrapper_that_was_given_in_python_stays_whole(recipe, wrapped):
    model = transformers.AutoModelForImageTextToText.from_pretrained(wrapped)
    rlhf.train(recipe("sft", **BRIEF), trainer="sft", model=model)
    assert_wrapper_is_whole("run/model", draft=False)


@pytest.mark.long
def test_a_sharded_run_exports_the_wrapper_too(on_two_ranks, job, wrapped):
    on_two_ranks(job("run", "fsdp2", "sft", model__name=wrapped))
    assert_wrapper_is_whole("run/model")


@pytest.mark.parametrize("kind", ["gemma4", "mistral3", *kit.long("llama4", "mllama")])
def test_other_wrappers_train_only_their_text_part_and_stay_whole(train, kind):
    inner = {"gemma4": "gemma4_text", "mistral3": "mistral", "llama4": "llama4_text", "mllama": "llama"}[kind]
    text = families.config_of(inner).to_dict()
    text |= {"model_type": "mllama_text_model", "cross_attention_layers": [1]} if kind == "mllama" else {}
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    vision |= {"num_global_layers": 1, "attention_heads": 2} if kind == "mllama" else {}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    kit.make_tokenizer().save_pretrained("base")
    assert train(model__name="base", rl__epochs=1, **BRIEF).metrics[-1]["policy/sampler_drift"] < 1e-4
    before, after = load_file("base/model.safetensors"), load_file("run/model/model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not any("vision" in name for name in changed) and after.keys() == before.keys()


@pytest.mark.parametrize(
    ("kind", "changes", "right"),
    [
        ("opt", {}, LogitTransform()),
        ("nemotron_h", {}, LogitTransform()),
        ("gemma2", {"final_logit_softcapping": 3.0}, LogitTransform(cap=3.0)),
        ("granite", {"logits_scaling": 8.0}, LogitTransform(scale=0.125)),
        ("cohere", {"logit_scale": 2.0}, LogitTransform(scale=2.0)),
    ],
)
def test_the_plain_path_learns_what_a_model_does_to_its_logits(recent, kind, changes, right):
    ours = kit.load(folder := recent(kind, **changes))
    assert isinstance(ours.head, FusedHead) and observed_transform(ours.model.config) == right
    assert max(kit.compare_with_plain(ours, kit.plain(folder), kit.random_batch(0))) < 1e-4


@pytest.mark.parametrize(
    "change", [lambda model, logits: logits.clamp(max=5), lambda model, logits: logits + model.lm_head.weight[0, 0]]
)
def test_a_model_that_does_anything_else_keeps_its_own_head(monkeypatch, change):
    forward = transformers.PhiForCausalLM.forward

    def changed(model, **inputs):
        output = forward(model, **inputs)
        output.logits = change(model, output.logits)
        return output

    assert observed_transform(families.config_of("phi")) == LogitTransform()
    monkeypatch.setattr(transformers.PhiForCausalLM, "forward", changed)
    monkeypatch.setattr(logit_transform, "_observed", {})
    assert observed_transform(families.config_of("phi")) is None


QUICK = ["nemotron_h", "gemma4_text", "qwen3_5_moe_text"]
EVERY_FAMILY = [*QUICK, *kit.long(*(kind for kind in families.FAMILIES if kind not in QUICK))]


@pytest.mark.parametrize("kind", EVERY_FAMILY)
def test_frozen_weights_are_16_bit_on_a_gpu_and_no_number_changes(recipe, kind, gpu):
    model = {"name": families.make_family("m", kind, torch.bfloat16), "lora": {}, "precision": "bf16"}
    logprobs, sizes = {}, {}
    for weights in ("auto", "fp32"):
        trainee = run.load(job := run.checked_job("rl", recipe(model=model | {"weights": weights})))
        sizes[weights], policy = sum(weight.nbytes for weight in trainee.model.parameters()), trainee.trainable()
        with torch.no_grad():
            logprobs[weights] = policy(kit.random_batch(0, count=2)).logprobs(Distribution(320))
    assert isinstance(policy.head, FusedHead) and torch.equal(logprobs["auto"], logprobs["fp32"])
    assert sizes["auto"] < (0.9 if kind in ("falcon", "llama4_text") else 0.7) * sizes["fp32"]
    assert sizes["auto"] <= sizes["fp32"] - 2 * (job.size.shrinkable + job.size.head * job.size.tables_shrink)


@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe_text", *kit.long(*(k for k in families.FAMILIES if k != "qwen3_5_moe_text"))]
)
def test_each_family_runs_on_a_gpu_with_no_fast_path_switched_off(train, kind, gpu, caplog):
    model = {"name": families.make_family("m", kind, torch.bfloat16), "lora": {}, "precision": "bf16"}
    last = train(model=model, rl={"algorithm": "grpo", "epochs": 1, "rollouts": 4}, **BRIEF).metrics[-1]
    assert last["policy/sampler_drift"] < 0.1 and "switched off" not in caplog.text


def test_wrong_linear_attention_kernels_are_switched_off(train, recent, gpu, caplog, monkeypatch):
    real = linear_attention.scan

    def runs_on(inputs, bounds, on_host):  # from one sequence into the next
        output, states = real(inputs, bounds[:: len(bounds) - 1], on_host[:: len(bounds) - 1])
        return output, states.expand(len(bounds) - 1, *states.shape[1:])

    monkeypatch.setattr(linear_attention, "scan", runs_on)
    name = recent("qwen3_5")
    weights = load_file(f"{name}/model.safetensors")
    slow = {key: torch.full_like(value, -6) for key, value in weights.items() if key.endswith("A_log")}
    folder = kit.stored_in(torch.float32, name, "slow")  # its states decay slowly, as some of a real model's do
    save_file(weights | slow, f"{folder}/model.safetensors")
    train("sft", model={"name": folder, "precision": "bf16"}, train__max_steps=1, train__eval_size=1)
    assert "`linear_attention` is switched off" in caplog.text


def test_a_run_says_what_it_does_without(recipe, recent, no_weights, caplog, monkeypatch):
    run.checked_job("rl", recipe(model__name=recent("qwen3_5")))
    assert "plain" not in caplog.text.replace("plain format", "")
    run.checked_job("rl", recipe(model__name=recent("olmoe")))
    assert "(olmoe) runs on the plain path" in caplog.text and "routing is not replayed" in caplog.text
    run.checked_job("sft", recipe("sft", model={"name": recent("falcon"), "lora": {}, "quantize": "4bit"}))
    assert "100% of its blocks' weights cannot be stored in fewer bits" in caplog.text
    with simulated_gpu(), monkeypatch.context() as patch:
        patch.setattr(linear_attention, "is_installed", lambda: False)
        run.checked_job("rl", recipe(model__name=recent("qwen3_5")))
    assert "rlhf-toolkit[linear-attention]" in caplog.text


@pytest.mark.long
def test_a_real_mixture_of_experts_learns_the_sums():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    overrides = {"output_dir": "run", "model.name": name, "model.lora.export": "adapter"}
    overrides |= {"rl.iterations": 6, "train.eval_size": 64}
    first, *_, last = rlhf.train(load_config(["math_demo"], overrides)).metrics
    assert last["reward/parts/correct"] > max(0.85, first["reward/parts/correct"] + 0.15)
    assert last["policy/sampler_drift"] < 2e-3
