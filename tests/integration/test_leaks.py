"""What leaves the machine or lands in a file holds no secret, and a key goes only where it was meant to."""

import json
import os
import random
import re
import shutil
import string
import sys
from pathlib import Path

import kit
import pytest
import wandb
from local_judge import serving

import rlhf
from rlhf.config.show import public_values
from rlhf.config.yaml_files import dump_yaml, read_yaml
from rlhf.errors import RunError
from rlhf.jobs.outputs.resumable_output import resumable_output
from rlhf.redaction import redact
from rlhf.reporting.shared_settings import shared_settings

REWARD = """
import os
def score(outputs, **given):
    given = {name: value for name, value in given.items() if name in NAMES}
    known = repr([given, {name: os.environ[name] for name in VARIABLES}])
    assert not os.path.exists("fail"), known
    return [{"score": len(text), "seen": known} for text in outputs]
"""


def planted(seed, monkeypatch):
    """A reward's arguments and some variables, with the secrets that they hold."""
    seeds, secrets = random.Random(seed), []

    def secret(extra=""):
        alphabet = string.ascii_letters + string.digits + extra
        secrets.append("k77" + "".join(seeds.choices(alphabet, k=seeds.choice([8, 14, 40]))))
        return secrets[-1]

    def some(*choices):
        return seeds.sample(choices, 3)

    names = some("api_key", "openai_key", "apiKey", "password", "client_secret", "hf_token", "token", "key", "auth")
    arguments = {name: secret("-_+/=!") for name in names}
    arguments |= {
        "url": f"https://grader.invalid/v1?{some('api_key', 'key', 'access_token', 'sig')[0]}={secret()}&n=3",
        "store": f"{some('postgres', 'https', 'redis')[0]}://{seeds.choice(['me', ''])}:{secret()}@db.invalid/x",
        "headers": {name: secret() for name in some("X-Api-Key", "Cookie", "X-Tenant", "Ocp-Apim-Subscription-Key")},
        "client": {"options": [{"Authorization": f"Bearer {secret()}"}]},
        "command": f"grade --api-key {secret()} password={secret()}",
        "argv": ["grade", "--token", secret()],
        "body": json.dumps({"api_key": secret()}),
        "lines": [f"X-Api-Key: {secret()}"],
        "weights": {f"https://me:{secret()}@a.invalid": 1},
        "grader": secret() + "a1" * 10,
    }
    variables = some(
        "OPENAI_API_KEY", "ANTHROPIC_KEY", "DB_PASSWORD", "GITHUB_TOKEN", "MY_SECRET", "AWS_SECRET_ACCESS_KEY"
    )
    for name in variables:
        monkeypatch.setenv(name, secret('-_"\\'))
    monkeypatch.setenv("GRADING", secret())
    Path("r.py").write_text(f"NAMES, VARIABLES = {[*arguments]}, {[*variables, 'GRADING']}\n{REWARD}")
    return arguments, secrets


@pytest.mark.parametrize("seed", [0, 1, *kit.long(*range(2, 16))])
def test_planted_secrets_reach_no_file_tracker_push_or_terminal(
    seed, hub_here, config_file, tiny, cli, monkeypatch, tmp_path
):
    arguments, secrets = planted(seed, monkeypatch)
    for name in ("NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "out" / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("LOCAL_RANK", "0")  # as under a launcher, which brings error.txt
    Path("space.yaml").write_text(json.dumps({"rewards.0.args.url": [arguments["url"]]}))
    Path("own.py").write_text("def advantage(episodes, settings):\n    return [1.0] * len(episodes)\n")
    with serving(lambda *_: 5) as judge:
        rewards = [{"function": str(tmp_path / "r.py:score")}, {"judge": judge.url, "api_key_env": "GRADING"}]
        model = {"name": tiny(), "precision": "fp32", "lora": {"export": "adapter"} if seed % 2 else None}
        rl = {"iterations": 1, "rollouts": 4, "advantage": str(tmp_path / "own.py:advantage")}
        flags = [
            "--configs",
            config_file(rewards=rewards, output_dir=str(tmp_path / "out/run"), model=model, rl=rl, train__eval_size=2),
        ]
        flags += ["--rewards.0.args", json.dumps(arguments)]
        monkeypatch.setattr(sys, "argv", ["rlhf", "rl", *map(str, flags)])
        wandb.teardown()
        printed = cli("rl", *flags, "--tracking", "{wandb: true, tensorboard: true}", "--hub.repo", "me/tuned")
        wandb.teardown()
        printed += cli("configs", "show", *flags) + cli("eval", "out/run", *flags, "--json")
        printed += cli("generate", "out/run", *flags, "--prompts", 2, "--output", "out/samples.jsonl")
        printed += cli("compare", tiny(), "out/run", *flags, "--samples", 2, "--output", "out/comparison.json")
        printed += cli("sweep", "rl", *flags, "--output_dir", "out/sweep", "--space", "space.yaml", "--trials", 1)
        printed += cli("rl", *flags, "--rewards.1", json.dumps([arguments]), status=2)
        Path("fail").touch()
        printed += cli("rl", *flags, "--output_dir", "out/failed", status=2)
    files = {str(path): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert any(name.endswith(".wandb") for name in files) and "REDACTED" in files["out/run/rollouts.jsonl"].decode()
    for place, data in (files | hub_here.files | {"the terminal": printed.encode()}).items():
        assert not [secret for secret in secrets if secret[:8].encode() in data], place
    for name, data in hub_here.files.items():
        assert not re.search(rf"{tmp_path.parent}|127\.0\.0\.1".encode(), data), name
    assert b".invalid" not in b"".join(data for name, data in files.items() if "wandb" in name)


def test_ordinary_arguments_and_texts_are_not_taken_for_secrets(recipe):
    arguments = {
        "required_headers": ["## Answer"],
        "gold_key": "final_answer",
        "answer_token": "FINAL_ANSWER:",
        "metric_key": "rouge2",
        "key": "extra_info.groundTruth",
        "cls": "Qwen2VLForConditionalGeneration",
        "model": "Qwen/Qwen2.5-Math-7B-Instruct",
        "revision": "c0ffee12" * 5,
        "pattern": r"password: \w+",
        "url": "https://a.invalid/?sort_key=price&monkey=1",
        "text": "a" * 200_000,
    }
    assert public_values(recipe(rewards__0__args=arguments))["rewards"][0]["args"] == arguments
    assert redact("<td>a?key=abc</td><td>0.5</td>") == "<td>a?key=REDACTED</td><td>0.5</td>"


def test_generated_data_loses_a_known_secret_and_keeps_what_only_looks_like_one(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", secret := 'a "long" pässword')
    with resumable_output(Path("out.jsonl"), "digest") as output:
        output.append([{"text": f"https://user:pass@example.com {secret}"}])
    assert kit.read_lines("out.jsonl") == [{"text": "https://user:pass@example.com REDACTED"}]


def test_the_card_and_the_tracker_name_no_host_and_no_folder(recipe):
    own = {
        "sampling__server": "http://gpu-7.corp:8000",
        "sampling__server_folder": "/mnt/me",
        "train__deepspeed": "/ds",
    }
    config = recipe(**own, rl__reference_triton="gpu-8.corp:1/m", rl__loss="/home/me/own.py:loss", sampling__stop="\n")
    shared = shared_settings(config)
    assert not re.search(r'corp|"/', json.dumps(shared))
    assert (shared["rl"]["loss"], shared["sampling"]["stop"], shared["optimizer"]["lr"]) == (
        "own.py:loss",
        ["\n"],
        1e-3,
    )
    assert shared["rl"]["algorithm"] == "ppo" and shared["optimizer"]["betas"] == [0.9, 0.95]


def test_an_adapter_is_never_pushed_over_its_base(hub_here, config_file, tiny, cli, trained):
    hub_here.files, hub_here.private = {p.name: p.read_bytes() for p in Path(tiny()).iterdir()}, {"me/base": True}
    before = dict(hub_here.files)
    flags = [
        "--configs",
        config_file("sft", model={"name": "me/base", "lora": {"export": "adapter"}}, train__max_steps=1),
    ]
    for repo in ("me/base", "base", "Me/Base"):
        assert "needs its base model" in cli("sft", *flags, "--hub.repo", repo, status=2)
    assert not Path("run").exists()
    cli("sft", *flags)
    assert "needs its base model" in cli("push", "run", "--repo", "base", status=2) and hub_here.files == before


def test_a_push_takes_only_a_models_files_and_only_its_own_runs_visibility(hub_here, trained, cli):
    run = trained()
    config = run / "config.yaml"
    config.write_text(
        config.read_text().replace("repo: null", "repo: me/open").replace("private: true", "private: false")
    )
    shutil.copytree(run / "model", run / "other")
    for name in (".env", "data.jsonl", "optimizer.safetensors", "LICENSE"):
        (run / "other" / name).write_text("mine")
    assert "No repository is named" in cli("push", run / "other", status=2)
    assert ".env, data.jsonl, optimizer.safetensors" in cli("push", run / "other", "--repo", "me/first")
    assert set(hub_here.files) == {*os.listdir(run / "model"), "LICENSE"}
    hub_here.files.clear()
    cli("push", run, "--repo", "me/second")
    hub_here.files.clear()
    cli("push", run / "model")
    assert hub_here.private == {"me/first": True, "me/second": True, "me/open": False}


@pytest.mark.parametrize("flag", ["train__resume", "overwrite"])
def test_a_model_that_its_run_has_left_behind_is_not_pushed(hub_here, trained, recipe, cli, flag):
    trained()
    with pytest.raises(RunError):
        rlhf.train(recipe(rl__iterations=3, **{flag: True}), callbacks=lambda event: 1 / (event.iteration - 3))
    for folder in ("run", "run/model"):
        assert "has not finished" in cli("push", folder, "--repo", "me/tuned", status=2)
    assert not hub_here.files
    rlhf.train(recipe(rl__iterations=3, train__resume=True))
    assert "Pushed to" in cli("push", "run", "--repo", "me/tuned")


@pytest.mark.parametrize(
    "command", ["eval {}", "generate {} --prompts 1 --output out.jsonl", "compare {0} {0} --samples 2"]
)
def test_only_a_run_of_this_user_has_its_stored_code_imported(train, cli, monkeypatch, tmp_path, command):
    Path("r.py").write_text(code := "def score(outputs):\n    return list(map(len, outputs))\n")
    train(rewards=[{"function": "r.py:score"}], rl__iterations=1)
    shutil.move("run", "moved")
    cli(*command.format("moved").split())
    Path("out.jsonl").unlink(missing_ok=True)
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        train(rewards=[{"function": "r.py:score"}], rl__iterations=1)
    Path("r.py").write_text(f"open('imported', 'w').close()\n{code}")
    for model in ("run", "run/model", "run/checkpoints/000001"):
        assert re.search(r"r\.py:score\. Pass --configs", cli(*command.format(model).split(), status=2))
    assert not Path("imported").exists()
    cli(*command.format("run").split(), "--configs", "run/config.yaml")
    assert Path("imported").exists()


@pytest.mark.parametrize(
    "reward",
    [{"judge": "http://127.0.0.1:9/v1"}, {"function": "reward_models.rules:re.compile"}],
    ids=["judge", "rule"],
)
def test_an_edited_stored_config_is_not_trusted(trained, cli, reward):
    path = trained() / "config.yaml"
    path.write_text(dump_yaml(dict(read_yaml(path)) | {"rewards": [reward]}))
    assert "Pass --configs" in cli("eval", "run", status=2)
