"""PPO from end to end in one process, with a test for each kind of fault that PPO trainers are known for."""

import copy
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from pytest import approx

import rlhf
from rlhf.algorithms.base import Term
from rlhf.jobs import run as runner
from rlhf.jobs.job import Given
from rlhf.models.prediction import Distribution


@pytest.fixture
def assembled(recipe):
    """Gives the loop of a run that is ready to train."""

    def assemble(given=None, **overrides):
        job = runner.checked_job("rl", recipe(overwrite=True, **overrides), given)
        Path("run").mkdir(exist_ok=True)
        return runner.assemble(job, runner.load(job))

    return assemble


def first_batch(loop):
    return kit.episodes_of(kit.first_step(loop)[0][-1])


def iterations(result):
    return [row for row in result.metrics if row["iteration"]]


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "llama", "gemma2", "t5"])
@pytest.mark.parametrize("sampling", [{}, {"top_p": 0.7, "top_k": 40, "min_new_tokens": 4}])
def test_with_no_learning_the_ratio_is_1_and_the_kl_0(train, tiny, kind, sampling):
    result = train(model__name=tiny(kind), optimizer__lr=0, sampling=sampling | {"temperature": 0.5})
    for row in iterations(result):
        assert [row[f"policy/{key}"] for key in ("kl", "sampler_drift", "approx_kl", "clipfrac")] == approx(
            [0] * 4, abs=1e-3
        )


def test_pythia_trains_the_sampled_ids_though_many_encode_differently(assembled):
    loop = assembled(
        model__name="EleutherAI/pythia-14m", sampling__max_new_tokens=24, rl__rollouts=32, train__batch_size=32
    )
    ((term,), _), chat = kit.first_step(loop), loop.algorithm.collector.chat
    batch = kit.episodes_of(term)
    responses = [item.tokens.ids[item.tokens.targets].tolist() for item in batch]
    assert any(chat.literal(chat.decode(ids)).ids != ids for ids in responses if 0 not in ids)
    assert max(map(max, responses)) < 50277
    _, statistics = term.loss(term.examples)
    assert statistics["policy/sampler_drift"] / sum(map(len, responses)) < 1e-3


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", *kit.long("rloo")])
def test_reward_rises(train, algorithm):
    result = train(
        rl={"algorithm": algorithm, "iterations": 20, "rollouts": 32}, train__batch_size=16, optimizer__lr=3e-3
    )
    assert result.metrics[-1]["reward/mean"] > result.metrics[0]["reward/mean"] + 3
    assert ("losses/value_loss" in result.metrics[-1]) == (algorithm == "ppo")


def test_a_step_equals_textbook_ppo_on_padded_tensors(assembled, tiny):
    loop = assembled(
        optimizer={"name": "sgd", "lr": 0.1, "max_grad_norm": 0.5},
        train__batch_size=8,
        rl={"value_coef": 0.7, "value_clip_range": 0.2},
    )
    policy, ((term,), _) = loop.algorithm.model, kit.first_step(loop)
    batch = kit.episodes_of(term)
    with torch.no_grad():  # away from the sampler's weights, so that both clips come into play
        for parameter in policy.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny()).eval()
    model.load_state_dict(policy.language_model.model.state_dict())
    head, terms = copy.deepcopy(policy.critic), []
    for item in batch:
        old, old_values, advantages, returns = torch.tensor(
            np.stack([item.logprobs, item.values, item.advantages, item.returns])
        ).float()
        ids, at = torch.tensor(item.tokens.ids).long(), item.tokens.targets
        output = model(ids[None], output_hidden_states=True)
        ratio = (output.logits[0, at - 1, :320].log_softmax(-1)[range(len(at)), ids[at]] - old).exp()
        mean, std = item.value_scale
        values = mean + std * head([item.tokens], output.hidden_states[-1][0, at - 1], [item.answer])
        near = old_values + (values - old_values).clamp(-0.2, 0.2)
        critic = 0.5 * torch.max((values - returns) ** 2, (near - returns) ** 2) / std**2
        terms.append(-torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.7 * critic)
    torch.cat(terms).mean().backward()
    parameters = [*model.parameters(), *head.parameters()]
    norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
    torch.optim.SGD(parameters, lr=0.1).step()

    result = loop.engine.step([term], 1.0)
    assert result.metrics["grad_norm"] == approx(float(norm), rel=1e-4) and norm > 0.5
    assert 0 < result.metrics["policy/clipfrac"] < 1
    torch.testing.assert_close(list(policy.parameters()), parameters, atol=1e-6, rtol=0)


def test_adamw_with_clipping_equals_pytorchs(assembled):
    loop = assembled(optimizer={"lr": 0.01, "max_grad_norm": 0.1, "weight_decay": 0.1, "eps": 1e-3})
    weight = loop.algorithm.model.language_model.head.weight
    twin = weight.detach().clone().requires_grad_()
    optimizer = torch.optim.AdamW([twin], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1, eps=1e-3)
    for power in (2, 4, 2):
        loop.engine.step(
            [Term([[0]], lambda _, power=power: (weight.pow(power).sum(), {"loss": weight.sum()}), 1)], 1.0
        )
        optimizer.zero_grad()
        twin.pow(power).sum().backward()
        torch.nn.utils.clip_grad_norm_([twin], 0.1)
        optimizer.step()
    torch.testing.assert_close(weight, twin, atol=1e-6, rtol=0)


def test_the_score_lands_on_the_last_sampled_token_and_no_eos_is_added(assembled):
    settings = {
        "gamma": 0.0,
        "kl_coef": 0,
        "whiten_advantages": False,
        "no_eos_penalty": 0.5,
        "clip_reward": 2,
        "rollouts": 64,
    }
    given = Given(functions={"three": lambda outputs: [3] * len(outputs)})
    loop = assembled(given, rewards=[{"function": "three"}], rl=settings, train__batch_size=64)
    sampler, ends = loop.algorithm.collector.sampler, tuple(range(0, 320, 8))
    object.__setattr__(sampler.stops, "end_ids", ends)
    batch = first_batch(loop)
    for item in batch:
        response = item.tokens.ids[item.tokens.targets]
        assert response[-1] in ends or len(response) == 8
        assert item.returns.tolist() == [0] * (len(response) - 1) + [2 if response[-1] in ends else 1.5]
    assert {(1, 2), (8, 1.5)} <= {(len(item.logprobs), item.returns[-1]) for item in batch}


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_a_group_that_scores_alike_feels_the_kl_penalty_at_its_own_size(assembled, algorithm):
    given = Given(functions={"one": lambda outputs: [1] * len(outputs)})
    settings = {"algorithm": algorithm, "rollouts": 2, "group_size": 2, "kl_coef": 0.03}
    loop = assembled(given, rewards=[{"function": "one"}], rl=settings, train__batch_size=2)
    loop.algorithm.model.language_model.head.weight.data.mul_(1.5)
    batch, reference = first_batch(loop), loop.algorithm.collector.reference
    first, second = (
        item.logprobs.sum() - float(reference.predict([item.tokens]).logprobs(Distribution(320)).sum())
        for item in batch
    )
    assert abs(first - second) > 0.01
    assert [item.advantages[0] for item in batch] == approx(
        [0.03 * (second - first), 0.03 * (first - second)], abs=1e-5
    )


def test_the_kl_penalty_is_charged_token_by_token(assembled):
    given = Given(functions={"zero": lambda outputs: [0] * len(outputs)})
    loop = assembled(
        given, rewards=[{"function": "zero"}], rl={"gamma": 0.0, "kl_coef": 0.3, "whiten_advantages": False}
    )
    loop.algorithm.model.language_model.head.weight.data.mul_(1.5)
    for item in first_batch(loop):
        reference = loop.algorithm.collector.reference.predict([item.tokens]).logprobs(Distribution(320)).numpy()
        assert item.advantages + item.values == approx(-0.3 * (item.logprobs - reference), abs=1e-5)
        assert np.abs(item.advantages).max() > 0.01


@pytest.mark.parametrize("scale", ["running", "fixed"])
def test_scaling_makes_the_size_of_the_reward_irrelevant(train, scale):
    options = {"rl__scale_reward": scale, "optimizer__name": "sgd"}
    small, large = (train(output=str(w), rewards=[kit.reward("letters", weight=w)], **options) for w in (1, 100))
    assert kit.largest_gap(small.run_dir, large.run_dir) < 1e-6


@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.5}, {"min_new_tokens": 8}])
def test_truncated_sampling_does_not_drift_into_negative_kl(train, sampling):
    result = train(sampling=sampling, rl={"iterations": 12, "rollouts": 32, "kl_coef": 1.0}, train__batch_size=16)
    kls = [row["policy/kl"] for row in iterations(result)]
    assert min(kls) > -0.1 and np.mean(kls[-6:]) > 0


@pytest.mark.parametrize("rollouts", [1, 8])
def test_a_constant_reward_and_a_single_token_stay_finite(recipe, caplog, rollouts):
    config = recipe(
        rl={"rollouts": rollouts, "scale_reward": "running"}, train__batch_size=1, sampling__max_new_tokens=1
    )
    result = rlhf.train(config, rewards=lambda outputs: [0.1] * len(outputs))
    assert result.metrics[-1]["guards/skipped_steps"] == 0
    assert result.metrics[-1]["losses/value_loss"] < 1
    assert "Every rollout got the same reward" in caplog.text


def test_micro_batches_and_memory_controls_do_not_change_the_update(train):
    options = {"optimizer": {"name": "sgd", "lr": 0.05}, "train__batch_size": 8}
    frugal = {"micro_batch_tokens": 1, "decode_rows": 3, "gradient_checkpointing": True, "offload_reference": True}
    whole, pieces, still = (
        train(output="a", **options),
        train(output="b", memory=frugal, **options),
        train(output="c", optimizer__lr=0),
    )
    assert kit.largest_gap(whole.run_dir, pieces.run_dir) < 1e-6 < 1e-3 < kit.largest_gap(whole.run_dir, still.run_dir)


def test_the_updates_peak_memory_follows_the_micro_batch(assembled):
    def peak(rollouts, budget):
        loop = assembled(rl__rollouts=rollouts, train__batch_size=rollouts, memory__micro_batch_tokens=budget)
        step = kit.first_step(loop)[0]
        with torch.profiler.profile(profile_memory=True) as profile:
            loop.engine.step(step, 1.0)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()

    few = peak(8, 128)
    assert peak(96, 128) < 1.3 * few < peak(96, 4096) / 3


@pytest.mark.parametrize(
    "model",
    [{"trainable_layers": 1}, {"frozen_layers": 1}, {"lora": {}}, {"added_tokens": [f"<{n}>" for n in "abcde"]}],
)
def test_the_reference_stays_the_starting_policy(assembled, model):
    loop, batch = assembled(model=model, optimizer__lr=0.01), kit.random_batch(0)
    policy, reference = loop.algorithm.model.language_model, loop.algorithm.collector.reference.model
    distribution = loop.algorithm.collector.sampler.distribution
    start = policy(batch).logprobs(distribution)
    loop._train_round()
    torch.testing.assert_close(reference(batch).logprobs(distribution), start, atol=1e-5, rtol=0)
    assert (policy(batch).logprobs(distribution) - start).abs().mean() > 0.01
    frozen = {parameter for parameter in policy.parameters() if not parameter.requires_grad}
    assert frozen <= set(reference.parameters()) and bool(frozen) != ("added_tokens" in model)


def test_lora_on_an_sft_adapter_starts_from_that_adapter(train, assembled):
    sft = train("sft", "sft", model__lora={"export": "adapter"}, optimizer__lr=0.01)
    loop, (tokens,) = assembled(model={"name": "sft/model", "lora": {}}), kit.random_batch(0, count=1)
    loop._train_round()
    adapted = transformers.AutoModelForCausalLM.from_pretrained(sft.model.name_or_path)
    adapted.resize_token_embeddings(325)
    expected = kit.plain_logits(peft.PeftModel.from_pretrained(adapted, "sft/model").eval(), tokens).log_softmax(-1)
    found = loop.algorithm.collector.reference.predict([tokens]).all_logprobs(Distribution(325), slice(None))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "model"),
    [("gpt_neox", {}), ("gpt2", {"lora": {}}), ("llama", {"chat_format": "open_assistant"}), ("t5", {"lora": {}})],
)
def test_the_export_loads_in_plain_transformers_with_the_same_logits(recipe, tiny, monkeypatch, kind, model):
    (tokens,), seen = kit.random_batch(1, count=1), []
    job = runner.checked_job("rl", recipe(model=model | {"name": tiny(kind)}, optimizer__lr=0.003))
    monkeypatch.setattr(
        job,
        "finish",
        lambda algorithm, _: seen.append(
            algorithm.model.language_model([tokens]).all_logprobs(Distribution(320), slice(None))
        ),
    )
    runner.run(job)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    exported, report = auto.from_pretrained("run/model", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(
        kit.plain_logits(exported, tokens)[:, :320].log_softmax(-1), seen[0][:, :320], atol=1e-4, rtol=0
    )


def test_the_weights_are_loaded_once(train, monkeypatch):
    loads, original = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loads.append(a) or original(*a, **k)
    )
    train()
    assert len(loads) == 1


def test_a_tiny_kl_target_raises_the_coefficient(train):
    result = train(rl={"iterations": 5, "rollouts": 32, "kl_target": 1e-4, "kl_horizon": 64}, optimizer__lr=3e-3)
    coefs = [row["kl_ctl_value"] for row in iterations(result)]
    assert coefs[-1] == approx(coefs[1] * 1.1**3)


def test_a_separate_critic_starts_as_the_reward_model(assembled, tiny):
    name = tiny(labels=1, seed=2)
    loop, theirs = assembled(rl__critic=name), transformers.AutoModelForSequenceClassification.from_pretrained(name)
    item = first_batch(loop)[0]
    prompt = torch.tensor(item.tokens.ids[: item.tokens.targets[0]]).long()[None]
    assert item.values[0] == approx(theirs(prompt).logits.item(), abs=1e-4)
    loop._train_round()
    assert not torch.equal(loop.algorithm.model.critic.model.score.weight, theirs.score.weight)


def test_ptx_mixes_in_a_language_model_loss(train, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(kit.PROMPTS))
    losses = {}
    for coef in (1e-6, 5):
        result = train(
            output=str(coef), rl={"iterations": 5, "ptx": {"datasets": ["text.txt"], "coef": coef}}, optimizer__lr=3e-3
        )
        losses[coef] = result.metrics[-1]["losses/ptx_loss"]
    assert losses[5] < losses[1e-6] - 1


def test_the_run_folder_and_its_config_rerun_the_job(train, cli):
    first = train(train__eval_every=1)
    assert {"config.yaml", "metrics.jsonl", "samples.jsonl", "report.html", "checkpoints", "model"} <= {
        p.name for p in first.run_dir.iterdir()
    }
    assert [(row["step"], row["iteration"]) for row in first.metrics] == [(0, 0), (4, 1), (8, 2)]
    assert {"step", "prompt", "output", "reward"} <= kit.read_lines("run/samples.jsonl")[0].keys()
    assert {path.suffix for path in first.run_dir.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    printed = cli("rl", "--configs", "run/config.yaml", "--output_dir", "again")
    assert "Before and after" in printed and "again/model" in printed
    assert kit.largest_gap("run", "again") == 0
