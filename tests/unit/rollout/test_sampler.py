import kit
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import load, plain
from scipy.stats import chisquare
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlhf.backends.cpu import _nucleus_by_shortlist, attention, matmuls
from rlhf.backends.cpu.native import library
from rlhf.backends.logits import nucleus_by_histograms
from rlhf.config.schema import Sampling
from rlhf.data.order import Seeds
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.prediction import Distribution
from rlhf.models.weights.precision import Precision
from rlhf.rollout.divergence import exact_kl, truncated_kl
from rlhf.rollout.draws import draw, noise_size, truncate_
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.rollout.stops import StopRules
from rlhf.types import Tokens

CHAT = ChatFormat(kit.make_tokenizer())
OFTEN = tuple(range(0, 320, 9))  # so many end tokens that responses end at all lengths
PROMPTS = [tokens.ids.tolist() for tokens in kit.random_batch(0, count=9)] + [[7], [5, 6, 7], [5, 6, 7], [5, 6, 8]]


def sample(model, prompts, rows=64, end_ids=OFTEN, look=1, **settings):
    sampler = LocalSampler(CHAT, end_ids, Sampling(**{"max_new_tokens": 12} | settings), rows)
    sampler.sync_interval = look
    return sampler.sample(model, prompts, [Seeds(0).generator("test", index) for index in range(len(prompts))])


def warped(logits, top_k, top_p):
    for warper in [TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p)]:
        logits = warper(None, logits)
    return logits.softmax(-1)


@pytest.mark.parametrize("kind", kit.ARCHITECTURES)
def test_logprobs_are_those_of_a_plain_forward_pass_however_rows_are_scheduled(tiny, kind, either_kernels):
    model, theirs = load(tiny(kind)), plain(tiny(kind))
    responses = sample(model, PROMPTS, temperature=0.8)
    for response in responses:
        logprobs = (kit.plain_logits(theirs, response.tokens)[:, :320] / 0.8).log_softmax(-1)
        assert response.logprobs == pytest.approx(logprobs[range(len(response.ids)), response.ids].tolist(), abs=2e-4)
        assert (response.ending == "eos") == (response.ids[-1] in OFTEN)
        assert not set(response.ids[:-1]) & set(OFTEN)
    assert len({len(response.ids) for response in responses}) > 1
    for rows, look in [(1, 1), (3, 1), (5, 8)]:
        assert [r.ids for r in sample(model, PROMPTS, rows, look=look, temperature=0.8)] == [r.ids for r in responses]


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "qwen2"])
@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_prepacked_weights_and_runs_of_slots_score_as_the_trainer_does(
    tiny, kind, name, tolerance, monkeypatch, no_cpp
):
    monkeypatch.setattr(attention, "TILE", 2)
    monkeypatch.setattr(matmuls, "_PREPACKED_NUMBERS", 1500)  # one block for some layers, several for others
    monkeypatch.setattr(matmuls, "_prefers_onednn", lambda left: left.dtype == torch.float32)
    model = load(tiny(kind), Precision(name))
    responses = sample(model, PROMPTS)
    loss, scored = model([r.tokens for r in responses]).loss(Distribution(320), lambda logprobs, _: logprobs.sum())
    assert np.abs(scored.numpy() - [p for r in responses for p in r.logprobs]).mean() < tolerance
    loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.ndim > 1)


@torch.no_grad()
def test_a_full_cache_refuses_another_token(tiny, either_kernels):
    decoder = load(tiny()).decoder(1, 3)
    decoder.add([[5, 6, 7]])
    decoder.step(torch.tensor([7]))
    with pytest.raises(IndexError, match="room for 1 sequences of 3 tokens"):
        decoder.step(torch.tensor([8]))


@pytest.mark.parametrize(("prompt", "tokens"), [([5, 6], [7] * 64), ([], [7])])
def test_a_step_takes_one_token_for_each_prompt(tiny, prompt, tokens):
    decoder = load(tiny("llama")).decoder(1, 8)
    decoder.add([prompt])
    with pytest.raises(ValueError, match="one token for each of the 1 prompts"):
        decoder.step(torch.tensor(tokens))


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "qwen2"])
def test_in_int16_the_sampler_scores_as_the_trainer_does(tiny, kind, cpp):
    model = load(tiny(kind), Precision("int16"))
    responses = sample(model, PROMPTS)
    scored = model([r.tokens for r in responses]).logprobs(Distribution(320))
    assert scored.tolist() == pytest.approx([p for r in responses for p in r.logprobs], abs=2e-3)
    assert [r.ids for r in sample(model, PROMPTS, rows=3)] == [r.ids for r in responses]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.7), (20, 1.0), (20, 0.8)])
def test_draws_follow_the_exact_distribution(tiny, top_k, top_p):
    responses = sample(
        load(tiny()), [[5, 6, 7]] * 6000, 2000, max_new_tokens=1, temperature=0.7, top_k=top_k, top_p=top_p
    )
    exact = (
        warped(kit.plain_logits(plain(tiny()), Tokens.of([5, 6, 7], [0]))[:, :320].double() / 0.7, top_k, top_p)[0]
        .detach()
        .numpy()
    )
    counts = np.bincount([response.ids[0] for response in responses], minlength=320)
    assert len(counts) == 320  # the spare rows are never drawn
    assert not counts[exact == 0].any()
    common = exact * 6000 >= 5
    observed, expected = ([*values[common], values[~common].sum()] for values in (counts, exact * 6000))
    assert chisquare(*(values if expected[-1] else values[:-1] for values in (observed, expected))).pvalue > 0.001


@given(
    st.integers(0, 10**6), st.floats(0.1, 8), st.sampled_from([0, 0, 1, 7, 5000]), st.floats(0.001, 0.99), st.booleans()
)
def test_truncation_keeps_what_a_full_sort_keeps(seed, spread, top_k, top_p, kernels):
    logits = torch.randn(12, 3001, generator=torch.Generator().manual_seed(seed)) * spread
    probabilities = logits.softmax(-1)
    with pytest.MonkeyPatch.context() as patch:
        if not kernels:
            patch.setattr(library, "_library", lambda: None)
        cutoffs = truncate_(probabilities, top_k, top_p)
    kept = [(warped(logits.double(), top_k, p) > 0).sum(-1) for p in (top_p - 2e-5, top_p + 2e-5)]
    assert ((kept[0] <= (probabilities > 0).sum(-1)) & ((probabilities > 0).sum(-1) <= kept[1])).all()
    assert torch.equal(cutoffs, probabilities.where(probabilities > 0, 2).amin(-1))


@given(st.integers(0, 10**6), st.sampled_from([0, 0.1, 2, 8, 60]), st.floats(0.001, 0.99))
def test_the_gpus_way_to_the_nucleus_finds_the_same_one(seed, spread, top_p):
    logits = torch.randn(4, 3000, generator=torch.Generator().manual_seed(seed)) * spread
    probabilities = logits.round().softmax(-1)  # with many ties
    found = nucleus_by_histograms(probabilities, top_p)
    assert (_nucleus_by_shortlist(probabilities, top_p + 1e-4) <= found).all()
    assert (found <= _nucleus_by_shortlist(probabilities, top_p - 1e-4)).all()


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.7}, {"top_k": 5}])
def test_a_broken_model_gives_logprobs_that_show_it(tiny, settings, either_kernels):
    model = load(tiny())
    model.head.weight.data[3] = torch.nan
    assert not np.isfinite(sample(model, PROMPTS[:2], **settings)[0].logprobs).any()


def test_the_exact_kl_is_the_same_in_chunks_and_blocks(tiny, monkeypatch, either_kernels):
    monkeypatch.setattr("rlhf.backends.base.CHUNK_LOGITS", 1)
    monkeypatch.setattr(matmuls, "_CACHED_NUMBERS", 5000)
    batch, distribution = kit.random_batch(1, count=60), Distribution(320, 0.8)
    with torch.no_grad():
        sides = [load(tiny(seed=seed))(batch) for seed in (0, 1)]
    own, other = (side.all_logprobs(distribution, slice(None))[:, :320] for side in sides)
    penalty, kl = truncated_kl(*sides, distribution, [0.0] * len(own))
    assert_close(kl, (own.exp() * (own - other)).sum(-1))
    assert_close(exact_kl(*sides, distribution), kl)
    assert_close(penalty, sides[0].pick(own - other, slice(None)))


def test_rounding_and_extreme_noise_do_not_change_or_spoil_a_draw():
    torch.manual_seed(0)
    probabilities, noise = torch.randn(200, 50_000).softmax(-1), torch.empty(200, noise_size(50_000)).exponential_()
    assert torch.equal(draw(probabilities, noise), draw(probabilities * (1 + 1e-4 * torch.randn(200, 50_000)), noise))
    assert draw(torch.tensor([[0, 0.3, 0, 0]]), torch.zeros(1, noise_size(4))).tolist() == [1]


def test_a_minimum_length_is_part_of_the_scored_distribution(tiny, either_kernels):
    model = load(tiny())
    responses = sample(model, PROMPTS, min_new_tokens=6)
    assert min(len(response.ids) for response in responses) >= 7
    scored = model([r.tokens for r in responses]).logprobs(Distribution(320, 1.0, OFTEN, 6))
    assert scored.tolist() == pytest.approx([p for r in responses for p in r.logprobs], abs=1e-4)


def test_the_penalty_under_top_k_has_the_exact_kl_as_its_mean(tiny, either_kernels):
    policy, reference, distribution = load(tiny()), load(tiny()), Distribution(320)
    with torch.no_grad():
        policy.head.weight.mul_(0.5)  # flatter, so that each of its likeliest tokens has a negative log-ratio
        probabilities, tokens = (
            policy([Tokens.of([5, 6], [0])]).all_logprobs(distribution, slice(None))[0].exp().topk(5)
        )
        batch = [Tokens.of([5, 6], [token]) for token in tokens.tolist()]
        ours, theirs = policy(batch), reference(batch)
        assert (ours.logprobs(distribution) < theirs.logprobs(distribution)).all()
        penalty, kl = truncated_kl(ours, theirs, distribution, [probabilities[-1].item()] * 5)
        own, other = (side.all_logprobs(distribution, slice(1))[0, :320] for side in (ours, theirs))
    expected = float((own.exp() * (own - other)).sum())
    assert expected > 0.01
    assert [
        kl[0],
        exact_kl(ours, theirs, distribution)[0],
        penalty @ probabilities / probabilities.sum(),
    ] == pytest.approx([expected] * 3, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "stop", "minimum", "read", "output"),
    [
        ("ok \nUser: hi", "\nUser:", 0, "ok \nUser:", "ok"),
        ("it was the story", "as th", 0, "it was the", "it w"),
        ("xé€y", "€", 0, "xé€", "xé"),
        ("x#xxx#y", "#", 3, "x#xxx#", "x#xxx"),
        ("x<|padding|>y", "<|padding|>", 0, "x<|padding|>", "x"),
    ],
)
def test_a_stop_string_ends_decoding_at_the_token_that_completes_it(text, stop, minimum, read, output):
    rules, ids, prompt = (
        StopRules(CHAT, (0,), [stop], minimum, 99),
        CHAT.tokenizer(text)["input_ids"],
        CHAT.literal(stop).ids,
    )
    end = next(count for count in range(1, len(ids) + 1) if rules.ending(prompt, ids[:count]))
    assert (rules.ending(prompt, ids[:end]), CHAT.tokenizer.decode(ids[:end])) == ("stop", read)
    assert rules.text(prompt, ids[:end], "stop") == output


@pytest.mark.parametrize("stop", ["the ", " a", "é!", "\n\n", "日本"])
def test_most_tokens_need_no_decoding_and_no_stop_string_is_missed(stop, monkeypatch):
    pieces = np.random.default_rng(0).choice([*stop, stop, "xyz", " story", "q#"], 100)
    ids, rules = CHAT.tokenizer("".join(pieces))["input_ids"], StopRules(CHAT, (0,), [stop], 0, 999)
    (unfiltered := StopRules(CHAT, (0,), [stop], 0, 999))._may_complete.update(dict.fromkeys(ids, True))
    found, expected = ([each.ending([5], ids[: end + 1]) for end in range(len(ids))] for each in (rules, unfiltered))
    assert found == expected and "stop" in found
    monkeypatch.setattr(type(CHAT), "decode", lambda *_, **__: pytest.fail("it decoded"))
    assert rules.ending([5], [*ids, CHAT.tokenizer("#")["input_ids"][0]]) is None
