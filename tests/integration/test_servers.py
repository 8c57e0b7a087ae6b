"""Sampling on servers, and ahead of the trainer. With RLHF_VLLM, `make test-long` repeats some cases on vLLM."""

import asyncio
import os
import threading
import time
from pathlib import Path

import kit
import math_verify
import numpy as np
import pytest
import sample_agents
import sample_environments
from vllm_servers import RealServer, StandIn

import rlhf
from rlhf.rollout.served.client import Client

# vLLM's kernels want heads of 64.
TIED = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
TIED |= {"spare_rows": 0, "initializer_range": 0.05}
GRPO = {"rl": {"algorithm": "grpo", "iterations": 3, "rollouts": 8, "epochs": 1}, "train__eval_size": 2}
REAL = [pytest.mark.long, pytest.mark.skipif("RLHF_VLLM" not in os.environ, reason="RLHF_VLLM names no executable")]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", **TIED)


@pytest.fixture(scope="module", params=[StandIn, pytest.param(RealServer, marks=REAL)])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(kind, model):
    yield (started := kind(model))
    started.close()


@pytest.fixture(scope="module")
def lora_server(kind, model):
    yield (started := kind(model, untied=False))
    started.close()


@pytest.fixture
def stand_in(request, model):
    def start(folder=model, **options):
        request.addfinalizer((started := StandIn(folder, **options)).close)
        return started

    return start


@pytest.fixture
def served(recipe, model):
    def run(*servers, output="run", callbacks=(), **overrides):
        settings = GRPO | {"model__name": model, "sampling__server": [each.url for each in servers]} | overrides
        return rlhf.train(recipe(output=output, **settings), callbacks=callbacks)

    return run


def rollouts(run):
    return [(row["iteration"], row["messages"]) for row in kit.read_lines(f"{run}/rollouts.jsonl")]


def prompts(run):
    return [(iteration, messages[0]) for iteration, messages in rollouts(run)]


@pytest.mark.parametrize("lora", [None, {}])
def test_grpo_raises_its_reward_through_a_server(served, server, lora_server, lora):
    settings = {"rl__iterations": 8, "rl__rollouts": 16, "train__eval_size": 8, "train__batch_size": 16}
    settings |= {"model__lora": lora, "optimizer__lr": 2e-3 if lora is None else 1e-2, "rl__kl_coef": 0}
    first, *_, last = metrics = served(server if lora is None else lora_server, **settings).metrics
    assert last["reward/mean"] > first["reward/mean"] + 0.15
    assert all(row["policy/sampler_drift"] < 1e-3 for row in metrics[1:])
    assert not list(Path("run").glob("server_weights*"))


def test_ppo_takes_episodes_stop_strings_and_top_p_through_a_server(served, server):
    game = {"environment": f"{sample_environments.__file__}:Uneven", "rewards": [], "sampling__max_turns": 3}
    last = served(server, **game, rl__algorithm="ppo", sampling__top_p=0.9, sampling__stop="e").metrics[-1]
    assert last["episodes/turns"] > 1.5 and last["policy/sampler_drift"] < 1e-3 and last["losses/value_loss"] > 0
    said = [message["content"] for _, messages in rollouts("run") for message in messages[1::2]]
    assert last["rollout/finished"] > 0 and not any("e" in text for text in said)


def test_a_server_answers_an_agent(served, server):
    agent = {"agent": f"{sample_agents.__file__}:wanders", "rewards": [], "rl__iterations": 2}
    last = served(server, **agent, sampling__max_new_tokens=4).metrics[-1]
    assert last["episodes/turns"] > last["episodes/segments"] > 1 and last["rollout/unscored"] == 0
    assert last["policy/sampler_drift"] < 1e-3


def test_a_server_with_other_weights_is_caught_before_any_update(served, lora_server, tiny):
    with pytest.raises(rlhf.RunError, match="does not hold the trainer's weights: its log-probs are off by"):
        served(lora_server, model__name=tiny("llama", seed=1, **TIED), model__lora={})
    assert not kit.read_lines("run/metrics.jsonl")


def test_preflight_names_what_is_wrong_and_the_command(served, lora_server, tiny, no_weights):
    wrong = {
        "would go stale.*--hf-overrides": {},
        "tokenizer is not this run's": {"model__name": tiny("llama", tokens=300, **TIED)},
        "`hidden_size` is not that of": {"model__name": tiny("llama", spare_rows=0)},
        "may have 136.*--max-model-len 136": {
            "model__name": tiny(max_position_embeddings=256),
            "sampling": {"max_prompt_tokens": 32, "max_new_tokens": 104},
        },
        "raw_logprobs.*--logprobs-mode processed_logprobs": {"sampling__temperature": 0.5},
        "does not suit.*processed_logprobs": {"sampling__min_new_tokens": 2},
        "adds tokens": {"model__added_tokens": ["<new>"]},
        "no new adapter of rank 20.*UPDATING=1 vllm serve .* --max-lora-rank 32": {"model__lora": {"r": 20}},
    }
    for message, overrides in wrong.items():
        with pytest.raises(rlhf.InputError, match=message):
            served(lora_server, **overrides)


def test_a_restart_between_iterations_changes_nothing(served, server):
    served(server, output="calm", rl__staleness=1)
    served(server, rl__staleness=1, callbacks=lambda event: server.restart() if event.iteration == 1 else None)
    assert rollouts("run") == rollouts("calm")


def test_a_server_that_is_down_or_takes_no_weights_is_refused(served, stand_in, no_weights):
    (down := stand_in()).close()
    with pytest.raises(rlhf.InputError, match=r"(?s)gave no answer.*allows no weight updates.*VLLM_SERVER_DEV_MODE=1"):
        served(down, stand_in(dev_mode=False))


@pytest.mark.parametrize(
    ("takes", "message"), [(lambda name: False, "are as before"), (lambda name: "lm_head" not in name, "are off by")]
)
def test_stale_or_half_loaded_weights_stop_the_run(served, stand_in, takes, message):
    server = stand_in()
    with pytest.raises(rlhf.RunError, match=f"{server.url} does not hold .* {message}.*kept at iteration 1"):
        served(server, optimizer__lr=3e-3, callbacks=lambda event: setattr(server, "takes", takes))


def test_steps_too_small_to_show_one_at_a_time_add_up(served, stand_in):
    server = stand_in()
    with pytest.raises(rlhf.RunError, match=r"does not hold .*kept at iteration [2-9]"):
        served(
            server,
            optimizer__lr=1e-6,
            rl__iterations=10,
            callbacks=lambda event: setattr(server, "takes", lambda name: False),
        )


def test_killing_a_server_at_ten_moments_loses_nothing(served, stand_in):
    served(calm := stand_in(), output="calm", rl__staleness=1)
    after_preflight = calm.paths.index("/server_info") + 2
    moments = set(np.random.default_rng(0).choice(range(after_preflight, len(calm.paths)), 10, replace=False))

    def kill(path, count):
        if count in moments:
            moments.remove(count)
            server.restart()
            return "drop"
        return None

    (server := stand_in()).before = kill
    served(server, rl__staleness=1)
    assert not moments and rollouts("run") == rollouts("calm") and kit.largest_gap("run", "calm") == 0


@REAL[0]
@REAL[1]
def test_killing_a_real_server_at_ten_moments_loses_nothing(served, model, request, monkeypatch):
    request.addfinalizer((server := RealServer(model)).close)
    paths, moments, ask = [], set(), Client.ask

    async def ask_and_kill(client, path, *arguments, **options):
        paths.append(path)
        answer = asyncio.ensure_future(ask(client, path, *arguments, **options))
        if (count := len(paths)) in moments:
            moments.remove(count)
            await asyncio.sleep(0.002)  # so that the request is under way
            server.restart()
        return await answer

    monkeypatch.setattr(Client, "ask", ask_and_kill)
    served(server, output="calm", rl__staleness=1)
    moments |= set(np.random.default_rng(0).choice(range(paths.index("/collective_rpc"), len(paths)), 10, False))
    paths.clear()
    served(server, rl__staleness=1)
    assert not moments and rollouts("run") == rollouts("calm") and kit.largest_gap("run", "calm") < 1e-4


@REAL[0]
@REAL[1]
def test_gemma_2_reaches_a_real_server_with_no_head(served, tiny, request):
    folder = tiny("gemma2", **TIED, head_dim=64, sliding_window=128, final_logit_softcapping=30.0)
    request.addfinalizer((server := RealServer(folder, untied=False, lora=False)).close)
    last = served(server, model__name=folder, optimizer__lr=5e-3).metrics[-1]
    assert last["policy/sampler_drift"] < 2e-3 and abs(last["policy/kl"]) > 0.02


@pytest.mark.parametrize("fault", ["errors", *kit.long("hangs", "restarts unseen")])
def test_a_faulty_servers_requests_go_to_another(served, stand_in, caplog, fault):
    served(stand_in(), output="calm")
    faulty = stand_in()

    def misbehave(path, count):
        if path == "/v1/completions" and count > 20 and faulty.tag != "default" and faulty.paths[-2] == "/weight_info":
            return {"errors": lambda: 500, "hangs": lambda: time.sleep(4), "restarts unseen": faulty.restart}[fault]()
        return None

    faulty.before = misbehave
    served(faulty, stand_in(), sampling__server_timeout=3 if fault == "hangs" else 600)
    assert f"{faulty.url} failed" in caplog.text and rollouts("run") == rollouts("calm")


def test_when_all_are_gone_the_run_is_kept_and_a_resume_samples_what_was_in_flight(served, stand_in):
    settings = {"rl__iterations": 5, "rl__staleness": 2, "sampling__server_timeout": 2}
    served(server := stand_in(), output="calm", **settings)
    with pytest.raises(rlhf.RunError, match=r"No server has answered.*gave no answer.*kept at iteration [123]"):
        served(server, callbacks=lambda event: server.close() if event.iteration == 1 else None, **settings)
    served(stand_in(), train__resume=True, **settings)
    assert prompts("run") == prompts("calm")


@pytest.mark.long  # test_scale.py makes the same comparison under FSDP2
def test_two_ranks_share_the_servers_and_equal_one(served, stand_in, recipe, model, fork_ranks):
    served(server := stand_in(), output="one", rl__staleness=1, optimizer__eps=1e-4)
    settings = {"model__name": model, "sampling__server": server.url, "rl__staleness": 1, "optimizer__eps": 1e-4}
    job = "rl", recipe(output="two", **GRPO, **settings).model_dump(exclude_unset=True), False
    for rank in fork_ranks("train_each", job):
        rank.finish()
    assert rollouts("two") == rollouts("one") and kit.largest_gap("one", "two") < 1e-5


@pytest.mark.parametrize("staleness", [1, 2])
def test_each_batch_is_sampled_by_weights_at_most_so_old_and_weighed_by_the_gap(train, staleness):
    Path("spy.py").write_text(
        "import numpy as np\n"
        "def advantage(episodes, settings):\n"
        "    print(*np.unique(np.concatenate([e.versions for e in episodes])), file=open('versions', 'a'))\n"
        "    return [1.0] * len(episodes)\n"
        "def loss(inputs, settings):\n"
        "    return 1 + inputs.logprobs - inputs.logprobs.detach()\n"
    )
    own = {"rl__advantage": "spy.py:advantage", "rl__loss": "spy.py:loss", "rl__importance_cap": 1.02}
    settings = GRPO | own | {"rl__iterations": 5, "train__batch_size": 8}
    metrics = train(**settings, rl__staleness=staleness).metrics[1:]
    assert Path("versions").read_text().split() == [str(max(0, index - staleness)) for index in range(5)]
    assert [row["rollout/staleness"] for row in metrics] == [min(index, staleness) for index in range(5)]
    assert metrics[0]["policy/sampler_drift"] < 1e-4 and 0 < metrics[-1]["policy/importance_capped"] < 1
    assert [row["losses/policy_loss"] for row in metrics] == pytest.approx(
        [row["policy/importance"] for row in metrics]
    )
    train(output="fresh", **settings)
    assert prompts("run") == prompts("fresh")


@pytest.mark.parametrize("rollouts_later", [4, 16])
def test_a_resume_with_other_rollouts_keeps_the_order_of_the_prompts(recipe, train, rollouts_later):
    settings = GRPO | {"rl__staleness": 2, "rl__iterations": 5, "rl__logged_rollouts": 16}
    rlhf.train(recipe(**settings), callbacks=lambda event: event.stop() if event.iteration == 2 else None)
    train(**settings, train__resume=True, rl__rollouts=rollouts_later)
    train(output="unbroken", **settings | {"rl__iterations": 4}, rl__rollouts=16)
    ours, right = ([prompt for _, prompt in prompts(run)] for run in ("run", "unbroken"))
    assert ours == right[: 16 + 3 * rollouts_later]


def test_a_reward_is_at_work_while_the_trainer_updates(recipe):
    calls, is_updated = [], threading.Event()

    def reward(outputs):
        calls.append(len(outputs))
        return [float(calls.count(8) < 2 or is_updated.wait(30))] * len(outputs)

    def note(event):
        is_updated.set() if event.iteration == 1 else None

    metrics = rlhf.train(recipe(**GRPO, rl__staleness=1), rewards=reward, callbacks=note).metrics
    assert metrics[2]["rollout_scores/mean"] == 1 and "time/rollout_trainer_waits" in metrics[2]


def test_a_rollback_drops_what_was_in_flight(served, stand_in, monkeypatch):
    checks = iter([False] * 3 + [True])

    def check_kl(*_, **__):
        if next(checks, False):
            raise rlhf.errors.Diverged("of the test")

    monkeypatch.setattr("rlhf.algorithms.rl.health.Health.check_kl", check_kl)
    metrics = served(stand_in(), rl__staleness=1, rl__iterations=4).metrics
    assert metrics[-1]["guards/rollbacks"] == 1 and metrics[1]["policy/sampler_drift"] < 1e-4


def test_a_server_that_has_recovered_gets_requests_again(served, stand_in, monkeypatch):
    monkeypatch.setattr("rlhf.rollout.served.pool._AVOIDANCE", 0)
    monkeypatch.setattr("rlhf.rollout.served.pool._FIRST_WAIT", 1e-3)
    once = iter([500])
    (faulty := stand_in()).before = lambda path, count: next(once, None) if path == "/collective_rpc" else None
    served(faulty, stand_in(), callbacks=lambda event: faulty.paths.clear() if event.iteration == 2 else None)
    assert next(once, None) is None and faulty.paths.count("/v1/completions") > 2


def test_a_frozen_server_holds_up_only_one_iteration(served, stand_in, monkeypatch):
    monkeypatch.setattr("rlhf.rollout.served.pool._AVOIDANCE", 1000)  # longer than the run, on any machine
    frozen = stand_in()

    def freeze(event):
        if event.iteration == 0:
            frozen.paths.clear()
            frozen.before = lambda path, count: time.sleep(5)

    served(frozen, stand_in(), sampling__server_timeout=3, callbacks=freeze)
    assert frozen.paths == ["/weight_info"]


def test_a_reward_that_would_hide_a_failed_signal_is_refused(recipe, no_weights):
    def forgiving(outputs):
        try:
            return [float(bool(math_verify.parse(text))) for text in outputs]
        except ValueError:
            return [0.0] * len(outputs)

    with pytest.raises(rlhf.InputError, match=r"uses signals.*rl.staleness: 0"):
        rlhf.train(recipe(rl__staleness=1), rewards=forgiving)
