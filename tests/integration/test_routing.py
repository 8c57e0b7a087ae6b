"""The trainer sends each token to the experts that the sampler did."""

import kit
import numpy as np
import pytest
import torch

from rlhf.jobs import run
from rlhf.models.language_model import with_routes_of
from rlhf.models.layers.layout import Packed
from rlhf.models.prediction import Distribution
from rlhf.rollout.scheduler import Row
from rlhf.types import Tokens

GAME = {"environment": f"{kit.ROOT}/tests/sample_environments.py:Uneven", "rewards": [], "sampling__max_turns": 3}


@pytest.fixture
def still(train, recent):
    """The last metrics of a mixture of experts in 16 bits, at a learning rate of 0."""
    name = recent("qwen3_moe", num_experts=16, num_hidden_layers=4, norm_topk_prob=True, initializer_range=0.2)
    settings = {
        "model": {"name": name, "precision": "bf16"},
        "rl": {"algorithm": "grpo", "rollouts": 8, "iterations": 1, "epochs": 1},
        "sampling": {"min_new_tokens": 40, "max_new_tokens": 40},
        "train": {"batch_size": 8, "eval_size": 1},
    }
    return lambda output, **changes: train(output=output, optimizer__lr=0, **settings, **changes).metrics[-1]


def test_a_16_bit_mixture_clips_no_token_only_if_its_routing_is_replayed(still, gpu, monkeypatch):
    # In 16 bits a run starts its ratios from a pass of the trainer's own, which would hide the difference in the
    # importance weights. Here they start from the sampler's log-probs.
    monkeypatch.setattr("rlhf.algorithms.rl.update.needs_recomputing", lambda *_: False)
    replayed, free = still("replayed"), still("free", rl__replay_routing=False)
    print(replayed, free)
    assert replayed["policy/clipfrac"] == 0 < free["policy/clipfrac"]
    assert replayed["policy/sampler_drift"] < free["policy/sampler_drift"]
    assert 0 < replayed["policy/rerouted"] < 0.2 and "policy/rerouted" not in free


def test_replayed_routes_decide_the_result_and_the_router_still_learns(recent):
    model, batch = kit.load(recent("mixtral")), kit.random_batch(0, count=2)
    routed = with_routes_of(batch, own := model(batch))
    other = [Tokens(each.ids, each.targets, np.sort((each.routes + 1) % 4)) for each in routed]
    same, changed = model(routed), model(other)
    assert not same.rerouted.any() and changed.rerouted.all()
    torch.testing.assert_close(same.hidden, own.hidden)
    assert (changed.hidden - own.hidden).abs().mean() > 0.1
    changed.loss(Distribution(320), lambda logprobs, _: logprobs.sum())[0].backward()
    assert model.model.model.layers[0].mlp.gate.weight.grad.any()


@pytest.mark.parametrize("case", ["qwen3_moe", "granitemoe", "glm4_moe", "gpt_oss", "gemma4 with experts"])
def test_replaying_a_routers_own_choice_gives_its_own_weights_and_gradients(recent, case):
    theirs, ours, batch = kit.plain(recent(case)), kit.load(recent(case)), kit.random_batch(0, count=2)
    assert max(kit.compare_with_plain(ours, theirs, with_routes_of(batch, ours(batch)))) < 1e-4


def test_a_prefix_is_shared_only_as_far_as_its_routes_agree():
    ids, routes = np.arange(6), np.zeros((6, 2, 2), np.uint8)
    (other := routes.copy())[4, 1, 0] = 3
    first, second = Packed([ids, ids], torch.device("cpu"), routes=[routes, other]).rows
    assert list(first == second) == [True] * 4 + [False] * 2


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_5_moe"])
@pytest.mark.parametrize("reported", [True, False])
def test_an_episodes_routes_cover_every_turn(recipe, recent, monkeypatch, case, reported):
    """Without a report, as from a server, they are those of the trainer's first pass."""
    if not reported:
        monkeypatch.setattr(Row, "finish", lambda row: None)
    job = run.checked_job("rl", recipe(**GAME, model__name=recent(case), rl__staleness=int(not reported)))
    loop = run.assemble(job, run.load(job))
    monkeypatch.setattr(loop.algorithm.collector.sampler, "is_remote", not reported)
    (term,), _ = kit.first_step(loop)
    loop.algorithm.close()
    segments = [segment for episode in kit.episodes_of(term) for segment in episode.segments]
    assert any(np.diff(segment.targets).max(initial=0) > 1 for segment in segments)
    bare = [Tokens(segment.ids, segment.targets) for segment in segments]
    for segment, right in zip(segments, with_routes_of(bare, loop.algorithm.model.language_model(bare)), strict=True):
        assert segment.routes.dtype == np.uint8 and np.array_equal(segment.routes, right.routes)
    statistics = term.loss(term.examples)[1]
    assert statistics["policy/rerouted"] == 0 and statistics["policy/sampler_drift"] < 1e-4 * term.count


def test_the_reference_routes_by_itself(recipe, recent, monkeypatch):
    job = run.checked_job("rl", recipe(model__name=recent("mixtral")))
    loop, seen = run.assemble(job, run.load(job)), []
    reference = loop.algorithm.collector.reference
    monkeypatch.setattr(reference, "predict", lambda batch: seen.extend(batch) or reference.model(batch))
    kit.first_step(loop)
    assert seen and all(tokens.routes is None for tokens in seen)
