"""Pythia's real weights, whose huge attention scores and logits show errors that random weights hide."""

import pytest
import torch
from kit import compare_with_plain, comparison_with, load, long, plain

from rlhf.backends.attention import PaddedAttention
from rlhf.data.readers.builtin import review_openers
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.layers.layout import Packed
from rlhf.models.prediction import Distribution
from rlhf.models.weights import precision
from rlhf.models.weights.precision import FP32, Precision
from rlhf.types import Tokens

SMALLEST = "EleutherAI/pythia-14m"


def pythia_batch(name, count=12):
    tokenizer = describe(name).tokenizer
    texts = [tokenizer(" and ".join(review_openers()[start::97][:4]))["input_ids"] for start in range(count)]
    return [Tokens.of(ids[:1], ids[1:]) for ids in texts]


@pytest.fixture(scope="module")
def errors_against_fp64():
    return comparison_with(plain(SMALLEST, torch.float64), pythia_batch(SMALLEST, 4), 50277)


def test_pythia_14m_has_the_gradient_of_fp64(errors_against_fp64, either_kernels):
    assert max(errors_against_fp64(load(SMALLEST))) < 0.01


@pytest.mark.parametrize("start", [20, *long(0, 8)])
def test_pythia_70m_in_int16_has_the_logprobs_and_gradient_of_fp64(cpp, monkeypatch, start):
    """The last layer's attention runs in fp64 here, since its noise would hide what the int16 matmuls do.

    A head's scores there pass 100,000, where fp32 sums blur them by hundredths of a nat. With texts 20 to 23 that moves
    the gradient by several percent or hardly at all, depending on the last bit of the inputs.
    """
    name, attend = "EleutherAI/pythia-70m", Packed.attend

    def exact_at_the_end(layout, layer, query, key, value, *options):
        if layer < 5:
            return attend(layout, layer, query, key, value, *options)
        return PaddedAttention(layout.rows, query.device)(
            query.double(), key.double(), value.double(), *options
        ).float()

    monkeypatch.setattr(Packed, "attend", exact_at_the_end)
    ours, theirs, texts = load(name, Precision("int16")), plain(name, torch.float64), pythia_batch(name, 24)
    assert max(compare_with_plain(ours, theirs, texts[start : start + 4], 50277)) < 0.015


def test_precision_check_on_pythia_70m(caplog):
    name = "EleutherAI/pythia-70m"
    model, batch = loading.load_language_model(describe(name), "auto"), pythia_batch(name, 6)
    before = model.lm_head.weight.clone()

    def error(option):
        return precision.error_of(
            option, model, loading.as_language_model, lambda m: m(batch).logprobs(Distribution(50277))
        )

    whole, mixed = Precision("bf16", half_weights=True), Precision("bf16")
    assert precision.choose([whole, mixed, FP32], error, "nats") == mixed
    assert "warning" not in [record.levelname.lower() for record in caplog.records]
    assert precision.choose([whole], error, "nats") == whole
    assert "With bf16 weights this model is off by" in caplog.text
    assert torch.equal(model.lm_head.weight, before)
