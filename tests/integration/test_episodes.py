"""Episodes of many turns through the real sampler, trainer and commands."""

import io
import itertools
import json
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import kit
import numpy as np
import pytest
import sample_environments as own
import templates
from simulated_cuda import simulated_gpu

import rlhf
from rlhf.models.forward import packed_model

GAME = {"environment": f"{own.__file__}:Uneven", "rewards": [], "sampling__max_turns": 3}
ONCE = {"rl__iterations": 1, "rl__epochs": 1, "train__eval_size": 2}


def drift(result):
    assert result.metrics[1]["episodes/turns"] > 1.5
    return result.metrics[1]["policy/sampler_drift"]


@pytest.mark.parametrize("shape", templates.SHAPES)
def test_the_sampler_and_the_trainer_agree_across_turns(train, tiny, shape):
    templates.tokenizer(shape).save_pretrained("tokenizer")
    model = {"name": tiny("llama", max_position_embeddings=512), "tokenizer": "tokenizer", "precision": "fp32"}
    assert drift(train(**GAME, **ONCE, model=model, sampling__max_prompt_tokens=128)) < 1e-4


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "gemma3_text", "opt"])
def test_they_agree_in_each_family_with_few_rows_and_a_least_length(train, tiny, kind, either_kernels):
    settings = {"sampling__min_new_tokens": 3, "sampling__top_p": 0.9, "memory__decode_rows": 3}
    assert drift(train(**GAME, **ONCE, model__name=tiny(kind), **settings)) < 1e-4


def test_a_gpus_paged_cache_gives_the_same_episodes(train, tiny):
    settings = GAME | ONCE | {"model__name": tiny("llama"), "rl__rollouts": 4, "sampling__max_new_tokens": 3}
    with simulated_gpu():
        assert drift(train(output="gpu", **settings)) < 1e-4
    train(output="cpu", **settings)
    ours, right = ([row["messages"] for row in kit.read_lines(f"{run}/rollouts.jsonl")] for run in ("gpu", "cpu"))
    assert ours == right


def test_no_token_passes_through_the_model_twice(train, monkeypatch):
    read, run_body, roll_out = [], packed_model.run_body, rlhf.rollout.collector.roll_out

    def counted(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(packed_model, "run_body", lambda *a: read.append(len(a[1])) or run_body(*a))
            transcripts, idle = roll_out(*arguments)
        assert 0 < sum(read) <= sum(len(transcript.segments[0].tokens) - 1 for transcript in transcripts)
        read.clear()
        return transcripts, idle

    monkeypatch.setattr("rlhf.rollout.collector.roll_out", counted)
    assert drift(train(**GAME, **ONCE)) < 1e-4


def test_the_others_go_on_while_one_episode_waits(recipe):
    steps, others_are_done = [], threading.Event()

    class Gate:
        def reset(self, slow):
            self.slow = slow

        def step(self, reply):
            if self.slow:
                return "a", float(others_are_done.wait(30)), True
            steps.append(reply)
            if len(steps) % 9 == 0:
                others_are_done.set()
            return "a", 0, False

    prompts = [{"prompt": f"Row {index}", "slow": not index} for index in range(4)]
    config = recipe(rewards=[], sampling__max_turns=3, rl__rollouts=4, **ONCE | {"train__eval_size": 4})
    result = rlhf.train(config, prompts=prompts, eval_prompts=prompts, environment=Gate)
    assert result.metrics[0]["reward/mean"] == 1 / 4


def test_gae_runs_over_the_policys_tokens_with_a_reward_at_each_turn(train):
    Path("spy.py").write_text(
        "from rlhf.algorithms.rl.advantages import from_critic\n"
        "import numpy as np\n"
        "def advantage(episodes, settings):\n"
        "    for episode, found in zip(episodes, advantages := from_critic(episodes, settings)):\n"
        "        ends = np.cumsum(episode.sample.turns.lengths) - 1\n"
        "        assert set(np.flatnonzero(episode.rewards)) <= set(ends) and len(found) == ends[-1] + 1\n"
        "        assert np.allclose(found + episode.values, np.cumsum(episode.rewards[::-1])[::-1], atol=1e-4)\n"
        "    return advantages\n"
    )
    result = train(**GAME, **ONCE, rl__advantage="spy.py:advantage", rl__lam=1, rl__whiten_advantages=False)
    assert result.metrics[1]["rollout/length"] <= 8 * result.metrics[1]["episodes/turns"]


@pytest.mark.parametrize("algorithm", ["rloo", "dapo", "dr_grpo", "gspo", "cispo", "reinforce_pp"])
def test_every_algorithm_takes_episodes(train, algorithm):
    result = train(**GAME, **ONCE, rl__algorithm=algorithm, rl__mask_truncated=False)
    assert drift(result) < 1e-4 and result.metrics[1]["grad_norm"] > 0


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_resume_is_exact_whenever_the_environment_answers(recipe, deterministic, request):
    if not deterministic:
        request.getfixturevalue("cpp")  # PyTorch's matmuls round a row differently in another batch

    class Jittery(own.Uneven):
        def step(self, reply):
            threading.Event().wait(np.random.default_rng().uniform(0, 0.02))
            return super().step(reply)

    def run(output, **overrides):
        config = recipe(output=output, **GAME, train__deterministic=deterministic, **overrides)
        rlhf.train(config, environment=Jittery)

    run("whole", rl__iterations=3)
    run("resumed", rl__iterations=1)
    run("resumed", rl__iterations=3, train__resume=True)
    assert kit.largest_gap("whole", "resumed") == 0


def test_the_log_the_report_and_the_commands_show_whole_episodes(train, cli, monkeypatch):
    result = train(**GAME, **ONCE | {"train__eval_size": 6})
    longest = max(kit.read_lines("run/rollouts.jsonl"), key=lambda row: len(row["messages"]))
    assert [message["role"] for message in longest["messages"]] == ["user", "assistant"] * 3
    assert f"ended:&nbsp;{longest['ending']}" in Path("run/report.html").read_text()
    evaluated = json.loads(next(line for line in cli("eval", "run", "--json").splitlines() if line.startswith("{")))
    assert evaluated["reward/mean"] == pytest.approx(result.metrics[-1]["reward/mean"])
    assert evaluated["eval/episodes/turns"] == result.metrics[-1]["eval/episodes/turns"]
    assert "[user] Again" in cli("eval", "run")
    cli("generate", "run", "--prompts", 6, "--output", "samples.jsonl")
    assert max(len(row["completion"]) for row in kit.read_lines("samples.jsonl")) == 5
    assert "Win rate" in cli("compare", "run", "run", "--samples", 4)
    Path("game.py").write_text(
        "class Game:\n def reset(self): pass\n def step(self, reply): return 'Once more', 0, False"
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    flags = ["--environment", "game.py:Game", "--sampling.max_turns", 3, "--sampling.max_new_tokens", 4]
    assert cli("chat", "run", *flags).count("[user] Once more") == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert "the model's 128 positions" in cli("chat", "run", *flags, "--sampling.max_episode_tokens", 500, status=2)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/new\nHi\n"))
    assert "[user] Again" in cli("chat", "run", "--configs", "run/config.yaml")  # whose `reset` needs a column


def test_the_warning_of_cuts_names_the_limit_that_cut_them(train, caplog):
    train(**GAME, **ONCE, sampling__max_prompt_tokens=12, sampling__max_episode_tokens=13)
    assert "cut at `sampling.max_episode_tokens` (13)" in caplog.text


def test_every_environment_is_closed_once_when_one_fails(recipe):
    opened, closed = [], []

    class Session:
        def reset(self):
            opened.append(self)

        def step(self, reply):
            return "On.", 1 / (self is not opened[-1]), False

        def close(self):
            closed.append(self)

    with pytest.raises(rlhf.RunError, match="ZeroDivisionError"):
        rlhf.train(recipe(), environment=Session)
    assert len(opened) > 4 and sorted(map(id, closed)) == sorted(map(id, opened))


def test_a_faulty_reset_is_refused_before_weights_load(train, no_weights):
    Path("game.py").write_text("class Game:\n def reset(self): 1 / 0\n def step(self, reply): pass")
    with pytest.raises(rlhf.InputError, match=r"`Game.reset` raised ZeroDivisionError.*trial call"):
        train(environment="game.py:Game")


def test_an_observation_that_holds_itself_stops_the_run_with_a_message_and_a_save(recipe):
    class Circular:
        steps = 0

        def reset(self):
            pass

        def step(self, reply):
            Circular.steps += 1
            seen = {}
            return "Fine." if Circular.steps < 20 else seen.setdefault("self", seen), len(reply), True

    with pytest.raises(rlhf.RunError, match=r"cannot be written as text.*Circular reference.*kept at iteration 1"):
        rlhf.train(recipe(rewards=[]), environment=Circular)
    assert Path("run/checkpoints/000001/state.json").exists()


CALLER = """
from rlhf.rollout.sampling import Response, Sampler

class Caller(Sampler):
    def generate(self, prompts, generators, poll):
        chat, responses = self.stops.chat, []
        for prompt, generator in zip(prompts, generators):
            has_called = "<|open|>tool" in chat.decode(prompt, keep_special=True)
            text = "Done" + "e" * generator.integers(4) if has_called else 'CALL {"name": "search", "arguments": {}}'
            ids = [*chat.literal(text).ids, chat.tokenizer.eos_token_id]
            responses.append(Response(prompt, generator, ids, [-5.0] * len(ids), ending="eos", text=text))
        return responses
"""


@pytest.mark.parametrize("works_until", [14, 10**6])
def test_a_tool_that_fails_on_every_call_stops_the_run(recipe, tiny, works_until):
    calls = itertools.count()

    def search() -> str:
        """Searches."""
        if (call := next(calls)) >= works_until or call % 2:
            raise ConnectionError("the index is down")
        return "Found."

    Path("caller.py").write_text(CALLER)
    templates.tokenizer().save_pretrained("tokenizer")
    model = {"name": tiny("llama", max_position_embeddings=512), "tokenizer": "tokenizer"}
    sampling = {"sampler": "caller.py:Caller", "max_prompt_tokens": 300, "max_new_tokens": 60}
    config = recipe(model=model, sampling=sampling, rl={"iterations": 4, "epochs": 1}, guards__max_kl=None)
    stops = pytest.raises(rlhf.RunError, match=r"`search` failed on each of its last 16 calls.*index is down.*kept at")
    with stops if works_until == 14 else nullcontext():
        rlhf.train(config, tools=[search])
    assert Path("run/model").exists() == (works_until != 14) and any(Path("run/checkpoints").iterdir())


def pooled_environment(steps):
    """A class that counts its instances, and fails if one is used on two threads."""

    class Base:
        made, live, most_live = 0, 0, 0

        def __init__(self):
            Base.made, self.thread = Base.made + 1, threading.get_ident()

        def reset(self, echo):
            assert threading.get_ident() == self.thread
            self.echo, Base.live = echo, Base.live + 1
            Base.most_live = max(Base.most_live, Base.live)

        def get_reward(self):
            return 1.0

    class Game(Base):
        def step(self, reply):
            return "", len(reply), True

        def close(self):
            Base.live -= 1

    return Base, Game if steps else Base


@pytest.mark.parametrize("staleness", [0, 1])
def test_environments_in_trls_form_are_reused_once_they_are_scored(recipe, staleness):
    counts, kind = pooled_environment(steps=False)

    def reward(environments, echo):
        time.sleep(0.02)  # so that the next batch starts meanwhile
        assert [each.echo for each in environments] == echo
        return list(map(len, echo))

    rlhf.train(recipe(rl__iterations=4, rl__staleness=staleness), environment=kind, rewards=reward)
    assert 8 <= counts.made <= 8 * (1 + staleness) + 6 * staleness
    with pytest.raises(rlhf.InputError, match=r"8 environments would be open .* limit is 7.*max_environments"):
        rlhf.train(recipe(output="small", sampling__max_environments=7), environment=kind, rewards=reward)


@pytest.mark.parametrize("steps", [False, True])
def test_no_more_environments_are_live_than_the_limit_and_the_result_is_the_same(recipe, steps):
    counts, kind = pooled_environment(steps)
    rlhf.train(recipe(sampling__max_environments=3), environment=kind)
    assert (counts.most_live if steps else counts.made) == 3
    rlhf.train(recipe(output="all"), environment=kind)
    assert [row["messages"] for row in kit.read_lines("run/rollouts.jsonl")] == [
        row["messages"] for row in kit.read_lines("all/rollouts.jsonl")
    ]
