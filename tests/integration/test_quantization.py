"""QLoRA, and checkpoints that are quantized already."""

import json
import shutil
import sys
from pathlib import Path

import kit
import pytest
import torch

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


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes"])
def test_a_quantized_checkpoint_is_refused_by_name(train, tiny, no_weights, method):
    file = Path(shutil.copytree(tiny("llama"), "small"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": method}}))
    with pytest.raises(rlhf.InputError, match=rf"small is already quantized \({method}\).*model\.quantize: 4bit"):
        train(model__name="small", model__lora={})
