"""Mixtures of experts, hybrids and the other recent families against transformers, on a CPU and the simulated GPU."""

import contextlib
import functools

import families
import kit
import numpy as np
import pytest
import torch
from kit import decoding_error, load, plain
from simulated_cuda import counting, simulated_gpu

from rlhf.backends import backend_for
from rlhf.config.schema import Model
from rlhf.models.forward.packed_model import CachedDecoder
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.prediction import Distribution
from rlhf.models.structure import expert_stacks, layer_kinds
from rlhf.models.weights import tuning
from rlhf.models.weights.precision import FP32, Precision
from rlhf.types import Tokens

PROMPT = list(range(5, 75))  # longer than a window, and than a chunk of the delta rule
BATCH = [
    *(Tokens.of(PROMPT, reply) for reply in ([1, 2, 3], [1, 2, 4, 5], [9])),
    Tokens.of(PROMPT[:7], [3, 4]),
    Tokens.of([6], [8]),
    *kit.random_batch(1, count=2),
]
MIXTURES = ["qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma4 with experts"]
each_family = pytest.mark.parametrize("case", families.RECENT)


@functools.cache
def expected(folder):
    """transformers' log-probs, and each weight's gradient."""
    model = plain(folder)
    logprobs = kit.plain_logprobs(model, BATCH)
    (logprobs * slopes(logprobs)).sum().backward()
    return logprobs.detach(), {name: weight.grad for name, weight in model.named_parameters()}


def slopes(logprobs):
    return torch.arange(len(logprobs), device=logprobs.device).cos()


def trained(model):
    prediction = model(BATCH)
    weights = slopes(prediction.targets)
    loss, logprobs = prediction.loss(Distribution(320), lambda chunk, rows: chunk @ weights[rows])
    loss.backward()
    gradients = {name: weight.grad.cpu() for name, weight in model.model.named_parameters() if weight.requires_grad}
    return logprobs.cpu(), gradients


def assert_close(found, right, tolerance=1e-4):
    """Each weight is compared alone, so that a small one cannot hide behind the embeddings."""
    assert (found[0] - right[0]).abs().max() < tolerance and found[1].keys() == right[1].keys()
    errors = {name: float((found[1][name] - own).norm() / (own.norm() + 1e-2)) for name, own in right[1].items()}
    assert max(errors.values()) < tolerance, max(errors.items(), key=lambda item: item[1])


@each_family
@pytest.mark.parametrize("place", ["cpu", "gpu", *kit.long("checkpointed", "checkpointed gpu", "reference")])
def test_training_and_decoding_equal_transformers(recent, case, place):
    right, theirs = expected(recent(case)), plain(recent(case))
    with simulated_gpu() if "gpu" in place else contextlib.nullcontext("cpu") as device:
        ours = load(recent(case)).to(device)
        if "checkpointed" in place:
            tuning.use_gradient_checkpointing(ours.model)
        with backend_for().only() if place == "reference" else contextlib.nullcontext():
            assert_close(trained(ours), right)
            assert isinstance(ours.decoder(1, 50), CachedDecoder)
            assert decoding_error(ours, theirs, BATCH[1:]) < 1e-4


@each_family
def test_changing_one_sequence_changes_nothing_in_its_neighbours(recent, case):
    model, (first, middle, last) = load(recent(case)), (Tokens.of([start] * 9, [7, 8, 9]) for start in (10, 20, 30))
    other = Tokens.of([21, *range(100, 108)], [4, 5, 6])
    with torch.no_grad(), backend_for().only():
        before, after = (model([first, each, last]).logprobs(Distribution(320)).view(3, 3) for each in (middle, other))
    assert (before - after)[::2].abs().max() < 1e-5 < 0.01 < (before - after)[1].abs().max()


@each_family
def test_the_description_of_each_layer_is_what_the_model_has(recent, case):
    model = load(recent(case))
    decoder = model.decoder(1, 8)
    with torch.no_grad():
        decoder.add([[5, 6, 7]])
    for index, (kind, layer) in enumerate(zip(layer_kinds(model.model.config), model.model.model.layers, strict=True)):
        keys = decoder.cache.layers.get(index)
        assert kind.kv_width == (0 if keys is None else keys.shape[2] * keys.shape[4])
        assert kind.state == sum(state.numel() for state in decoder.cache.states.get(index, ()))
        assert (kind.mixer == "linear") == hasattr(layer, "linear_attn")
        assert (kind.mlp != "dense") == any(map(expert_stacks, layer.modules()))


def with_adapters(model, rank):
    torch.manual_seed(0)
    settings = Model(lora={"r": rank})
    tuning.freeze(model, settings, has_new_tokens=False)
    tuning.add_lora(model, settings.lora, settings)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight, std=0.05)
    return model


@pytest.mark.parametrize(("case", "rank"), list(zip(MIXTURES, [3, 8, 8, 1], strict=True)))
def test_adapters_on_experts_compute_what_peft_does(recent, case, rank):
    theirs = with_adapters(plain(recent(case)), rank)
    logprobs = kit.plain_logprobs(theirs, BATCH)
    (logprobs * slopes(logprobs)).sum().backward()
    right = logprobs.detach(), {name: w.grad for name, w in theirs.named_parameters() if w.requires_grad}
    assert any(".experts." in name for name in right[1])
    ours = with_adapters(loading.load_language_model(describe(recent(case))), rank)
    assert_close(trained(loading.as_language_model(ours, FP32)), right)


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_5_moe"])
def test_the_16_bit_kernels_give_the_gradients_of_their_references_and_never_wait(recent, case, gpu):
    """Every token takes all the experts here, so that rounding cannot change its route."""
    folder, precision = recent(case, num_experts_per_tok=4), Precision("bf16", half_attention=True)
    model, asked = load(folder, precision).to(gpu), set()
    with backend_for().noting(asked), counting() as tally:
        model(BATCH).loss(Distribution(320), lambda chunk, _: chunk.sum())[0].backward()
    assert not tally.syncs and tally.launches["_grouped_mm"] == 2 * 6
    assert {"flash_attention", "grouped_matmuls", *["linear_attention"] * ("qwen" in case)} <= asked
    fast = trained(model.zero_grad() or model)
    with backend_for().only():
        reference = trained(model.zero_grad() or model)
    assert_close(fast, reference, tolerance=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_sequences_in_any_order_and_number_keep_their_own_states(recent, seed):
    random, model, theirs = np.random.default_rng(seed), load(recent("qwen3_5")), plain(recent("qwen3_5"))
    prompts = [random.integers(2, 4, size=random.integers(1, 6)).tolist() for _ in range(9)]
    decoder, live = model.decoder(4, 40), []
    with torch.no_grad():
        while prompts or live:
            new, prompts = prompts[: decoder.room], prompts[decoder.room :]
            decoder.add(new)
            live += new
            found = decoder.step(torch.tensor([ids[-1] for ids in live]))[1]
            right = torch.stack([theirs(input_ids=torch.tensor([ids])).logits[0, -1] for ids in live])
            torch.testing.assert_close(found, right, atol=1e-4, rtol=0)
            decoder.keep(kept := random.permutation(len(live))[: random.integers(len(live))].tolist())
            live = [[*live[row], int(random.integers(320))] for row in kept]
