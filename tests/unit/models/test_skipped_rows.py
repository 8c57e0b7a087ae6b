"""The first and the last layer skip rows, and no result changes."""

import kit
import pytest
import torch
from kit import compare_with_plain, load, plain

from rlhf.backends.cpu import attention
from rlhf.config.schema import Model
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.prediction import Distribution
from rlhf.models.structure import layer_stacks
from rlhf.models.weights import tuning
from rlhf.models.weights.precision import FP32
from rlhf.types import Tokens


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "qwen3"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_last_layer_that_skips_the_prompt(tiny, kind, checkpointing, monkeypatch, either_kernels):
    monkeypatch.setattr(attention, "TILE", 4)
    prompt, ours, widths = list(range(5, 45)), load(tiny(kind)), []
    batch = [Tokens.of(prompt, [1, 2, 3]), Tokens.of(prompt, [1, 4]), Tokens.of(prompt[:9], [3] * 11)]
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    for layer in layer_stacks(ours.model)[0]:
        next(layer.mlp.children()).register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert max(compare_with_plain(ours, plain(tiny(kind)), batch)) < 1e-4
    assert widths[:2] == [40 + 2 + 10, 3 + 11]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("kind", "changes", "skipping"),
    [
        ("gpt_neox", {}, {"query_key_value", "dense_h_to_4h", "dense_4h_to_h"}),
        ("gpt_neox", {"use_parallel_residual": False}, {"query_key_value"}),
        ("gpt_neox", {"num_hidden_layers": 1}, set()),
        ("qwen3", {}, {"q_proj", "k_proj", "v_proj"}),
        ("phi3", {}, {"qkv_proj"}),
        ("gpt2", {}, set()),
    ],
)
def test_the_first_layer_reads_a_repeated_token_once(tiny, kind, changes, skipping, checkpointing):
    ours, widths = load(tiny(kind, **changes)), {}
    batch = [Tokens.of([5, 6, 5, 5, 7] * 3, [6, 7, 5, 8, 1]), Tokens.of([7, 6], [5, 5, 6, 9])]
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    for name, module in layer_stacks(ours.model)[0][0].named_modules():
        if hasattr(module, "compute_copy"):
            module.register_forward_pre_hook(lambda _, inputs, name=name: widths.update({name: inputs[0].shape[1]}))
    assert max(compare_with_plain(ours, plain(tiny(kind, **changes)), batch)) < 1e-4
    assert {name.split(".")[-1] for name, width in widths.items() if width == 4} == skipping


@pytest.mark.parametrize("kind", ["gpt_neox", "llama"])
def test_skipping_rows_leaves_the_gradients_of_adapters_as_they_are(tiny, kind):
    ours, theirs, settings = loading.load_language_model(describe(tiny(kind))), plain(tiny(kind)), Model(lora={"r": 4})
    loading.as_language_model(ours, FP32)
    for model in (ours, theirs):
        torch.manual_seed(0)
        tuning.add_lora(model, settings.lora, settings)
        for name, parameter in model.requires_grad_().named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)
    batch = [Tokens.of([5, 6, 5, 5, 7] * 3, [6, 7, 5, 8, 1])]
    assert max(compare_with_plain(loading.as_language_model(ours, FP32), theirs, batch)) < 1e-4


@torch.no_grad()
def test_a_copy_of_a_model_skips_its_own_rows(tiny):
    model, batch = load(tiny()), kit.random_batch(6)
    twin = tuning.frozen_copy(model, share=False)
    expected = model(batch).logprobs(Distribution(320))
    model(batch[:2])
    assert torch.equal(twin(batch).logprobs(Distribution(320)), expected)
