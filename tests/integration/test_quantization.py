"""QLoRA, and checkpoints that are quantized already."""

import json
import shutil
import sys
from pathlib import Path

import families
import kit
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rlhf
from rlhf.jobs import run
from rlhf.models.layers.quantization import BYTES_PER_WEIGHT, QuantizedLinear, bitsandbytes
from rlhf.models.prediction import Distribution

QLORA = {"model__lora": {}, "model__quantize": "4bit"}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def rounded(model):
    """A plain model with the values that 4 bits leave."""
    functional = bitsandbytes().functional
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".layers." in name:
            layer.weight.data = functional.dequantize_4bit(
                *functional.quantize_4bit(layer.weight.data, quant_type="nf4")
            )
    return model


def test_gradients_are_right_after_a_pass_without_them(recipe, tiny):
    name, batch = tiny("gpt_neox", **WIDE), kit.random_batch(0)
    trainee = run.load(run.checked_job("sft", recipe("sft", **QLORA, model__name=name, model__chat_format="plain")))
    ours, theirs = trainee.trainable(), rounded(kit.plain(name))
    with torch.no_grad():
        ours(batch)
    for model in (ours.model, theirs):
        model.requires_grad_(False).get_input_embeddings().requires_grad_(True)
    assert max(kit.compare_with_plain(ours, theirs, batch)) < 1e-4
    layers = [layer for layer in ours.modules() if isinstance(layer, QuantizedLinear)]
    assert len(layers) == 8
    for layer in layers:
        assert layer.weight.nbytes + layer.scales.nbytes == BYTES_PER_WEIGHT * layer.in_features * layer.out_features


@pytest.mark.parametrize("sizes", [WIDE, {}])  # rows of whole blocks, and not
def test_the_export_is_the_trained_model_and_a_resume_is_exact(recipe, train, tiny, sizes):
    settings = QLORA | {"model__name": tiny("llama", **sizes), "rl__algorithm": "grpo", "rl__epochs": 1}
    train(output="resumed", rl__iterations=1, **settings)
    with pytest.raises(rlhf.InputError, match=r"`model\.quantize` was '4bit'"):
        train(output="resumed", train__resume=True, **settings | {"model__quantize": None})
    train(output="resumed", train__resume=True, **settings)
    job = run.checked_job("rl", recipe(**settings))
    trainee = run.load(job)
    loop = run.assemble(job, trainee)
    with loop.reporter.running("iteration", 2, 0):
        loop.run()
    assert kit.untimed("run")[-1] == kit.untimed("resumed")[-1] and abs(kit.untimed("run")[0]["eval/kl"]) < 1e-4
    with torch.no_grad():
        trained = loop.algorithm.model.language_model(batch := kit.random_batch(0)).logprobs(Distribution(320))
        exported = kit.plain_logprobs(kit.plain("resumed/model"), batch)
        start = kit.plain_logprobs(rounded(kit.plain(settings["model__name"])), batch)
    assert (trained - exported).abs().max() < 1e-4 < (trained - start).abs().mean()


def test_what_cannot_be_quantized_is_refused_by_name(train, tiny, no_weights, monkeypatch):
    with pytest.raises(rlhf.InputError, match="`quantize` needs `lora`"):
        train(model__quantize="4bit")
    with pytest.raises(rlhf.InputError, match="where this is gpt2"):
        train(**QLORA, model__name=tiny("gpt2"))
    Path("zero.json").write_text('{"zero_optimization": {"stage": 2}}')
    with pytest.raises(rlhf.InputError, match=r"4bit` needs one process, or .* configs/ddp\.yaml"):
        train(**QLORA, train__deepspeed="zero.json")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(rlhf.InputError, match=r"needs bitsandbytes \(pip install"):
        train(**QLORA)


QUICK = ["gpt_oss", "nemotron_h"]


@pytest.mark.parametrize(
    "kind", [*QUICK, *kit.long(*sorted(families.FAMILIES.keys() - {*QUICK, "gpt2", "rwkv", "falcon"}))]
)
def test_each_family_trains_in_4_bits_and_exports_what_it_trained(recipe, kind):
    settings = {"model__name": families.make_family("base", kind), "rl__iterations": 1, "rl__epochs": 1}
    job = run.checked_job("rl", recipe(**QLORA, **settings, train__batch_size=8, train__eval_size=1))
    trainee = run.load(job)
    packed = sum(weight.numel() for weight in trainee.model.parameters() if weight.dtype == torch.uint8)
    assert 2 * packed == job.size.shrinkable > job.size.blocks / 4
    loop = run.assemble(job, trainee)
    with loop.reporter.running("iteration", 1, 0):
        loop.run()
    assert kit.untimed("run")[-1]["policy/sampler_drift"] < 1e-4 < kit.untimed("run")[-1]["grad_norm"]
    with torch.no_grad():
        trained = loop.algorithm.model.language_model(batch := kit.random_batch(0)).logprobs(Distribution(320))
        run._export(job, trainee, loop, loop.reporter.folder, 1)
        assert (trained - kit.plain_logprobs(kit.plain("run/model"), batch)).abs().max() < 1e-3


def declare(folder, **quantization):
    file = Path(folder, "config.json")
    values = {key: value for key, value in json.loads(file.read_text()).items() if key != "dtype"}
    file.write_text(json.dumps(values | {"quantization_config": quantization}))


def released_as(method):
    """Writes a checkpoint in the published layout to `small`, and the numbers that it stands for to `full`."""
    kind = {"mxfp4": "gpt_oss", "fp8": "qwen3_moe", "bitsandbytes": "llama"}[method]
    shutil.copytree(families.make_family("full", kind, torch.bfloat16), "small")
    small, full = load_file("full/model.safetensors"), load_file("full/model.safetensors")
    full = {name: weight.clone() for name, weight in full.items()}
    for name, weight in list(full.items()):
        if method == "mxfp4" and weight.ndim == 3:  # two 4-bit floats to a byte, and a power of two for each 32
            codes = torch.randint(16, weight.mT.shape).unflatten(2, (-1, 32))
            exponents = torch.randint(-6, -3, codes.shape[:3])
            values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
            full[name] = (values * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous().bfloat16()
            small[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            small[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
            del small[name]
        elif method == "fp8" and name.endswith("_proj.weight"):
            small[name] = (weight * 64).to(torch.float8_e4m3fn)
            small[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 64)
            full[name] = small[name].bfloat16() / 64
    if method == "bitsandbytes":
        bitsandbytes()
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained("full", quantization_config=settings)
        model.save_pretrained("small")
        full = model.dequantize(torch.bfloat16).state_dict()
    else:
        save_file(small, "small/model.safetensors")
        declare("small", quant_method=method, **{"weight_block_size": [16, 16]} if method == "fp8" else {})
    save_file({name: weight.clone() for name, weight in full.items()}, "full/other.safetensors")
    Path("full/other.safetensors").replace("full/model.safetensors")


@pytest.mark.parametrize("method", ["mxfp4", "fp8", "bitsandbytes"])
def test_a_checkpoint_that_was_released_quantized_trains_as_the_numbers_it_stands_for(train, caplog, method):
    released_as(method)
    for name in ("small", "full"):
        train("sft", f"from-{name}", model={"name": name, "lora": {}}, train__max_steps=2, optimizer__eps=1e-4)
    assert f"small is stored as {method}" in caplog.text and kit.largest_gap("from-small", "from-full") < 1e-5
    assert "quantization_config" not in Path("from-small/model/config.json").read_text()


def test_an_adapter_on_the_released_gpt_oss_loads_in_peft_and_here(train, gpu):
    released_as("mxfp4")
    model = {"name": "small", "lora": {"export": "adapter"}, "precision": "bf16", "quantize": "4bit"}
    train("sft", model=model | {"chat_format": "plain"}, train__max_steps=1, train__eval_size=1, optimizer__lr=0.02)
    theirs, batch = peft.PeftModel.from_pretrained(kit.plain("full"), "run/model"), kit.random_batch(0, count=2)
    ours = kit.load("run/model").to(gpu)(batch).logprobs(Distribution(320)).cpu()
    assert (ours - kit.plain_logprobs(theirs, batch)).abs().max() < 1e-3


def test_a_checkpoint_that_cannot_be_dequantized_is_refused_by_name(train, tiny, no_weights):
    declare(shutil.copytree(tiny("llama"), "small"), quant_method="gptq")
    with pytest.raises(rlhf.InputError, match=r"small is already quantized \(gptq\).*model\.quantize: 4bit"):
        train(model__name="small", model__lora={})
