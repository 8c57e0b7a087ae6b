"""Classifiers against transformers."""

import kit
import pytest
import torch
import transformers
from torch.testing import assert_close

from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.scalar import shift_scores
from rlhf.models.weights.precision import FP32


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama", "opt", "phi3", "gemma3_text", "gemma3"])
def test_classifiers_equal_transformers_and_can_be_shifted(tiny, kind):
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(kind, labels=1)).eval()
    model = loading.load_classifier(describe(tiny(kind, labels=1)))
    if kind == "gpt_neox":  # a trained norm has a bias, through which a shift can go into the weights
        for each in (model, theirs):
            each.gpt_neox.final_layer_norm.bias.data.fill_(0.3)
    ours, sequences = loading.as_scalar_model(model, FP32), [tokens.ids for tokens in kit.random_batch(4)]
    expected = torch.cat([theirs(torch.tensor(ids).long()[None]).logits for ids in sequences])
    assert_close(ours(sequences), expected, atol=1e-4, rtol=0)
    shift_scores(model, 2.5)
    assert_close(ours(sequences), expected + 2.5, atol=1e-4, rtol=0)
    assert hasattr(model.config, "score_offset") == (kind != "gpt_neox")
