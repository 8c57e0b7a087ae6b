"""Products in 16 bits, and the weights that they keep."""

import kit
import pytest
import torch
from kit import compare_with_plain, load, plain
from torch.testing import assert_close

from rlhf.backends.cpu import matmuls
from rlhf.config.schema import Model
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.layers import linear
from rlhf.models.weights import tuning
from rlhf.models.weights.precision import FP32, Precision


@torch.no_grad()
def test_16_bit_products_keep_the_smallest_lora_update(tiny):
    model, settings = loading.load_language_model(describe(tiny())), Model(lora={"r": 4})
    loading.as_language_model(model, Precision("bf16"))
    tuning.add_lora(model, settings.lora, settings)
    loading.as_language_model(model, Precision("bf16"))
    layer, inputs = model.gpt_neox.layers[0].mlp.dense_h_to_4h, torch.ones(1, 32)
    before = layer(inputs)
    layer.lora_A.default.weight.fill_(1 / 32)
    layer.lora_B.default.weight.fill_(1e-4 / 4 / layer.scaling["default"])
    assert_close(layer(inputs) - before, torch.full_like(before, 1e-4), atol=1e-6, rtol=0)


def test_only_so_many_weights_are_prepacked(tiny, monkeypatch, either_kernels):
    monkeypatch.setattr(matmuls, "_prefers_onednn", lambda left: True)
    monkeypatch.setattr(linear, "MOST_PREPACKED_BYTES", 20_000)
    model = load(tiny())
    layers = [module for module in model.modules() if hasattr(module, "compute_copy")]
    with linear.prepacking(model):
        assert 10_000 < sum(layer.weight.nbytes for layer in layers if layer.compute_copy.prepacked) <= 20_000
    assert not any(layer.compute_copy.prepacked for layer in layers)


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama"])
@pytest.mark.parametrize(("name", "tolerance"), [("bf16", 0.04), ("fp16", 0.005)])
def test_16_bit_products_stay_near_fp32(tiny, kind, name, tolerance, monkeypatch, either_kernels):
    monkeypatch.setattr(matmuls, "_CACHED_NUMBERS", 2000)
    errors = kit.comparison_for(tiny(kind), 2)(load(tiny(kind), Precision(name)))
    assert 1e-5 < max(errors) < tolerance


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama", "gemma2"])
def test_int16_products_stay_nearer_still(tiny, kind, monkeypatch, cpp):
    monkeypatch.setattr(matmuls, "_CACHED_NUMBERS", 2000)
    monkeypatch.setattr("rlhf.backends.base.CHUNK_LOGITS", 1)
    errors = compare_with_plain(load(tiny(kind), Precision("int16")), plain(tiny(kind)), kit.random_batch(2, count=30))
    assert 1e-5 < max(errors) < 1e-3


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2"])
def test_replaced_modules_keep_the_parameters_their_names_and_the_random_state(tiny, kind):
    model = loading.load_language_model(describe(tiny(kind)))
    before, state = list(model.named_parameters(remove_duplicate=False)), torch.get_rng_state()
    loading.as_language_model(model, FP32)
    after = list(model.named_parameters(remove_duplicate=False))
    assert [(name, id(weight)) for name, weight in after] == [(name, id(weight)) for name, weight in before]
    assert torch.equal(torch.get_rng_state(), state) and not any(module.training for module in model.modules())


def test_int16_spares_the_last_projection_into_neoxs_attention(tiny, cpp):
    modules = load(tiny(), Precision("int16")).model.named_modules()
    exact = [name for name, module in modules if hasattr(module, "compute_copy") and not module.compute_copy.int16]
    assert exact == ["gpt_neox.layers.1.attention.query_key_value"]
