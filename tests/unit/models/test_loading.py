"""Heads and embeddings that a checkpoint lacks."""

import kit
import numpy as np
import pytest
import torch
from kit import plain, plain_logprobs
from torch.testing import assert_close

from rlhf.errors import InputError
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe


def test_a_language_model_is_never_used_with_a_random_scoring_head(tiny):
    with pytest.raises(InputError, match=r"score\.weight.*would be random"):
        loading.load_classifier(describe(tiny()))


def test_added_tokens_grow_the_embeddings_and_hardly_move_the_predictions(tiny):
    description, batch = describe(tiny()), kit.random_batch(5)
    description.chat_format("open_assistant", True)
    first, second = (loading.load_language_model(description) for _ in range(2))
    assert first.get_input_embeddings().num_embeddings == first.lm_head.out_features == 325
    assert torch.equal(first.get_input_embeddings().weight, second.get_input_embeddings().weight)
    assert len(np.unique(first.get_input_embeddings().weight.detach()[320:], axis=0)) == 5
    assert_close(plain_logprobs(first, batch, vocabulary=325), plain_logprobs(plain(tiny()), batch), atol=0.03, rtol=0)
