"""Agents through the real endpoint, sampler, trainer and commands."""

import io
import json
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import kit
import pytest
import sample_agents as own
import sample_environments
import templates
from agent_kit import ask
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from simulated_cuda import simulated_gpu

import rlhf
from rlhf.algorithms.rl.update import Update
from rlhf.models.forward import packed_model
from rlhf.rollout.agents.inbox import Inbox

ONCE = {"rl__iterations": 1, "rl__epochs": 1, "train__eval_size": 2}


def using(name, **overrides):
    return {"agent": f"{own.__file__}:{name}", "rewards": [], "sampling__max_new_tokens": 4} | overrides


def with_context(ids, targets):
    return [tuple(map(int, ids[: target + 1])) for target in targets]


@pytest.mark.parametrize("examples", [6, *kit.long(150)])
def test_each_sampled_token_is_trained_once_in_its_own_context_and_no_other_is(recipe, tiny, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(
        plans=st.lists(st.lists(st.sampled_from(own.MOVES), max_size=5), min_size=4, max_size=4),
        shape=st.sampled_from([*templates.SHAPES, None]),
        algorithm=st.sampled_from(["ppo", "grpo", "gspo"]),
        rows=st.sampled_from([1, 3, 16]),
    )
    def check(plans, shape, algorithm, rows):
        sampled, trained, add, loss = [], Counter(), Inbox.add, Update.loss

        def spied_loss(self, settings, micro_batch):
            for segment in (segment for sequence in micro_batch for segment in sequence.segments):
                trained.update(with_context(segment.ids, segment.targets))
            return loss(self, settings, micro_batch)

        def agent(base_url, api_key, messages, moves):
            return own.follows(base_url, api_key, messages, moves)

        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            patch.setattr(Inbox, "add", lambda inbox, slot: sampled.append(slot.turn) or add(inbox, slot))
            patch.setattr(Update, "loss", spied_loss)
            patch.setattr("rlhf.algorithms.rl.iteration.has_signal", lambda *_: True)
            model = {"name": tiny("llama", max_position_embeddings=512), "precision": "fp32"}
            if shape:
                templates.tokenizer(shape).save_pretrained(model.setdefault("tokenizer", f"{folder}/tokenizer"))
            options = {"rl__algorithm": algorithm, "memory__decode_rows": rows, "optimizer__lr": 0}
            options |= {"sampling": {"max_prompt_tokens": 128, "max_new_tokens": 5, "min_new_tokens": 1}}
            config = recipe(output=f"{folder}/run", model=model, rewards=[], **options, **ONCE)
            prompts = [{"prompt": f"Row {index}", "moves": moves} for index, moves in enumerate(plans)]
            result = rlhf.train(config, prompts=prompts, eval_prompts=[{"prompt": "Hi", "moves": []}], agent=agent)
            last = result.metrics[1]
        turns = [turn.tokens for turn in sampled[1:-1]]  # the first and the last are the evaluations'
        assert trained == Counter(each for tokens in turns for each in with_context(tokens.ids, tokens.targets))
        assert last["policy/sampler_drift"] < 1e-4 and last["rollout/unscored"] == 0

    check()


@pytest.mark.parametrize("algorithm", ["ppo", "dapo", *kit.long(*sorted({*kit.REWARD_METHODS} - {"ppo", "dapo"}))])
def test_every_method_trains_on_segments_beside_failed_rollouts(train, algorithm, caplog):
    options = {"rl__algorithm": algorithm, "rl__mask_truncated": False, "rl__rollouts": 32, "train__batch_size": 32}
    last = train(**using("stumbles"), **ONCE | {"train__eval_size": 6}, **options).metrics[1]
    assert last["episodes/segments"] > 1 and last["grad_norm"] > 0 and last["policy/sampler_drift"] < 1e-4
    assert 0 < last["rollout/unscored"] == last["episodes/ended/error"] and "ValueError: <b>Lost</b>" in caplog.text


@pytest.mark.parametrize("case", ["gpu", *kit.long("qwen3_moe", "qwen3_5_text", "opt", "stale", "top_p")])
def test_the_sampler_and_the_trainer_agree_everywhere(train, tiny, recent, case):
    options = {
        "gpu": lambda: {"model__name": tiny("llama"), "rl__rollouts": 4, "sampling__max_new_tokens": 2},
        "opt": lambda: {"model__name": tiny("opt")},
        "stale": lambda: {"rl__staleness": 1, "rl__iterations": 2},
        "top_p": lambda: {"sampling__top_p": 0.9, "rl__kl_in": "loss"},
    }.get(case, lambda: {"model__name": recent(case)})()
    with simulated_gpu() if case == "gpu" else nullcontext():
        last = train(**using("wanders" if case == "gpu" else "stumbles") | ONCE | options).metrics[1]
    assert last["episodes/turns"] > last["episodes/segments"] and last["policy/sampler_drift"] < 1e-4


@pytest.mark.parametrize("engine", ["zero2_offload", *kit.long("zero3", "fsdp2")])
def test_two_ranks_train_as_one_does(job, on_two_ranks, alone, engine):
    options = using("stumbles", rl__advantage=f"{own.__file__}:counted_advantage")
    options |= {
        "rewards": [
            kit.reward("only_on_main", run_on="main"),
            {"function": f"{own.__file__}:by_position", "run_on": "main"},
        ]
    }
    on_two_ranks(job("two", engine, **options))
    alone("one", **options)
    one, two = (kit.read_lines(f"{run}/metrics.jsonl")[1] for run in ("one", "two"))
    assert two["policy/sampler_drift"] < 1e-4 and 0 < two["rollout/unscored"] < 0.5 < two["episodes/segments"] - 1
    assert one["rollout_scores/mean"] == pytest.approx(two["rollout_scores/mean"])
    assert kit.largest_gap("one", "two") < 1e-4


def test_a_kill_loses_no_finished_iteration(train, config_file, fork, one_thread):
    options = using("obeys_files", rl__iterations=3, train__checkpoint_every=1, train__deterministic=True)
    options |= {"train__eval_size": 2}
    Path("stall").touch()
    victim = fork("command", "rl", "--configs", config_file(**options))
    while not Path("stalled").exists() and victim.process.is_alive():
        time.sleep(0.01)
    victim.process.kill()
    victim.finish(-signal.SIGKILL)
    Path("stall").unlink()
    train(train__resume=True, **options)
    train(output="whole", **options)
    assert kit.largest_gap("run", "whole") == 0 and kit.untimed("run") == kit.untimed("whole")


def test_a_run_whose_agent_mostly_fails_saves_and_stops(recipe, train, cli):
    def breaks(event):
        if event.iteration == 1:
            Path("break").touch()

    options = using("obeys_files", rl__iterations=9, rl__epochs=1, train__eval_size=2)
    with pytest.raises(rlhf.RunError, match=r"agent failed in 16 of the last 24 rollouts.*The database is down"):
        rlhf.train(recipe(**options), callbacks=breaks)
    assert "The database is down" in cli("eval", "run/checkpoints/000002", "--configs", "run/config.yaml", status=1)
    with pytest.raises(rlhf.RunError, match="agent failed in 8 of the last 8"):  # in the first evaluation
        train(output="new", **options | {"train__eval_size": 8, "datasets__0__val_split": 0.5})
    Path("break").unlink()
    assert train(**options | {"rl__iterations": 3}, train__resume=True).metrics[-1]["iteration"] == 3


def test_an_agent_gets_the_episodes_that_an_environment_would_for_as_little_work(recipe, monkeypatch):
    class Again:
        def reset(self): ...

        def step(self, reply):
            return "Again", 0, False

    def agent(base_url, api_key, messages):
        for _ in range(3):
            messages += [ask(base_url, api_key, messages), {"role": "user", "content": "Again"}]

    read, run_body = Counter(), packed_model.run_body
    for name, code in {"agent": agent, "environment": Again}.items():
        monkeypatch.setattr(packed_model, "run_body", lambda *a, n=name: read.update({n: len(a[1])}) or run_body(*a))
        config = recipe(
            output=name, sampling__max_turns=3, sampling__max_prompt_tokens=64, train__deterministic=True, **ONCE
        )
        rlhf.train(config, **{name: code})
    ours, theirs = ([row["messages"] for row in kit.read_lines(f"{name}/rollouts.jsonl")] for name in read)
    assert ours == theirs and kit.largest_gap(*read) < 1e-6 and read["agent"] == read["environment"]


def test_more_rollouts_than_rows_can_wait_at_once(recipe):
    everyone = threading.Barrier(8)

    def agent(base_url, api_key, messages, waits):
        messages += [ask(base_url, api_key, messages), own.MORE]
        if waits:
            everyone.wait(20)
        ask(base_url, api_key, messages)

    prompts = [{"prompt": f"Row {index}", "waits": index > 0} for index in range(9)]
    config = recipe(memory__decode_rows=2, **ONCE)
    last = rlhf.train(config, prompts=prompts[1:], eval_prompts=prompts[:1], agent=agent).metrics[1]
    assert (last["episodes/turns"], last["episodes/segments"], last["rollout/unscored"]) == (2, 1, 0)
    assert last["policy/sampler_drift"] < 1e-4


def test_the_log_the_report_and_the_commands_show_each_conversation(train, cli, monkeypatch):
    result = train(**using("stumbles"), **ONCE | {"train__eval_size": 6}, rl__rollouts=16)
    rows, report = kit.read_lines("run/rollouts.jsonl"), Path("run/report.html").read_text()
    assert report.count("Earlier conversation") == sum(len(row.get("earlier", ())) for row in rows) > 0
    assert "the agent failed, since it raised ValueError: &lt;b&gt;Lost" in report
    assert str(kit.ROOT) not in Path("run/model/README.md").read_text()
    evaluated = json.loads(next(line for line in cli("eval", "run", "--json").splitlines() if line.startswith("{")))
    assert evaluated["reward/mean"] == pytest.approx(result.metrics[-1]["reward/mean"])
    assert "(the agent failed)" in cli("generate", "run", "--prompts", 12, "--output", "samples.jsonl")
    assert all(row["completion"][-1]["role"] == "assistant" for row in kit.read_lines("samples.jsonl"))
    assert "Win rate" in cli("compare", "run", "run", "--samples", 6)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert "talking to the model itself" in cli("chat", "run", "--configs", "run/config.yaml")


def test_a_command_is_set_by_flags_and_leaves_the_scoring_to_the_rewards(cli, config_file):
    Path("agent.py").write_text(
        f"import json, os, sys\nsys.path.append({str(kit.ROOT / 'tests')!r})\nimport sample_agents\n"
        "record, url, key = json.load(sys.stdin), os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY']\n"
        "sample_agents.follows(url, key, record['messages'], ['extend'])\n"
    )
    config = config_file(
        **ONCE, rl__rollouts=4, rewards=[{"function": "reward_models.rules:regex", "args": {"pattern": "e"}}]
    )
    printed = cli(
        "rl", "--configs", config, "--agent.command", f"{sys.executable} -S agent.py --api-key=hunter2hunter2"
    )
    assert "hunter2" not in printed + Path("run/config.yaml").read_text()
    assert "Chose sampling.max_turns: 32" in printed and "Chose sampling.max_environments: 64" in printed
    last = kit.read_lines("run/metrics.jsonl")[1]
    assert last["episodes/turns"] == 2 and "rollout_scores/parts/agent" not in last
    assert "pass@1:" in cli("eval", "run", "--samples", 1, "--agent.command", f"{sys.executable} -S agent.py")


def test_an_agent_gets_the_prompt_under_the_datas_own_name(recipe):
    def agent(base_url, api_key, question, **record):
        ask(base_url, api_key)
        return question == record["prompt"] == record["messages"][0]["content"] == f"Row {record['answer']}"

    def as_a_command_reads_it(**record):
        return agent(**record)

    rows = [{"question": f"Row {index}", "answer": str(index)} for index in range(8)]
    for function in (agent, as_a_command_reads_it):
        result = rlhf.train(recipe(output=function.__name__, rewards=[], **ONCE), prompts=rows, agent=function)
        assert result.metrics[1]["rollout_scores/mean"] == 1


def test_a_run_goes_on_if_only_its_few_held_out_rollouts_fail(recipe, caplog):
    def agent(base_url, api_key, prompt):
        return len(ask(base_url, api_key)["content"]) if prompt != "Held out" else 1 / 0

    result = rlhf.train(recipe(rewards=[], **ONCE), prompts=kit.PROMPTS, eval_prompts=["Held out"], agent=agent)
    assert result.metrics[1]["grad_norm"] > 0 and result.metrics[1]["eval/unscored"] == 1
    assert "failed in 1 of the last 1" in caplog.text


def test_an_agent_with_tools_is_refused(train):
    with pytest.raises(rlhf.InputError, match="brings its own tools"):
        train(**using("wanders"), tools=[f"{sample_environments.__file__}:add"])
