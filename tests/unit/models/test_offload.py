"""A frozen model that waits on the host."""

import kit
import torch
from kit import load

from rlhf.models.prediction import Distribution
from rlhf.models.weights.offload import FrozenModel


@torch.no_grad()
def test_an_offloaded_model_visits_a_block_at_a_time(tiny, cpu, monkeypatch):
    model, batch = load(tiny()), kit.random_batch(0)
    expected = model(batch).logprobs(Distribution(320))
    home = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    monkeypatch.setattr(FrozenModel, "_fetch", lambda self, tensor: tensor.clone())
    away = []
    layer = model.model.gpt_neox.layers[0].mlp.dense_h_to_4h
    with FrozenModel(model, cpu, offload=True).in_use():
        layer.register_forward_pre_hook(
            lambda *_: away.extend(n for n, p in model.named_parameters() if p.data_ptr() != home[n])
        )
        assert torch.equal(model(batch).logprobs(Distribution(320)), expected)
    assert [name for name in away if ".layers." in name] == [
        f"model.gpt_neox.layers.0.mlp.dense_h_to_4h.{p}" for p in ("weight", "bias")
    ]
    assert home == {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
