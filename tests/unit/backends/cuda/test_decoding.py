"""Decoding on the simulated GPU: the paged cache, the graphs, and their budgets."""

import families
import kit
import numpy as np
import pytest
import torch
from simulated_cuda import DeviceFault, counting, simulated_gpu

from rlhf.backends import backend_for
from rlhf.backends.cuda import CudaBackend, paged_cache
from rlhf.config.schema import Sampling
from rlhf.data.templates.chat import ChatFormat
from rlhf.models.forward import packed_model
from rlhf.models.layers.linear import drop_compute_copies, refresh_compute_copies
from rlhf.models.weights.precision import FP32, Precision
from rlhf.rollout.local_sampler import LocalSampler

CHAT = ChatFormat(kit.make_tokenizer())
FAMILIES = ["gpt_neox", "gpt2", "llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "gemma3"]
LONG = list(range(5, 45))
PROMPTS = [LONG, LONG, LONG[:17], LONG[:17], [7], [5, 6, 7], [5, 6, 7]]
FAST = Precision("bf16", half_attention=True)


def sample(model, prompts=PROMPTS, rows=8, end_ids=(), **settings):
    sampler = LocalSampler(CHAT, end_ids, Sampling(**{"max_new_tokens": 4} | settings), rows)
    return sampler.sample(model, prompts, [np.random.default_rng(index) for index in range(len(prompts))])


def assert_same(responses, expected):
    assert [r.ids for r in responses] == [r.ids for r in expected]
    for ours, right in zip(responses, expected, strict=True):
        assert ours.logprobs == pytest.approx(right.logprobs, abs=2e-4)
        assert ours.cutoffs == pytest.approx(right.cutoffs, rel=2e-3)
        assert np.array_equal(ours.routes, right.routes)


@pytest.mark.parametrize("kind", [*FAMILIES, *families.RECENT])
def test_a_step_is_one_graph_that_draws_the_cpus_tokens(tiny, recent, kind):
    folder = (tiny if kind in FAMILIES else recent)(kind)
    settings = {"temperature": 0.8, "top_p": 0.8, "min_new_tokens": 2, "end_ids": (0, 9)}
    expected = sample(kit.load(folder), **settings)
    with simulated_gpu() as gpu:
        model = kit.load(folder).to(gpu)
        with counting() as tally:
            assert_same(sample(model, **settings), expected)
    assert (tally.launches["capture"], tally.launches["graph"]) == (1, 3)


def test_draws_are_the_same_as_rows_come_and_go_and_the_cache_grows(tiny, monkeypatch):
    monkeypatch.setattr(paged_cache, "PAGE", 4)
    prompts, settings = PROMPTS * 2, {"max_new_tokens": 21, "end_ids": tuple(range(0, 320, 19)), "top_k": 50}
    expected = sample(kit.load(tiny("gpt2")), prompts, **settings)
    assert {r.ending for r in expected} == {"eos", "length"}
    with simulated_gpu() as gpu:
        responses = sample(kit.load(tiny("gpt2")).to(gpu), prompts, 9, **settings)
        assert_same(responses, expected)
        for ours, right in zip(responses, expected, strict=True):
            torch.testing.assert_close(ours.hidden.cpu(), right.hidden.clone().cpu(), atol=1e-4, rtol=0)


def test_recurrent_states_and_routes_follow_their_rows_through_graphs_of_every_size(recent, monkeypatch):
    prompts, settings = PROMPTS * 2, {"max_new_tokens": 12, "end_ids": tuple(range(0, 320, 9))}
    expected = sample(kit.load(recent("qwen3_5_moe")), prompts, **settings)
    assert [len(r.routes) for r in expected] == [len(r.tokens) - 1 for r in expected]
    with simulated_gpu() as gpu:
        model = kit.load(recent("qwen3_5_moe")).to(gpu)
        assert_same(sample(model, prompts[:2], 2, **settings), expected[:2])  # its states have too few rows to be kept
        assert_same(sample(model, prompts, 9, **settings), expected)
        with counting() as tally:
            assert_same(sample(model, prompts[:3], 9, **settings), expected[:3])
    assert not tally.launches["capture"] and not tally.syncs


def test_the_device_never_waits_for_the_host_which_launches_little(tiny, gpu):
    model = kit.load(tiny("llama"), FAST).to(gpu)
    settings = {"top_p": 0.9, "stop": ["no such text"]}
    sample(model, [[5, 6]], max_new_tokens=1, **settings)
    with counting() as tally:
        sample(model, [[5, 6]], max_new_tokens=16, **settings)
    assert not tally.syncs and tally.waits.total() == 2 and tally.launches["graph"] == 16
    with counting() as shorter:
        sample(model, [[5, 6]], max_new_tokens=8, **settings)
    assert tally.launches.total() - shorter.launches.total() < 12 * 8


def test_every_graph_is_captured_in_the_first_call(tiny, gpu, monkeypatch):
    monkeypatch.setattr(paged_cache, "PAGE", 4)
    model = kit.load(tiny("llama"), FAST).to(gpu)
    ends = tuple(range(0, 320, 4))
    with counting() as first:
        sample(model, [[5]] * 17, 32, ends, max_new_tokens=1)
    with counting() as later:
        lengths = [len(r.ids) for r in sample(model, PROMPTS * 3, 32, ends, max_new_tokens=20)]
    assert (first.launches["capture"], later.launches["capture"]) == (3, 0) and max(lengths) > 8


def test_rows_pause_while_the_cache_is_full_and_draw_the_same_tokens(tiny, monkeypatch):
    prompts, held = [LONG[index:] for index in range(6)], []
    expected = sample(kit.load(tiny("llama")), prompts, max_new_tokens=60)
    with simulated_gpu() as gpu:
        model, add = kit.load(tiny("llama")).to(gpu), packed_model.CachedDecoder.add
        monkeypatch.setattr(CudaBackend, "free_memory", lambda _: 400 * model.bytes_per_token(True))
        monkeypatch.setattr(packed_model.CachedDecoder, "add", lambda self, new, _: add(self, new) or held.extend(new))
        monkeypatch.setattr(paged_cache.PagedCache, "finish", lambda cache: held.append(cache.capacity))
        responses = sample(model, prompts, max_new_tokens=60)
    assert_same(responses, expected)
    assert held.pop() * paged_cache.PAGE <= 400 and any(len(context) > len(LONG) for context in held)
    assert [len(response.hidden) for response in responses] == [60] * 6


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_a_gpu_without_the_kernel_gathers_only_what_it_can_see(tiny, monkeypatch, kind):
    folder = tiny(kind, **{"sliding_window": 5} if kind == "mistral" else {})
    expected = sample(kit.load(folder), max_new_tokens=60, end_ids=tuple(range(0, 320, 3)))
    monkeypatch.setattr(paged_cache, "_LEAST_WIDTH", 1)
    with simulated_gpu() as gpu:
        backend_for().switch_off("paged_attention")
        model = kit.load(folder).to(gpu)
        with counting() as tally:
            assert_same(sample(model, max_new_tokens=60, end_ids=tuple(range(0, 320, 3))), expected)
    assert max(keys[2] for _, queries, keys, _ in tally.attention if queries[0] == 8) == (64 if kind == "gpt2" else 5)


@pytest.mark.parametrize("change", ["update", "moved weights", "new copies", "switch"])
def test_graphs_outlive_an_update_and_nothing_else(tiny, gpu, change):
    model = kit.load(tiny("llama"), FAST).to(gpu)
    before = sample(model)
    for weight in model.parameters():
        weight.data = weight.data * 1.5 if change == "moved weights" else weight.data.mul_(1.5)
    (drop_compute_copies if change == "new copies" else refresh_compute_copies)(model)
    if change == "switch":
        backend_for().switch_off("fused_layers")
    with counting() as tally:
        after = sample(model)
    assert tally.launches["capture"] == (change != "update")
    drop_compute_copies(model)
    backend_for().switch_off("cuda_graphs")
    assert_same(after, sample(model))
    assert [r.ids for r in after] != [r.ids for r in before]


@torch.no_grad()
def test_a_group_shares_its_prompt_in_16_bits_and_pages_come_back(tiny, gpu):
    decoder = kit.load(tiny("llama"), FAST).to(gpu).decoder(8, 4096)
    cache, prompt = decoder.cache, list(range(100))
    decoder.add([prompt] * 8)
    assert len(np.union1d(cache.table, [0])) - 1 == 99 // 16 + 8 and cache.layers[0].dtype == torch.bfloat16
    capacity = cache.capacity
    decoder.keep([])
    decoder.add([prompt[::-1]] * 8)
    assert cache.capacity == capacity < 24


def test_the_cache_is_given_back_for_the_update(tiny, gpu, monkeypatch):
    model = kit.load(tiny("llama"), FP32).to(gpu)
    sample(model, max_new_tokens=1)
    assert packed_model._finished[model][0].capacity == 1
    backend_for().switch_off("paged_attention")  # now the graphs hold the cache's address, so a small one stays
    sample(model, max_new_tokens=1)
    assert packed_model._finished[model][0].capacity > 1
    monkeypatch.setattr(paged_cache, "_KEPT_SHARE", 1e-9)
    sample(model, max_new_tokens=1)
    assert model not in packed_model._finished


@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: backend_for().upload([1])])
def test_the_stand_in_refuses_to_capture_a_wait_or_an_upload(gpu, fault):
    ones = torch.ones(3, device=gpu)
    with pytest.raises(DeviceFault, match="being captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        fault(ones)


def test_the_stand_in_replays_only_what_it_recorded_where_it_lay(gpu):
    ones, graph, count = torch.ones(3, device=gpu), torch.cuda.CUDAGraph(), 2
    with torch.cuda.graph(graph):
        total = ones.add_(1)[:count].sum()
    assert ones.tolist() == [1, 1, 1] and total.isnan()
    count = 3
    graph.replay()
    graph.replay()
    assert total.item() == 6
    ones.data = ones.clone()
    with pytest.raises(DeviceFault, match="freed or moved"):
        graph.replay()
