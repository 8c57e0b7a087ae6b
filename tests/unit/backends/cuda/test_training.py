"""Training and scoring on the simulated GPU: the fused paths against transformers, and the budgets of a step."""

import logging

import kit
import numpy as np
import pytest
import torch
from simulated_cuda import counting, simulated_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from reward_models.classifier import ClassifierScorer
from rlhf.backends import backend_for
from rlhf.backends.attention import PaddedAttention
from rlhf.config.rewards.model import ModelReward
from rlhf.config.schema import Memory, Model
from rlhf.jobs.inference import InferenceModel
from rlhf.models.io import loading
from rlhf.models.layers.layout import shared_rows
from rlhf.models.prediction import Distribution
from rlhf.models.weights import precision, tuning
from rlhf.models.weights.precision import Precision
from rlhf.training.engines.base import Engine
from rlhf.types import Prompt, Record, Tokens

WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "gpt_neox": {},
    "gpt2": {},
    "llama": {"sliding_window": 3},  # which it ignores
    "mistral": {"sliding_window": 3},
    "qwen2": WINDOWS,
    "qwen3": WINDOWS,
    "phi3": {"partial_rotary_factor": 0.5},
    "gemma3_text": {},
}
BATCH = kit.random_batch(1, count=3)
BATCH.append(Tokens.of(BATCH[0].ids[:-2], [7, 8, 9]))


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_trains_as_transformers_does(tiny, kind):
    folder, weights = tiny(kind, **FAMILIES[kind]), torch.randn(sum(len(t.targets) for t in BATCH))
    theirs = kit.plain(folder)
    expected = kit.plain_logprobs(theirs, BATCH, 0.7)
    (weights * expected).sum().backward()
    with simulated_gpu() as gpu:
        slopes = weights.to(gpu)
        ours = kit.load(folder, Precision("fp16", half_attention=True)).to(gpu)
        with counting() as tally:
            loss, logprobs = ours(BATCH).loss(Distribution(320, 0.7), lambda chunk, rows: chunk @ slopes[rows])
            loss.backward()
    assert tally.launches["_varlen_attn"] == tally.launches["_varlen_attn_backward"] == 2 and not tally.syncs
    assert (logprobs - expected).abs().max() < 0.01 and kit.gradient_error(ours.model, theirs) < 0.01


@pytest.mark.parametrize("seed", range(9))
def test_flash_attention_reads_shared_beginnings_windows_and_grouped_heads(gpu, seed):
    random, window = np.random.default_rng(seed), [None, 1, 5][seed % 3]
    rows = shared_rows([random.choice(2, random.integers(1, 20), p=[0.8, 0.2]) for _ in range(1 + seed)])
    count = max(own[-1] for own in rows) + 1
    inputs = [backend_for().upload(random.normal(size=(count, heads, 8)), torch.float32) for heads in (4, 2, 2)]

    def run(attend, dtype):
        leaves = [tensor.half().to(dtype).requires_grad_() for tensor in inputs]
        output = attend(*leaves, 0.4, window).float()
        return [part.float().cpu() for part in (output, *torch.autograd.grad(output.sin().sum(), leaves))]

    flash, plain = run(backend_for().attention(rows), torch.float16), run(PaddedAttention(rows, gpu), torch.float32)
    assert all((ours - right).abs().max() < 0.02 for ours, right in zip(flash, plain, strict=True))


def test_checkpointing_that_comes_before_the_fusing_keeps_attention_in_16_bits(tiny, gpu):
    """A resumed run and a separate critic take the two in this order."""
    tuning.use_gradient_checkpointing(body := kit.plain(tiny("llama")).to(gpu))
    model = loading.as_language_model(body, Precision("bf16", half_attention=True))
    with counting() as tally:
        model(BATCH).loss(Distribution(320), lambda chunk, _: chunk.sum())[0].backward()
    assert tally.launches["_varlen_attn"] == 4 and not tally.attention


def test_without_flash_a_sliding_window_still_saves_work(gpu, cpu, monkeypatch):
    monkeypatch.setattr("rlhf.backends.attention._LEAST_BLOCK", 8)
    rows, inputs = [np.arange(30)], torch.randn(3, 30, 2, 8)
    with counting() as tally:
        found = PaddedAttention(rows, gpu)(*inputs.to(gpu), 0.4, 5)
    assert max(keys[2] for _, _, keys, _ in tally.attention) == 8 + 4
    torch.testing.assert_close(found.cpu(), PaddedAttention(rows, cpu)(*inputs, 0.4, 5))


def sharpen(model):
    """Like Pythia's: a large part that all keys share, which 16 bits round the rest away against."""
    for layer in model.base_model.layers:
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1, 2:] = 3e4
    return model


def test_the_precision_check_sees_what_16_bit_attention_loses(tiny, gpu):
    def chosen(model):
        def read(wrapped):
            return wrapped(BATCH).logprobs(Distribution(320))

        options = precision.candidates(Model(precision="bf16"), gpu, False)
        return precision.choose(options, lambda o: precision.error_of(o, model, loading.as_language_model, read), "")

    assert chosen(kit.plain(tiny()).to(gpu)) == Precision("bf16", half_attention=True)
    assert chosen(sharpen(kit.plain(tiny())).to(gpu)) == Precision("bf16")


@pytest.mark.parametrize(("fragile", "offload"), [(False, False), (False, True), (True, False)])
def test_a_reward_model_runs_in_16_bits_only_where_that_is_measured_to_be_accurate(
    tiny, gpu, monkeypatch, fragile, offload
):
    if fragile:
        monkeypatch.setattr("reward_models.classifier.load_classifier", lambda *a: sharpen(loading.load_classifier(*a)))
    scorer = ClassifierScorer(ModelReward(model=tiny(labels=1)))
    scorer.load(gpu, Memory(offload_rewards=offload))
    with counting() as tally:
        scorer.score_tokens([tokens.ids for tokens in BATCH])
    assert bool(tally.launches["_varlen_attn"]) == (scorer.frozen.model.model.dtype.itemsize == 2) == (not fragile)


def test_chat_and_compare_measure_their_precision_too(recipe, tiny, gpu, caplog):
    caplog.set_level(logging.INFO, "rlhf")
    model = InferenceModel(tiny("llama"), recipe(model__precision="auto", memory__decode_rows="auto"), False)
    model.load(gpu)
    with counting() as tally:
        model.roll_out([Prompt([5, 6, 7], Record([]))], [np.random.default_rng(0)])
    assert "bf16 weights are within" in caplog.text and tally.launches["graph"] and tally.launches["_varlen_attn"]


class _WeightCopies(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.weights, self.count = {weight.data_ptr() for weight in model.parameters() if weight.ndim > 1}, 0

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        source = {"_to_copy": 0, "sub": 0, "copy_": 1}.get(func._opname)
        with torch._C.DisableTorchFunction():
            self.count += source is not None and args[source].data_ptr() in self.weights
            return func(*args, **kwargs or {})


@pytest.mark.parametrize("trainer", ["rl", "dpo"])
def test_an_optimizer_step_waits_once_and_its_micro_batches_cast_no_weight(train, tiny, gpu, monkeypatch, trainer):
    waits, casts, step, accumulate = [], [], Engine.step, Engine._accumulate

    def counted_step(engine, *arguments):
        with counting() as tally:
            result = step(engine, *arguments)
        waits.append(tally.syncs.total())
        return result

    def counted_loop(engine, terms):
        with _WeightCopies(engine.model) as copies:
            sums = accumulate(engine, terms)
        casts.append(copies.count)
        return sums

    monkeypatch.setattr(Engine, "step", counted_step)
    monkeypatch.setattr(Engine, "_accumulate", counted_loop)
    length = {"rl__iterations": 1, "rl__epochs": 1} if trainer == "rl" else {"train__max_steps": 2}
    train(trainer, model={"name": tiny("llama"), "precision": "bf16"}, memory__micro_batch_tokens=48, **length)
    assert waits == [1, 1] and casts == [0, 0]
