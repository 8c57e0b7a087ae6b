"""Each vision family against plain transformers: ids, log-probs, gradients and decoding."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
import vision
from simulated_cuda import simulated_gpu

from rlhf.config.schema import Sampling
from rlhf.data.encoding import Encoder
from rlhf.models.forward.packed_model import PackedModel
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.layers.layout import Packed
from rlhf.models.prediction import Distribution
from rlhf.models.structure import text_body
from rlhf.models.vision import tower
from rlhf.models.weights.precision import FP32
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.types import Record, Tokens

FAMILIES = [*vision.NAMED, "llava", *kit.long(*(kind for kind in vision.OTHERS if kind != "llava"))]


def ours(folder, device="cpu"):
    description = describe(folder)
    chat = description.chat_format("auto", True)
    return loading.as_language_model(loading.load_language_model(description).to(device), FP32), chat


def encoded(chat, records, purpose="sft"):
    return [Encoder(chat, purpose, 512)(record, Counter())[0] for record in records]


def sample(model, chat, prompts, rows=4):
    sampler = LocalSampler(chat, (), Sampling(max_new_tokens=6, max_prompt_tokens=400), rows)
    sampler.load_weights(model, 0)
    return sampler.respond(prompts, [np.random.default_rng(index) for index in range(len(prompts))], lambda: None)


def check_training(folder, machine=nullcontext, device="cpu"):
    theirs, processor, records = vision.own_model(folder), vision.own_processor(folder), vision.conversations()
    with machine():
        model, chat = ours(folder, device)
        batch = encoded(chat, records)
        loss, logprobs = model(batch).loss(Distribution(model.vocabulary), lambda logprobs, _: logprobs.sum())
        loss.backward()
        logprobs, body = logprobs.cpu(), text_body(model.model)
        gradients = {name: weight.grad.cpu().to_dense() for name, weight in body.named_parameters()}
    expected = []
    for record, tokens in zip(records, batch, strict=True):
        inputs = vision.own_inputs(processor, record.messages)
        assert tokens.ids.tolist() == inputs["input_ids"][0].tolist()
        expected.append(vision.own_logprobs(theirs, inputs, tokens.targets, model.vocabulary))
    torch.cat(expected).sum().backward()
    assert (logprobs - torch.cat(expected)).abs().max() < 1e-4
    assert (expected[1] - expected[2]).abs().max() > 1e-2  # so the image matters
    for name, weight in text_body(theirs).named_parameters():
        assert (gradients[name] - weight.grad).abs().max() <= 1e-4 * max(1, weight.grad.abs().max()), name
    return model


def check_decoding(folder, machine=nullcontext, device="cpu"):
    theirs, processor = vision.own_model(folder), vision.own_processor(folder)
    records = [Record(record.messages[:-1]) for record in vision.conversations()]
    with machine():
        model, chat = ours(folder, device)
        responses = sample(model, chat, encoded(chat, records, "rl"))
    for record, response in zip(records, responses, strict=True):
        inputs = vision.own_inputs(processor, record.messages, add_generation_prompt=True)
        assert list(response.prompt) == inputs["input_ids"][0].tolist()
        # transformers cannot take a sampled image token, so the comparison ends at one.
        count = [*response.ids, theirs.config.image_token_id].index(theirs.config.image_token_id)
        tokens = Tokens.of(response.prompt, response.ids[:count])
        with torch.no_grad():
            expected = vision.own_logprobs(
                theirs, vision.with_ids(inputs, tokens.ids), tokens.targets, model.vocabulary
            )
        assert response.logprobs[:count] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_ids_logprobs_and_gradients_equal_those_of_transformers(vlm, kind):
    assert isinstance(check_training(vlm(kind)), PackedModel) == (kind not in vision.PLAIN)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_sampler_draws_from_the_distribution_of_transformers(vlm, kind):
    check_decoding(vlm(kind))


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", *kit.long("idefics3", "qwen2_5_vl", "qwen3_5")])
def test_a_gpus_fused_layers_and_paged_cache_give_the_same(vlm, kind):
    check_training(vlm(kind), simulated_gpu, "cuda")
    check_decoding(vlm(kind), simulated_gpu, "cuda")


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_the_reference_kernels_give_the_same(vlm, no_backend, kind):
    check_training(vlm(kind))


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_a_later_turn_with_an_image_goes_on_from_the_cache(vlm, kind):
    model, chat = ours(vlm(kind))
    whole = vision.conversations()[-1]
    first, second = encoded(chat, [Record(whole.messages[:1]), Record(whole.messages[:3])], "rl")
    with torch.no_grad():
        decoder = model.decoder(2, 400)
        decoder.add([first.ids], [first.images])
        past = decoder.cache.read(0, len(first) - 1)
        decoder.keep([])
        decoder.resume([second.ids], [past], [second.images])
        hidden, _ = decoder.step(torch.tensor(second.ids[-1:]))
        assert (hidden - model([Tokens.of(second.ids, [0], second.images)]).hidden).abs().max() < 1e-4


def test_a_prefix_is_shared_only_as_far_as_its_images_are_the_same(vlm):
    model, chat = ours(vlm("qwen2_5_vl"))
    _, first, other_image, other_reply, *_ = encoded(chat, vision.conversations())
    assert first.ids.tolist() == other_image.ids.tolist()
    batch = [first, other_image, other_reply]
    rows = Packed([each.ids for each in batch], model.device, images=[each.images for each in batch]).rows
    assert np.flatnonzero(rows[0] != rows[1])[0] == first.images[0].start
    assert (rows[0][: first.targets[0]] == rows[2][: first.targets[0]]).all()


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "llava"])
def test_an_image_token_that_the_policy_samples_is_text(vlm, kind):
    model, chat = ours(vlm(kind))
    (prompt,) = encoded(chat, [Record([vision.user("<image>Look", 0)])], "rl")
    slot, distribution = model.model.config.image_token_id, Distribution(model.vocabulary)
    with torch.no_grad():
        decoder, stepped = model.decoder(1, 400), []
        decoder.add([prompt.ids], [prompt.images])
        for given, chosen in zip([prompt.ids[-1], slot, slot], [slot, slot, 5], strict=True):
            stepped.append(decoder.step(torch.tensor([given]))[1][0, : model.vocabulary].log_softmax(0)[chosen].item())
        trained = model([Tokens.of(prompt.ids, [slot, slot, 5], prompt.images)]).logprobs(distribution)
    assert trained.tolist() == pytest.approx(stepped, abs=1e-4)


def test_an_image_after_the_last_target_is_not_read(vlm):
    model, chat = ours(vlm("gemma3"))
    tokens = encoded(chat, vision.conversations())[-1]
    early = replace(tokens, targets=tokens.targets[tokens.targets < tokens.images[1].start])
    whole, part = (model([each]).logprobs(Distribution(model.vocabulary)) for each in (tokens, early))
    assert part.tolist() == pytest.approx(whole[: len(part)].tolist(), abs=1e-4)


def test_the_cache_of_features_is_bounded_except_within_an_iteration(vlm, monkeypatch):
    own, cpu = ours(vlm("gemma3"))[0].model.tower, torch.device("cpu")
    monkeypatch.setattr(tower, "CACHE_BYTES", 2 * own.features(vision.image(0), cpu).nbytes)
    with own.keeping():
        found = [own.features(vision.image(seed), cpu) for seed in range(5)]
        assert own.features(vision.image(0), cpu) is found[0]
    assert own.features(vision.image(4), cpu) is found[4]
    assert own.features(vision.image(1), cpu) is not found[1]
