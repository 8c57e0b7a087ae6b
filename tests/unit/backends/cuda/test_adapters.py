"""LoRA on the simulated GPU: trained beside the 16-bit weights, and merged into them for decoding."""

import kit
import pytest
import torch
from simulated_cuda import counting

from rlhf.backends import backend_for
from rlhf.config.lora import Lora
from rlhf.config.schema import Model
from rlhf.models.io.loading import as_language_model
from rlhf.models.layers import projections
from rlhf.models.weights import storage, tuning
from rlhf.models.weights.precision import Precision

FAST = Precision("bf16", half_attention=True)


@pytest.fixture
def adapted(tiny, gpu):
    """Gives a model whose adapters change each weight by about `size` of itself, and a layer's attention."""

    def build(size):
        torch.manual_seed(0)
        body = kit.plain(tiny("qwen2", hidden_size=128)).requires_grad_(False).to(gpu)
        as_language_model(body, FAST)
        storage.downcast_frozen(body, torch.bfloat16, tables=False)
        tuning.add_lora(body, Lora(r=1), Model())
        for name, weight in body.named_parameters():
            if weight.requires_grad:
                weight.data = torch.randn(weight.shape, device=gpu) * (0.15 * size if "lora_B" in name else 1)
        return as_language_model(body, FAST), body.model.layers[0].self_attn

    return build


@torch.no_grad()
def effect_of(model, attention, merges):
    """Returns what the adapters add to some outputs, as a multiple of what they should add."""
    layers = [attention.q_proj, attention.k_proj, attention.v_proj]
    inputs = torch.randn(512, 128, device=model.device).bfloat16()
    base = torch.cat([inputs.float() @ each.weight.float().t() + each.bias for each in layers], 1)
    update = torch.cat([inputs.float() @ each.get_delta_weight(*each.active_adapters).t() for each in layers], 1)
    with projections.merging(model if merges else torch.nn.Identity()), counting() as tally:
        found = projections.project(layers, inputs)
    assert (tally.matmuls.total() == 1) == merges
    return float(((found - base) * update).sum() / update.square().sum())


@pytest.mark.parametrize("merges", [True, False])
@pytest.mark.parametrize("size", [0.1, 2e-4])
def test_an_update_far_under_the_rounding_of_16_bits_still_has_its_effect(adapted, merges, size):
    assert effect_of(*adapted(size), merges) == pytest.approx(1, abs=0.15)


def test_merging_follows_an_update_and_leaves_the_weights_alone(adapted):
    model, attention = adapted(0.1)
    before = attention.q_proj.weight.clone()
    effect_of(model, attention, merges=True)
    for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
        weight.data.neg_()
    assert effect_of(model, attention, merges=True) == pytest.approx(1, abs=0.02)
    assert torch.equal(attention.q_proj.weight, before)


def test_a_model_too_large_to_hold_twice_is_not_merged(adapted, monkeypatch):
    model, attention = adapted(0.1)
    monkeypatch.setattr(backend_for(), "total_memory", lambda: 500_000)
    with torch.no_grad(), projections.merging(model):
        assert attention.q_proj.base_layer.compute_copy.merged is None
