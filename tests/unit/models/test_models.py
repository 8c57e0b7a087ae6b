"""Each fast path against plain transformers and plain PyTorch."""

import kit
import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.testing import assert_close

from rlhf.config.schema import Model
from rlhf.data.builtin import review_openers
from rlhf.errors import InputError
from rlhf.models import attention, head, kernels, loading, precision, products, tuning
from rlhf.models.descriptions import describe
from rlhf.backends.cpu.native import library
from rlhf.models.offload import FrozenModel
from rlhf.models.own_products import OwnPrepacked
from rlhf.models.packed_model import PackedModel
from rlhf.models.layout import shared_rows
from rlhf.models.precision import FP32, Precision
from rlhf.models.prediction import Distribution
from rlhf.models.scalar import shift_scores
from rlhf.types import Tokens


def load(name, choice=FP32):
    return loading.as_language_model(loading.load_language_model(describe(name), choice.weight_dtype), choice)


def plain(name, dtype=torch.float32):
    auto = (
        transformers.AutoModelForSeq2SeqLM
        if describe(name).config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    return auto.from_pretrained(name, dtype=dtype, attn_implementation="eager").eval()


def plain_logprobs(model, batch, temperature=1.0, vocabulary=320):
    rows = [
        (kit.plain_logits(model, t)[:, :vocabulary] / temperature).log_softmax(-1)[
            range(len(t.targets)), t.ids[t.targets]
        ]
        for t in batch
    ]
    return torch.cat(rows)


def gradient_error(ours, theirs):
    mine, right = (torch.cat([p.grad.flatten().double() for p in model.parameters()]) for model in (ours, theirs))
    return float((mine - right).norm() / right.norm())


def compare_with_plain(ours, theirs, batch, vocabulary=320):
    """The mean error of the log-probs, and the relative error of the gradient, under a loss that is not linear."""
    weights = torch.randn(sum(len(tokens.targets) for tokens in batch), generator=torch.Generator().manual_seed(0))
    loss, logprobs = ours(batch).loss(
        Distribution(vocabulary, 0.7), lambda chunk, rows: (weights[rows] * (chunk / 9).exp()).sum()
    )
    (3 * loss).backward()
    expected = plain_logprobs(theirs, batch, 0.7, vocabulary)
    (3 * (weights * (expected / 9).exp()).sum()).backward()
    return float((logprobs - expected.detach()).abs().mean()), gradient_error(ours.model, theirs)


@pytest.mark.parametrize("kind", kit.ARCHITECTURES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_logprobs_and_gradients_equal_transformers(tiny, kind, checkpointing, monkeypatch, either_kernels):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)  # several chunks
    monkeypatch.setattr(products, "_CACHED_NUMBERS", 5000)  # and several blocks in each
    ours = load(tiny(kind))
    assert isinstance(ours, PackedModel) == (kind not in ("gemma2", "opt", "t5", "bart"))
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    assert max(compare_with_plain(ours, plain(tiny(kind)), kit.random_batch(1, count=30))) < 1e-4


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama"])
def test_sharing_a_beginning_changes_no_logprob_or_gradient(tiny, kind, either_kernels):
    prompt = list(range(5, 25))
    replies = [[1, 2, 3], [1, 2, 3], [1, 2, 4, 5], [9], [1, 2, 3, 7, 8]]
    batch = [Tokens.of(prompt, reply) for reply in replies] + [Tokens.of(prompt[:7], [3, 4]), Tokens.of([6], prompt)]
    assert max(compare_with_plain(load(tiny(kind)), plain(tiny(kind)), batch)) < 1e-4


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "qwen3"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_last_layer_that_skips_the_prompt(tiny, kind, checkpointing, monkeypatch, either_kernels):
    monkeypatch.setattr(attention, "TILE", 4)
    prompt, ours, widths = list(range(5, 45)), load(tiny(kind)), []
    batch = [Tokens.of(prompt, [1, 2, 3]), Tokens.of(prompt, [1, 4]), Tokens.of(prompt[:9], [3] * 11)]
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    for layer in tuning.layer_stacks(ours.model)[0]:
        next(layer.mlp.children()).register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert max(compare_with_plain(ours, plain(tiny(kind)), batch)) < 1e-4
    assert widths[:2] == [40 + 2 + 10, 3 + 11]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("kind", "changes", "skipping"),
    [
        ("gpt_neox", {}, {"query_key_value", "dense_h_to_4h", "dense_4h_to_h"}),
        ("gpt_neox", {"use_parallel_residual": False}, {"query_key_value"}),
        ("gpt_neox", {"num_hidden_layers": 1}, set()),
        ("qwen3", {}, {"q_proj", "k_proj", "v_proj"}),
        ("gpt2", {}, set()),
    ],
)
def test_the_first_layer_reads_a_repeated_token_once(tiny, kind, changes, skipping, checkpointing):
    ours, widths = load(tiny(kind, **changes)), {}
    batch = [Tokens.of([5, 6, 5, 5, 7] * 3, [6, 7, 5, 8, 1]), Tokens.of([7, 6], [5, 5, 6, 9])]
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    for name, module in tuning.layer_stacks(ours.model)[0][0].named_modules():
        if hasattr(module, "compute_copy"):
            module.register_forward_pre_hook(lambda _, inputs, name=name: widths.update({name: inputs[0].shape[1]}))
    assert max(compare_with_plain(ours, plain(tiny(kind, **changes)), batch)) < 1e-4
    assert {name.split(".")[-1] for name, width in widths.items() if width == 4} == skipping


@pytest.mark.parametrize("kind", ["gpt_neox", "llama"])
def test_skipping_rows_leaves_the_gradients_of_adapters_as_they_are(tiny, kind):
    ours, theirs, settings = loading.load_language_model(describe(tiny(kind))), plain(tiny(kind)), Model(lora={"r": 4})
    loading.as_language_model(ours, FP32)
    for model in (ours, theirs):
        torch.manual_seed(0)
        tuning.add_lora(model, settings.lora, settings)
        for name, parameter in model.requires_grad_().named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)
    batch = [Tokens.of([5, 6, 5, 5, 7] * 3, [6, 7, 5, 8, 1])]
    assert max(compare_with_plain(loading.as_language_model(ours, FP32), theirs, batch)) < 1e-4


@torch.no_grad()
def test_a_copy_of_a_model_skips_its_own_rows(tiny):
    model, batch = load(tiny()), kit.random_batch(6)
    twin = tuning.frozen_copy(model, share=False)
    expected = model(batch).logprobs(Distribution(320))
    model(batch[:2])
    assert torch.equal(twin(batch).logprobs(Distribution(320)), expected)


@pytest.mark.parametrize("seed", range(20))
def test_both_kinds_of_attention_equal_one_sequence_at_a_time(seed, cpu, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(attention, "TILE", int(random.integers(1, 9)))
    rows = shared_rows([random.choice(2, random.integers(1, 30), p=[0.9, 0.1]) for _ in range(6)])
    firsts = [int(random.integers(len(own))) for own in rows]
    count = max(own[-1] for own in rows) + 1
    inputs = [torch.tensor(random.normal(size=(count, heads, 8))).float().requires_grad_() for heads in (4, 2, 2)]

    def alone(own):
        parts = (tensor[own].transpose(0, 1).double() for tensor in inputs)
        return F.scaled_dot_product_attention(*parts, is_causal=True, scale=0.4, enable_gqa=True).transpose(0, 1)

    def with_gradients(outputs):
        read = torch.cat([output[first:] for output, first in zip(outputs, firsts, strict=True)]).float()
        return read, *torch.autograd.grad(read.sin().sum(), inputs)

    expected = with_gradients(map(alone, rows))
    for attend in (attention.PaddedAttention(rows, cpu), attention.TiledAttention(rows, firsts)):
        output = attend(*inputs, 0.4)
        assert_close(with_gradients(output[own] for own in rows), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("silent", [slice(None, None, 2), slice(200), slice(None)], ids=["some", "a chunk", "all"])
def test_tokens_whose_loss_is_flat_are_left_out_of_the_gradient(tiny, monkeypatch, silent):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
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


@torch.no_grad()
def test_16_bit_products_keep_the_smallest_lora_update(tiny):
    model, settings = loading.load_language_model(describe(tiny())), Model(lora={"r": 4})
    loading.as_language_model(model, Precision("bf16"))
    tuning.add_lora(model, settings.lora, settings)
    loading.as_language_model(model, Precision("bf16"))
    layer, inputs = model.gpt_neox.layers[0].mlp.dense_h_to_4h, torch.ones(1, 32)
    before = layer(inputs)
    layer.lora_A.default.weight.fill_(1 / 32)
    layer.lora_B.default.weight.fill_(1e-4 / 4 / layer.scaling["default"])
    assert_close(layer(inputs) - before, torch.full_like(before, 1e-4), atol=1e-6, rtol=0)


def test_only_so_many_weights_are_prepacked(tiny, monkeypatch, either_kernels):
    monkeypatch.setattr(products, "_prefers_onednn", lambda left: True)
    monkeypatch.setattr(kernels, "MOST_PREPACKED_BYTES", 20_000)
    model = load(tiny())
    layers = [module for module in model.modules() if hasattr(module, "compute_copy")]
    with kernels.prepacking(model):
        assert 10_000 < sum(layer.weight.nbytes for layer in layers if layer.compute_copy.prepacked) <= 20_000
    assert not any(layer.compute_copy.prepacked for layer in layers)


def test_the_padding_row_of_an_embedding_gets_no_gradient(tiny):
    ours, theirs, batch = load(tiny("llama")), plain(tiny("llama")), [Tokens.of([5, 1, 6, 1], [7, 8])]
    assert max(compare_with_plain(ours, theirs, batch)) < 1e-4
    assert ours.model.get_input_embeddings().weight.grad.any(1).nonzero()[:, 0].tolist() == [5, 6, 7]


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


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama"])
@pytest.mark.parametrize(("name", "tolerance"), [("bf16", 0.04), ("fp16", 0.005)])
def test_16_bit_products_stay_near_fp32(tiny, kind, name, tolerance, monkeypatch, either_kernels):
    monkeypatch.setattr(products, "_CACHED_NUMBERS", 2000)
    errors = compare_with_plain(load(tiny(kind), Precision(name)), plain(tiny(kind)), kit.random_batch(2))
    assert 1e-5 < max(errors) < tolerance


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama", "gemma2"])
def test_int16_products_stay_nearer_still(tiny, kind, monkeypatch, cpp):
    monkeypatch.setattr(products, "_CACHED_NUMBERS", 2000)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    errors = compare_with_plain(load(tiny(kind), Precision("int16")), plain(tiny(kind)), kit.random_batch(2, count=30))
    assert 1e-5 < max(errors) < 1e-3


@pytest.mark.parametrize("onednn", [False, True])
def test_mkl_and_onednn_give_the_same_gradient(tiny, monkeypatch, onednn, no_cpp):
    monkeypatch.setattr(products, "_prefers_onednn", lambda left: onednn)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    assert max(compare_with_plain(load(tiny()), plain(tiny()), kit.random_batch(3, count=30))) < 1e-4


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


def pythia_batch(name, count=12):
    tokenizer = describe(name).tokenizer
    texts = [tokenizer(" and ".join(review_openers()[start::97][:4]))["input_ids"] for start in range(count)]
    return [Tokens.of(ids[:1], ids[1:]) for ids in texts]


def test_pythia_14m_has_the_gradient_of_fp64(either_kernels):
    name = "EleutherAI/pythia-14m"
    assert max(compare_with_plain(load(name), plain(name, torch.float64), pythia_batch(name, 4), 50277)) < 0.01


def test_pythia_70m_in_int16_has_the_logprobs_and_gradient_of_fp32(cpp):
    name = "EleutherAI/pythia-70m"
    ours, theirs, texts = load(name, Precision("int16")), plain(name), pythia_batch(name, 24)
    errors = []
    for start in (0, 8, 20):
        ours.zero_grad(), theirs.zero_grad()
        errors.append(compare_with_plain(ours, theirs, texts[start : start + 4], 50277))
    in_logprobs, in_gradients = zip(*errors, strict=True)
    assert max(in_logprobs) < 0.015
    # Now and then a batch is off by several times the usual 1%, and which one depends on the CPU's order of sums.
    assert np.median(in_gradients) < 0.025 and max(in_gradients) < 0.08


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


@pytest.mark.parametrize(
    ("device", "fast", "deepspeed", "expected"),
    [
        ("cpu", "", False, ["fp32"]),
        ("cpu", "bf16", True, ["bf16 matmuls", "fp32"]),
        ("cpu", "int16", True, ["int16 matmuls", "fp32"]),
        ("cpu", "bf16 int16", False, ["int16 matmuls", "bf16 matmuls", "fp32"]),
        ("cpu", "bf16 int16 amx", False, ["bf16 matmuls", "int16 matmuls", "fp32"]),
        ("cuda", "", False, ["fp16 matmuls", "fp32"]),
        ("cuda", "bf16", True, ["bf16 weights", "fp16 weights", "bf16 matmuls", "fp32"]),
    ],
)
def test_auto_tries_only_what_the_hardware_makes_fast(monkeypatch, device, fast, deepspeed, expected):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: "bf16" in fast)
    monkeypatch.setattr(precision, "has_fast_int16", lambda _: "int16" in fast)
    monkeypatch.setattr(products, "_cpu", lambda: {"amx_bf16": "amx" in fast})
    assert list(map(str, precision.candidates(Model(), torch.device(device), deepspeed))) == expected


@pytest.mark.parametrize("vnni", [False, True])
def test_an_intel_cpu_takes_our_products_only_with_vnni(cpu, cpp, monkeypatch, vnni):
    call = library.call
    monkeypatch.setattr(library, "call", lambda kernel, *rest: kernel != "is_zen3_or_later" and call(kernel, *rest))
    monkeypatch.setattr(products, "_cpu", lambda: {"cpu_name": "Intel Xeon", "avx512_f": True, "avx512_vnni": vnni})
    assert products.has_fast_int16(cpu) is vnni
    assert isinstance(products.prepack(torch.ones(8, 8)), OwnPrepacked) is vnni


def test_int16_is_refused_where_it_cannot_run(cpu, no_cpp):
    assert not products.has_fast_int16(cpu)
    with pytest.raises(InputError, match=r"needs the CPU kernels.*precision: auto"):
        precision.candidates(Model(precision="int16"), cpu, False)


def test_int16_keeps_fp32_weights_under_deepspeed(cpu, cpp):
    assert precision.candidates(Model(precision="int16"), cpu, True) == [Precision("int16", half_weights=False)]
    with pytest.raises(InputError, match="needs bf16 or fp16"):
        precision.candidates(Model(precision="int16", weights="half"), cpu, True)


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama", "opt"])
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


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("by_rows", [True, False])
def test_onednn_is_never_given_a_slice_with_gaps(monkeypatch, no_cpp, by_rows):
    weights, linear = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(products, "_prefers_onednn", lambda _: True)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *given: weights.append(given[1]) or linear(*given)
    )
    left, whole = torch.randn(5, 16), torch.randn(40, 40)
    right = (whole if by_rows else whole.t())[:16, :24]
    torch.testing.assert_close(products.product(left, right), left @ right)
    (weight,) = weights
    assert weight.is_contiguous() or weight.t().is_contiguous()
