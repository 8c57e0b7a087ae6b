"""Each family on the fast path against transformers, with sequences longer than its window."""

import sys

import kit
import pytest
import transformers
from kit import compare_with_plain, decoding_error, load, plain

from rlhf.models import families
from rlhf.models.forward.packed_model import CachedDecoder, PackedModel
from rlhf.models.layers.layout import can_pack
from rlhf.types import Tokens

WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
CASES = {
    "gpt_neox": ("gpt_neox", {}),
    "gpt2": ("gpt2", {}),
    "llama ignores a window": ("llama", {"sliding_window": 3}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", WINDOWS),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "gemma3_text": ("gemma3_text", {"rope_parameters": ROPES}),
    "gemma3_text capped": ("gemma3_text", {"final_logit_softcapping": 1.0}),
    "gemma3": ("gemma3", {"final_logit_softcapping": 1.0}),
}


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    kind, changes = CASES[request.param]
    return kit.make_model(tmp_path_factory.mktemp("model"), kind, **changes)


def test_training_prefill_and_decoding_equal_transformers(folder, each_backend):
    ours, theirs, batch = load(folder), plain(folder), kit.random_batch(1)
    batch.append(Tokens.of(batch[0].ids[:-2], [7, 8, 9]))  # shares its beginning
    assert isinstance(ours, PackedModel) and isinstance(ours.decoder(1, 50), CachedDecoder)
    assert min(map(len, batch)) > 6
    assert max(*compare_with_plain(ours, theirs, batch), decoding_error(ours, theirs, batch)) < 1e-4


@pytest.mark.parametrize(("length", "cached"), [(16, True), (30, False)])
def test_longrope_within_and_beyond_its_original_length(tmp_path, length, cached, each_backend):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
    folder = kit.make_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    ours, theirs = load(folder), plain(folder)
    batch = [Tokens.of(range(start, length), [5] * start) for start in (2, 4)]
    assert isinstance(ours.decoder(2, length), CachedDecoder) == cached
    assert max(decoding_error(ours, theirs, batch), *compare_with_plain(ours, theirs, batch)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}),
        ("gemma3_text", {"rope_parameters": ROPES | {"full_attention": {"rope_type": "dynamic", "factor": 2.0}}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_what_is_not_plain_causal_attention_stays_off_the_fast_path(kind, changes):
    assert can_pack(transformers.AutoConfig.for_model(kind))
    assert not can_pack(transformers.AutoConfig.for_model(kind, **changes))


def test_a_new_architecture_is_one_new_file(tiny, tmp_path, monkeypatch, request):
    assert not isinstance(load(tiny("olmo2")), PackedModel)
    (tmp_path / "olmo2.py").write_text("from rlhf.models.families import Family\nFAMILY = Family()\n")
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop("rlhf.models.families.olmo2"))
    ours, theirs, batch = load(tiny("olmo2")), plain(tiny("olmo2")), kit.random_batch(1)
    assert isinstance(ours, PackedModel)
    assert max(*compare_with_plain(ours, theirs, batch), decoding_error(ours, theirs, batch)) < 1e-4
