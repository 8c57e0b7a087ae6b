import io
import json
import shutil
from pathlib import Path

import kit
import pytest
import torch
import transformers

import rlhf
from rlhf.errors import InputError
from rlhf.models.io import loading
from rlhf.models.io.checkpoint import state_checksum
from rlhf.models.io.descriptions import describe

SECOND = "run/checkpoints/000002"
TWO = {"train__checkpoint_every": 2, "train__keep_checkpoints": 3}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def as_the_first_release_wrote(checkpoint):
    path = Path(checkpoint, "state.json")
    new = ("config", "directory", "chat_format", "mean_score", "checksum")
    state = {key: value for key, value in json.loads(path.read_text()).items() if key not in new}
    path.write_text(json.dumps(state | {"checksum": state_checksum(state)}, indent=1))


@pytest.mark.parametrize(
    ("trainer", "kind", "model"),
    [
        ("rl", "gpt_neox", {"trainable_layers": 1, "added_tokens": ["<a>", "<b>", "<c>", "<d>"]}),
        ("sft", "gpt2", {"lora": {}, "precision": "bf16"}),
        ("rm", "llama", {"lora": {}}),
        ("dpo", "gpt_neox", {"random_init": True, "frozen_layers": 1, "chat_format": "plain"}),
        pytest.param("rl", "llama", {"lora": {"export": "adapter"}}, marks=pytest.mark.long),
        pytest.param("rm", "gpt_neox", {}, marks=pytest.mark.long),
        pytest.param("distill", "gpt_neox", {}, marks=pytest.mark.long),
        pytest.param("sft", "t5", {"lora": {}}, marks=pytest.mark.long),
        pytest.param("sft", "qwen3_moe", {}, marks=pytest.mark.long),
        pytest.param("sft", "gemma3", {}, marks=pytest.mark.long),
    ],
)
def test_a_checkpoint_is_the_model_that_its_run_exports_there(train, recipe, tiny, cli, trainer, kind, model):
    data = shutil.copy(recipe(trainer).datasets[0].path, "data.jsonl")
    options = {"model": {"name": tiny(kind), "precision": "fp32"} | model, "datasets__0__path": data, **TWO}
    key = "rl__iterations" if trainer == "rl" else "train__max_steps"
    train(trainer, **options, **{key: 2})
    shutil.copytree("run/model", "expected")
    train(trainer, **options, **{key: 3}, train__resume=True)
    Path(data).unlink()
    before = files("run")
    cli("export", SECOND, "--output", "out")
    ours, expected = files("out"), files("expected")
    assert files("run") == before and ours.keys() == expected.keys()
    assert [name for name in ours if ours[name] != expected[name] and name != "adapter_config.json"] in (
        [],
        ["README.md"],
    )
    assert b"Trained with rlhf-toolkit" in ours["README.md"] and b"datasets:" not in ours["README.md"]

    shutil.move(SECOND, "alone")
    shutil.rmtree("run")
    load = loading.load_classifier if trainer == "rm" else loading.load_language_model
    direct, exported = describe("alone"), describe("expected")
    assert direct.tokenizer.get_vocab() == exported.tokenizer.get_vocab() and direct.end_ids == exported.end_ids
    assert direct.tokenizer.chat_template == exported.tokenizer.chat_template
    direct, exported = load(direct), load(exported)
    torch.testing.assert_close(dict(direct.named_parameters()), dict(exported.named_parameters()), atol=0, rtol=0)
    assert getattr(direct.config, "score_offset", 0) == getattr(exported.config, "score_offset", 0)


def test_the_first_releases_checkpoint_exports_from_anywhere_and_only_on_its_own_base(cli):
    shutil.copytree(kit.ROOT / "tests/fixtures/format_1", "old")
    Path("old/prompts.txt").unlink()
    cli("export", "old/run", "--output", "out")
    stored = kit.load_file(f"old/{SECOND}/tensors-0000.safetensors")
    for name, weight in transformers.AutoModelForCausalLM.from_pretrained("out").named_parameters():
        assert torch.equal(weight, stored[f"weight/language_model.model.{name}"])
    shutil.move("old/base", "moved")
    assert "--base" in cli("export", "old/run", "--output", "again", "--base", "./nowhere", status=2)
    assert "does not hold the weights" in cli("export", "old/run", "--output", "again", "--base", "out", status=2)
    assert not Path("again").exists()
    cli("export", "old/run", "--output", "again", "--base", "moved")
    assert files("again")["model.safetensors"] == files("out")["model.safetensors"]


def test_a_checkpoint_with_no_stored_format_takes_it_from_its_run_or_asks(train, recipe, tiny):
    data = shutil.copy(recipe("sft").datasets[0].path, "data.jsonl")
    train("sft", train__max_steps=2, datasets__0__path=data, model__name=tiny(spare_rows=8))
    as_the_first_release_wrote(SECOND)
    assert "<|prompter|>" in describe(SECOND).tokenizer.chat_template
    shutil.rmtree("run/model")
    assert "<|prompter|>" in describe(SECOND).tokenizer.chat_template
    Path(data).write_text("{")
    with pytest.raises(InputError, match=r"set `model\.chat_format`"):
        describe(SECOND)


def test_checkpoints_serve_as_policy_reward_model_and_critic(trained, train):
    trained("sft", "sft", train__max_steps=2)
    for name, place in (("a", "checkpoints/000002"), ("b", "model")):
        train("rm", f"rm_{name}", model__name=f"sft/{place}", train__max_steps=2)
        judge = f"rm_{name}/{place}"
        train(output=name, model__name=f"sft/{place}", rewards=[{"model": judge, "name": "rm"}], rl__critic=judge)
    assert kit.untimed("a") == kit.untimed("b") and kit.largest_gap("a", "b") == 0
    for output, model in (("a", "a/checkpoints/000002"), ("sft", "a/checkpoints/000002")):
        with pytest.raises(InputError, match="which it also reads"):
            train(output=output, model__name=model, overwrite=True)
    with pytest.raises(InputError, match="cannot be exported as an adapter"):
        train(output="c", model__name="a/checkpoints/000002", model__lora={"export": "adapter"})


def test_chat_compare_and_push_take_a_checkpoint(trained, cli, monkeypatch):
    trained()
    assert "KL(B || A): 0.00" in cli("compare", "run", SECOND, "--samples", 4)
    replies = []
    for model in ("run", SECOND):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        replies.append(cli("chat", model, "--sampling.max_new_tokens", 8))
    assert replies[0] == replies[1] != ""
    pushed = {}
    monkeypatch.setattr("rlhf.reporting.hub.check_login", lambda *_: None)
    monkeypatch.setattr("rlhf.reporting.hub.push", lambda folder, *_: pushed.update(files(folder)))
    cli("push", SECOND, "--repo", "you/name")
    expected = files("run/model")
    assert pushed.keys() == expected.keys() and pushed["model.safetensors"] == expected["model.safetensors"]


@pytest.mark.long
def test_a_run_that_exports_its_best_gives_that(recipe, cli):
    rlhf.train(recipe(train__export="best", train__eval_every=1, rl__iterations=4, optimizer__lr=0.02))
    cli("export", "run", "--output", "out")
    assert files("out")["model.safetensors"] == files("run/model")["model.safetensors"]


def test_export_refuses_before_any_weights_load(trained, cli, request):
    trained()
    request.getfixturevalue("no_weights")
    assert "there already" in cli("export", "run", "--output", "run/model", status=2)
    assert "neither a checkpoint nor a run" in cli("export", "run/model", "--output", "out", status=2)
    assert "cannot be written" in cli("export", "run", "--output", "run/config.yaml/out", status=2)
    shutil.rmtree("run/model")
    assert "Name one of the folders" in cli("eval", "run", status=2)
    Path(SECOND, "tensors-0000.safetensors").write_bytes(b"cut")
    assert "is damaged" in cli("export", SECOND, "--output", "out", status=2)
    assert "is damaged" in cli("eval", SECOND, status=2) and not Path("out").exists()
