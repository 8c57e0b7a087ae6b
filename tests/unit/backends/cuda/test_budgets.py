"""What a layer may launch and move on a GPU. A step's time follows from these counts."""

from contextlib import ExitStack

import kit
import pytest
import torch
from simulated_cuda import counting

from rlhf.config.lora import Lora
from rlhf.config.schema import Model
from rlhf.models.io.loading import as_language_model
from rlhf.models.layers.linear import copy_holders
from rlhf.models.layers.projections import merging
from rlhf.models.prediction import Distribution
from rlhf.models.weights import storage, tuning
from rlhf.models.weights.precision import Precision
from rlhf.types import Tokens

FAST = Precision("bf16", half_attention=True)
WIDTH, ROWS = 64, 8
WEIGHTS = 12 * WIDTH**2  # of one layer


@pytest.fixture
def per_layer(tiny, gpu):
    """Returns the launches and bytes that one more layer adds to a piece of work, the second time that it runs."""

    def count(layers, lora, prepare):
        sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": layers}
        body = kit.plain(tiny("qwen3", **sizes)).to(gpu)
        if lora:
            as_language_model(body.requires_grad_(False), FAST)
            storage.downcast_frozen(body, torch.bfloat16, tables=False)
            tuning.add_lora(body, Lora(r=2), Model())
            for adapter in (weight for weight in body.parameters() if weight.requires_grad):
                adapter.data = adapter.data.float()
        work = prepare(as_language_model(body, FAST))
        work()
        with counting() as tally:
            work()
        return tally.launches, tally.read.total() + tally.written.total()

    def difference(lora, prepare):
        (fewer, less), (launches, moved) = (count(layers, lora, prepare) for layers in (2, 3))
        return (launches - fewer).total(), moved - less

    return difference


@pytest.mark.parametrize("lora", [False, True])
def test_a_decoding_layer_reads_its_weights_once_in_ten_kernels(per_layer, lora):
    def prepare(model):
        decoder = model.decoder(ROWS, 8)
        decoder.cache.backend.switch_off("cuda_graphs")
        decoder.add([[5]] * ROWS)
        stack.enter_context(merging(model))
        return lambda: decoder.step(torch.zeros(ROWS, dtype=torch.long, device=model.device))

    with torch.no_grad(), ExitStack() as stack:
        launches, moved = per_layer(lora, prepare)
    assert launches <= 10 and moved <= 2 * WEIGHTS + 100 * ROWS * WIDTH + ROWS * 8192 * 4  # the last is the page table


def _micro_batch(tokens):
    def prepare(model):
        for layer in copy_holders(model):
            layer.accumulates = True
        batch = [Tokens.of([5], [6] * tokens)]
        return lambda: model(batch).loss(Distribution(320), lambda chunk, _: chunk.sum())[0].backward()

    return prepare


@pytest.mark.parametrize(("lora", "launches", "per_weight", "per_token"), [(False, 40, 12.5, 300), (True, 105, 7, 400)])
def test_a_training_layer_moves_each_gradient_once(per_layer, lora, launches, per_weight, per_token):
    (found, short), (_, long) = (per_layer(lora, _micro_batch(tokens)) for tokens in (10, 20))
    assert found <= launches and 2 * short - long <= per_weight * WEIGHTS and long - short <= per_token * 10 * WIDTH
