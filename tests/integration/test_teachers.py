"""On-policy distillation."""

import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
import sample_environments
import torch
from pytest import approx
from vllm_servers import StandIn

import rlhf
from rlhf.config import load_config
from rlhf.errors import InputError, RunError
from rlhf.jobs import run as runner

GAME = {"environment": f"{sample_environments.__file__}:Uneven", "sampling__max_turns": 3}


@pytest.fixture
def taught(recipe, tiny):
    def config(output="run", **overrides):
        defaults = {"rewards": [], "distill__teacher": tiny("llama", seed=1), "train__eval_every": 0}
        return recipe("rl", output, **defaults | overrides)

    return config


@pytest.fixture
def server(tiny):
    yield (started := StandIn(tiny("llama", seed=1, spare_rows=0), untied=False, dev_mode=False))
    started.close()


def first_episodes(config, trainer="distill"):
    job = runner.checked_job(trainer, config)
    terms, _ = kit.first_step(runner.assemble(job, runner.load(job)))
    return kit.episodes_of(terms[0])


def test_prompts_alone_teach_on_policy_and_the_kl_falls(taught, caplog):
    result = rlhf.train(taught(rl={"iterations": 12, "rollouts": 16}, optimizer__lr=3e-3), trainer="distill")
    assert "Chose distill.on_policy: True" in caplog.text
    assert result.metrics[-1]["eval/teacher_kl"] < 0.9 * result.metrics[0]["eval/teacher_kl"]
    assert result.metrics[-1]["reward/mean"] > result.metrics[0]["reward/mean"]
    assert "on-policy distillation" in Path("run/model/README.md").read_text()


@pytest.mark.parametrize("settings", [{}, GAME | {"rl__algorithm": "distill"}, {"sampling__temperature": 0.7}])
def test_a_tokens_advantage_is_the_teachers_logprob_less_the_students(taught, tiny, settings):
    teacher = tiny("llama", seed=1, spare_rows=9)  # its head is wider than the student's
    config = taught(distill={"teacher": teacher, "coef": 0.5}, **settings)
    for episode in first_episodes(config):
        ours, theirs = (
            kit.plain_logprobs(kit.plain(name), episode.segments, config.sampling.temperature).detach().numpy()
            for name in (tiny(), teacher)
        )
        assert episode.advantages == approx(0.5 * (theirs - ours), abs=1e-4)


def test_the_teachers_grade_is_added_to_a_rewards_advantage(taught):
    settings = {"rewards": [kit.reward("letters")], "rl__algorithm": "grpo", "rl__kl_coef": 0}
    alone = first_episodes(taught("alone", **settings), "rl")
    both = first_episodes(taught("both", distill__on_policy=True, **settings), "rl")
    assert all(episode.teacher_kl is None for episode in alone) and any(episode.advantages.any() for episode in alone)
    for one, other in zip(alone, both, strict=True):
        assert other.advantages == approx(one.advantages - other.teacher_kl) and other.teacher_kl.any()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "distill"])
@pytest.mark.parametrize("rewards", [[], ["never"]])
def test_what_no_reward_scores_is_trained_by_the_teacher_alone(taught, algorithm, rewards):
    datasets = [
        {"path": "builtin:additions", "size": 8, "weight": 1, "rewards": ["letters"]},
        {"path": "builtin:review_openers", "size": 8, "weight": 1, "rewards": rewards},
    ]
    config = taught(
        datasets=datasets,
        rewards=[kit.reward("letters"), kit.reward("never")],
        rl__algorithm=algorithm,
        distill__coef=0.25,
        distill__on_policy=True,
        train__batch_size=8,
    )
    others = [episode for episode in first_episodes(config) if episode.dataset == "review_openers"]
    assert len(others) == 4 and all(episode.advantages == approx(-0.25 * episode.teacher_kl) for episode in others)


def test_a_student_that_is_its_teacher_does_not_move(taught, tiny):
    result = rlhf.train(taught(distill__teacher=tiny()), trainer="distill")
    assert result.metrics[-1]["eval/teacher_kl"] == approx(0, abs=1e-6)
    assert all(map(torch.equal, result.model.parameters(), kit.plain(tiny()).parameters()))


def test_it_resumes_bit_for_bit_and_only_with_its_teacher(taught, tiny):
    rlhf.train(taught("once", rl__iterations=3), trainer="distill")
    rlhf.train(taught("twice", rl__iterations=1), trainer="distill")
    with pytest.raises(InputError, match="`the teacher` was"):
        rlhf.train(taught("twice", distill__teacher=tiny(seed=2), train__resume=True), trainer="distill")
    rlhf.train("twice/config.yaml", trainer="distill", overrides={"rl.iterations": 3, "train.resume": True})
    assert kit.largest_gap("once", "twice") == 0


def test_a_server_teaches_as_the_local_model_does_through_its_faults(taught, server, caplog):
    server.before = lambda path, count: 503 if count in (12, 13) else "drop" if count == 20 else None
    rlhf.train(taught("served", distill__teacher=server.url, optimizer__eps=1e-4), trainer="distill")
    rlhf.train(taught("local", distill__teacher=server.folder, optimizer__eps=1e-4), trainer="distill")
    assert kit.largest_gap("served", "local") < 1e-5
    assert "Its requests are sent again" in caplog.text
    assert "127.0.0.1" not in Path("served/model/README.md").read_text()


def test_a_server_that_stays_away_stops_the_run_and_keeps_it(taught, server):
    config = taught(distill__teacher=server.url, sampling__server_timeout=0.2)

    def stop(event):
        if event.metrics.get("rollout/length"):
            server.before = lambda path, count: 503

    with pytest.raises(RunError, match=r"The teacher .* has not answered.*kept at iteration 1"):
        rlhf.train(config, trainer="distill", callbacks=stop)


def test_a_wrong_teacher_is_refused_by_name_before_any_weights_load(taught, tiny, server, request):
    other = StandIn(tiny("llama", tokens=300))
    request.addfinalizer(other.close)
    request.getfixturevalue("no_weights")
    short = tiny("llama", max_position_embeddings=16)
    for settings, words in [
        ({"distill__teacher": other.folder}, f"{other.folder} and the student .* different vocabularies"),
        ({"distill__teacher": other.url}, f"{other.url} and the student .* different vocabularies"),
        ({"distill__teacher": short}, "The teacher reads 16 tokens"),
        ({"model__chat_format": "open_assistant"}, "Fine-tune the teacher in this chat format"),
        ({"distill__teacher": server.url, "sampling__temperature": 0.5}, "temperature of 1"),
        ({"distill__teacher": server.url, "distill__on_policy": False}, "only the student's own samples"),
        ({"distill__teacher": None}, "No teacher is set"),
    ]:
        with pytest.raises(InputError, match=words):
            rlhf.train(taught(**settings), trainer="distill")


def test_replies_and_documents_stay_off_policy_and_a_mixture_must_say(recipe, taught):
    replies, prompts = recipe("sft").datasets[0].path, taught().datasets[0].path
    documents = kit.write_lines("documents.jsonl", [{"text": prompt} for prompt in kit.PROMPTS])
    assert [runner.checked_job("distill", taught(datasets=[path])).name for path in (replies, documents, prompts)] == [
        *["distill"] * 2,
        "rl",
    ]
    with pytest.raises(InputError, match=r"Set `distill\.on_policy`"):
        runner.checked_job("distill", taught(datasets=[replies, prompts]))


def test_a_config_that_a_release_stored_stays_off_policy():
    shutil.copy(kit.ROOT / "tests/fixtures/format_1/run/config.yaml", "old.yaml")
    Path("old.yaml").write_text(Path("old.yaml").read_text().replace("teacher: null", "teacher: large"))
    assert load_config(["old.yaml"]).distill.on_policy is False


def test_rewards_that_only_watch_are_reported_and_change_nothing(taught):
    rlhf.train(taught("plain"), trainer="distill")
    result = rlhf.train(taught("watched", rewards=[kit.reward("letters", use="eval")]), trainer="distill")
    assert np.isfinite(result.metrics[-1]["reward/parts/letters"]) and kit.largest_gap("plain", "watched") == 0
