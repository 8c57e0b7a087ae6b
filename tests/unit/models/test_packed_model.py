"""The packed and the plain path against transformers."""

import kit
import numpy as np
import pytest
import torch
from kit import compare_with_plain, load, plain, plain_logprobs
from torch.testing import assert_close

from rlhf.backends.cpu import matmuls
from rlhf.models.forward.packed_model import PackedModel
from rlhf.models.layers.layout import shared_rows
from rlhf.models.prediction import Distribution
from rlhf.models.weights import tuning
from rlhf.types import Tokens


@pytest.mark.parametrize("kind", kit.ARCHITECTURES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_logprobs_and_gradients_equal_transformers(tiny, kind, checkpointing, monkeypatch, either_kernels):
    monkeypatch.setattr("rlhf.backends.base.CHUNK_LOGITS", 1)  # several chunks
    monkeypatch.setattr(matmuls, "_CACHED_NUMBERS", 5000)  # and several blocks in each
    ours = load(tiny(kind))
    assert isinstance(ours, PackedModel) == (kind not in ("gemma2", "opt", "t5", "bart"))
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    assert max(kit.comparison_for(tiny(kind), 1, 30)(ours)) < 1e-4


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama"])
def test_sharing_a_beginning_changes_no_logprob_or_gradient(tiny, kind, either_kernels):
    prompt = list(range(5, 25))
    replies = [[1, 2, 3], [1, 2, 3], [1, 2, 4, 5], [9], [1, 2, 3, 7, 8]]
    batch = [Tokens.of(prompt, reply) for reply in replies] + [Tokens.of(prompt[:7], [3, 4]), Tokens.of([6], prompt)]
    assert max(compare_with_plain(load(tiny(kind)), plain(tiny(kind)), batch)) < 1e-4


@pytest.mark.parametrize("silent", [slice(None, None, 2), slice(200), slice(None)], ids=["some", "a chunk", "all"])
def test_tokens_whose_loss_is_flat_are_left_out_of_the_gradient(tiny, monkeypatch, silent):
    monkeypatch.setattr("rlhf.backends.base.CHUNK_LOGITS", 1)
    ours, theirs, batch = load(tiny()), plain(tiny()), kit.random_batch(1, count=60)
    weights = torch.ones(sum(len(tokens.targets) for tokens in batch))
    assert len(weights) > 220
    weights[silent] = 0
    ours(batch).loss(Distribution(320), lambda logprobs, rows: weights[rows] @ logprobs)[0].backward()
    (weights @ plain_logprobs(theirs, batch)).backward()
    mine, right = ([parameter.grad for parameter in model.parameters()] for model in (ours.model, theirs))
    assert_close(mine, right, atol=1e-3, rtol=1e-4)


def test_a_packed_model_can_go_back_to_ordinary_attention(tiny):
    ours, batch = load(tiny()), kit.random_batch(0)
    ours(batch)
    ours.model.set_attn_implementation("eager")
    assert_close(plain_logprobs(ours.model, batch), plain_logprobs(plain(tiny()), batch))


@pytest.mark.parametrize("seed", range(20))
def test_there_is_one_row_for_each_distinct_beginning(seed):
    random = np.random.default_rng(seed)
    sequences = [random.integers(2, size=random.integers(1, 7)) for _ in range(12)]
    pairs = {
        (tuple(ids[: position + 1]), row)
        for ids, rows in zip(sequences, shared_rows(sequences), strict=True)
        for position, row in enumerate(rows)
    }
    assert sorted(row for _, row in pairs) == list(range(len({beginning for beginning, _ in pairs})))


def test_checkpointing_keeps_fewer_activations(tiny):
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            model(kit.random_batch(0))
        return sum(sizes)

    model = load(tiny())
    before = saved_bytes(model)
    tuning.use_gradient_checkpointing(model.model)
    assert saved_bytes(model) < before / 4
