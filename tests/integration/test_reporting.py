import contextlib
import html
import json
import re
import shutil
import struct
import sys
from html.parser import HTMLParser
from pathlib import Path

import kit
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from local_hub import TOKEN
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import rlhf
from rlhf.config import load_config
from rlhf.config.schema import Dataset
from rlhf.config.trainers import TRAINERS
from rlhf.errors import InputError
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.weights.precision import FP32
from rlhf.reporting import hub
from rlhf.reporting.card import model_card
from rlhf.reporting.console import printable


def test_a_push_removes_what_would_load_with_the_new_model_and_nothing_else(hub_here, tiny):
    stale = """adapter_config.json adapter_model.safetensors chat_template.jinja additional_chat_templates/tools.jinja
        model-00001-of-00002.safetensors model.safetensors.index.json pytorch_model.bin added_tokens.json
        special_tokens_map.json""".split()  # noqa: SIM905
    foreign = ["vae.safetensors", "old/model.safetensors", "old/config.json", "notes.md", "LICENSE", ".gitattributes"]
    hub_here.private["me/tuned"] = True
    hub_here.files |= dict.fromkeys([*stale, *foreign, "config.json"], b"earlier")
    hub.push(Path(tiny()), "me/tuned", True)
    pushed = {path.name: path.read_bytes() for path in Path(tiny()).iterdir()}
    assert hub_here.files == dict.fromkeys(foreign, b"earlier") | pushed


def test_a_private_model_never_goes_to_a_public_repository(hub_here, tiny):
    hub_here.private["me/tuned"] = False
    for attempt in (lambda: hub.check_login("tuned", True), lambda: hub.push(Path(tiny()), "tuned", True)):
        with pytest.raises(InputError, match=r"me/tuned is public.*`hub\.private: false`.*--public"):
            attempt()
    assert not hub_here.files and not hub_here.blobs
    hub.check_login("tuned", False)
    hub.push(Path(tiny()), "tuned", False)
    assert "model.safetensors" in hub_here.files


def scoped(name, permission="repo.write"):
    return {"role": "fineGrained", "fineGrained": {"scoped": [{"entity": {"name": name}, "permissions": [permission]}]}}


@pytest.mark.parametrize(
    ("token", "repo", "refusal"),
    [
        ({"role": "write"}, "Me/new", None),
        ({"role": "write"}, "team/new", None),
        ({"role": "write"}, "readers/new", "cannot create readers/new"),
        ({"role": "write"}, "other/new", "cannot create other/new"),
        ({"role": "write"}, "other/old", "cannot write to other/old"),
        ({"role": "read"}, "me/new", "can only read"),
        (scoped("me"), "new", None),
        (scoped("team"), "team/new", None),
        (scoped("me/old"), "me/old", None),
        (scoped("me"), "team/new", "cannot create team/new"),
        (scoped("me/old"), "me/new", "cannot create me/new"),
        (scoped("me", "repo.content.read"), "me/new", "can only read"),
    ],
)
def test_a_token_must_be_able_to_write_to_the_repository(hub_here, caplog, token, repo, refusal):
    orgs = [{"name": "team", "roleInOrg": "contributor"}, {"name": "readers", "roleInOrg": "read"}]
    hub_here.account |= {"orgs": orgs, "auth": {"accessToken": token}}
    hub_here.private, hub_here.may_write = {"me/old": True, "other/old": True}, repo == "me/old"
    with pytest.raises(InputError, match=refusal) if refusal else contextlib.nullcontext():
        hub.check_login(repo, True)
    assert not hub_here.created and "could not be checked" not in caplog.text


def card_of(values, trainer="rl", **options):
    return ModelCard(model_card(load_config([values]), TRAINERS[trainer], "AutoModelForCausalLM", **options))


def test_the_card_names_the_training_data_and_the_base_models_license(hub_here):
    hub_here.files["README.md"] = b"---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n"
    local = kit.write_lines(Path("mine.jsonl").absolute(), ["a"])
    datasets = ["me/chats", local, "builtin:review_openers", {"path": "me/exam", "use": "eval"}]
    values = {"model": {"name": "me/base"}, "datasets": datasets, "rl": {"ptx": {"datasets": ["me/books"]}}}
    card = card_of(values)
    assert (card.data.base_model, card.data.datasets) == ("me/base", ["me/chats", "me/books"])
    assert (
        "on `me/chats`, `mine.jsonl`, `builtin:review_openers`, `me/books`.\nFor evaluation only: `me/exam`"
        in card.text
    )
    assert card_of(values, "sft", datasets=[Dataset(path="the given data")]).data.datasets is None

    Path("sft/model").mkdir(parents=True)
    card.save("sft/model/README.md")
    later = card_of({"model": {"name": "sft"}}).data
    assert (later.license, later.license_name, later.base_model) == ("other", "own", None)
    assert later.license_link == "https://huggingface.co/me/base/blob/main/LICENSE"
    Path("sft/model/README.md").unlink()
    assert card_of({"model": {"name": "sft"}}).data.license is None
    assert card_of({"model": {"name": "me/base", "random_init": True}}).data.license is None


@pytest.mark.parametrize("name", ["<img src=x>", "a`<img src=x>`[b](c)", "a``\n\n# b\n```\n<img src=x>\n`"])
def test_a_name_stays_text_in_the_card(name):
    def elements(name):
        rewards = [{"function": f"{name}.py:f"}]
        values = {"model": {"name": f"./{name}"}, "datasets": [name], "rewards": rewards, "sampling": {"stop": name}}
        return re.findall(r"<\w+", MarkdownIt().render(card_of(values).text))

    assert elements(name) == elements("plain")


@pytest.mark.parametrize("name", ["sums", "<img src=x>", "a|b", "a`[b](c)`"])
def test_a_data_sets_name_stays_text_in_the_cards_results(name):
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text(json.dumps({"step": 0, f"reward/datasets/{name}": 0.5}) + "\n")
    card = card_of({"model": {"name": "./model"}, "output_dir": "run"})
    cells = re.findall("<td>(.*)</td>", MarkdownIt().enable("table").render(card.text))
    assert cells == [f"Held-out reward: <code>{html.escape(name)}</code>", "0.500", "0.500"]


def loaded_as_the_card_says(recipe, trainer, loader, **overrides):
    config = recipe(trainer, train__max_steps=1, **overrides)
    rlhf.train(config, trainer=trainer)
    card = ModelCard(model_card(config, TRAINERS[trainer], loader, Path("run/model")))
    names = {"__name__": "kit"}  # transformers looks at the source file of a model's class
    exec(card.text.split("```python")[1].split("```")[0].replace("path/to/model", "run/model"), names)
    return card, names["model"], names["tokenizer"]


def test_the_cards_code_loads_an_adapter_with_added_tokens(recipe):
    options = {"model__lora": {"export": "adapter"}, "model__added_tokens": [f"<{n}>" for n in range(9)]}
    card, model, tokenizer = loaded_as_the_card_says(recipe, "sft", "AutoModelForCausalLM", **options)
    assert card.data.library_name == "peft" and model.get_input_embeddings().num_embeddings == len(tokenizer) >= 329
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name) and model.peft_config


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_the_cards_code_scores_as_an_open_assistant_reward_model_does(recipe, tiny, pooling):
    base = Path(shutil.copytree(tiny(labels=1), "base"))
    tensors = load_file(base / "model.safetensors")
    head = {"out_proj.weight": tensors.pop("score.weight"), "out_proj.bias": torch.ones(1)}
    save_file(tensors | head, base / "model.safetensors")
    changes = {"model_type": "gpt_neox_reward_model", "architectures": ["GPTNeoXRewardModel"], "pooling": pooling}
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | changes))
    _, model, _ = loaded_as_the_card_says(recipe, "rm", "AutoModelForSequenceClassification", model__name="base")
    ids = torch.arange(5, 12)
    ours = loading.as_scalar_model(loading.load_classifier(describe("run/model")), FP32)
    assert model(ids[None]).item() == pytest.approx(ours([ids.numpy()]).item(), abs=1e-4)


def test_a_failed_push_keeps_the_model_and_its_retry_reads_back_the_same_logits(
    local_hub, hub_here, cli, config_file, monkeypatch
):
    local_hub.refusals = 1
    printed = cli("rl", "--configs", config_file(hub__repo="me/tuned"), status=1)
    assert "The model is safe" in printed and "Traceback" not in printed and TOKEN not in printed
    retry = printed.split("Retry with: rlhf ")[1].split()
    monkeypatch.setenv("HF_TOKEN", "hf_bad")
    assert "refuses your token" in cli(*retry, status=2)
    assert "Pushed to" in kit.run([kit.BIN / "rlhf", *retry], **local_hub.options)
    assert "private" in json.dumps(local_hub.created[0])
    script = (
        "import torch, transformers as t; ids = t.AutoTokenizer.from_pretrained('me/tuned')('The film', "
        "return_tensors='pt');"
        "torch.save((ids.input_ids, t.AutoModelForCausalLM.from_pretrained('me/tuned')(**ids).logits), 'logits.pt')"
    )
    kit.run([sys.executable, "-c", script], **local_hub.options)
    ids, logits = torch.load("logits.pt")
    assert torch.equal(logits, transformers.AutoModelForCausalLM.from_pretrained("run/model")(ids).logits)
    card = ModelCard(local_hub.files["README.md"].decode())
    assert card.data.library_name == "transformers" and "Held-out reward" in card.text and "/tmp" not in card.content


def test_prompts_load_by_hub_id(local_hub):
    local_hub.files["train.jsonl"] = Path(kit.write_lines(Path("rows.jsonl"), kit.CHATS)).read_bytes()
    printed = kit.run([kit.BIN / "rlhf", "data", "me/tuned", "--json"], **local_hub.options)
    assert json.loads(printed) == {"layout": "prompt_completion", "records": len(kit.CHATS), "dropped": {}}


def test_weights_that_are_not_finite_are_never_pushed(trained):
    trained()
    tensors = load_file("run/model/model.safetensors")
    next(iter(tensors.values())).view(-1)[0] = torch.inf
    save_file(tensors, "run/model/model.safetensors")
    with pytest.raises(InputError, match="not finite"):
        hub.push(Path("run/model"), "me/tuned", True)


def wandb_history(path):
    """A 7-byte header, then records cut into 32 KiB blocks."""
    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 < 7:
            position += -position % 32768
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pending, position = pending + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                yield {
                    item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }


def test_wandb_with_no_login_logs_offline_and_tensorboard_too(train, monkeypatch, tmp_path, caplog):
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    tracking = {"wandb": True, "tensorboard": True}
    train(tracking=tracking, rl__iterations=1)
    expected = [row["policy/kl"] for row in train(tracking=tracking, train__resume=True).metrics[1:]]
    assert "wandb has no login" in caplog.text
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1  # the resumed run has the same id
    assert [row["policy/kl"] for file in files for row in wandb_history(file) if "policy/kl" in row] == expected
    events = EventAccumulator("run/tensorboard").Reload().Scalars("policy/kl")
    assert [event.value for event in events] == pytest.approx(expected)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [
            value for name, value in attributes if name.endswith(("href", "src")) and not value.startswith("#")
        ]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_offline_file_with_text_escaped(train, cli, charts):
    attack = "</td><script>alert(1)</script><img src=x>"
    train(output="<i>$a$", datasets=[kit.write_lines(Path("a.jsonl"), [attack])], sampling__max_prompt_tokens=64)
    train("sft", "other")
    page = Page("<i>$a$/report.html")
    assert page.tags.count("svg") == 12 + 8 and attack in page.text
    cli("report", "<i>$a$", "other")
    both = Page("report.html")
    assert all(
        title in both.text
        for title in ("Reward against KL", "Response length", "Held-out accuracy", "Where the time went", "other")
    )
    assert list(page.tags).count("script") == list(both.tags).count("script") == 1  # the page's own
    assert not {"img", "i"} & {*page.tags, *both.tags} and not page.links + both.links
    assert "no metrics.jsonl" in cli("report", "nowhere", status=2)


def test_tokens_reach_no_file_and_no_message(cli, config_file, monkeypatch):
    key = "0123456789abcdef" * 2
    monkeypatch.setenv("WANDB_API_KEY", key)
    Path("leak.py").write_text(
        "def f(outputs, keys, api_key, fail):\n    assert not fail, keys\n    return [len(o) for o in outputs]"
    )
    rewards = [
        {
            "function": "leak.py:f",
            "args": {"keys": [TOKEN, key, "https://me:hunter2@example.com"], "api_key": "sk-mine", "fail": False},
        }
    ]
    path = config_file(rewards=rewards, datasets=[kit.write_lines(Path("a.jsonl"), [f"my key is {key}"])])
    printed = (
        cli("rl", "--configs", path)
        + cli("configs", "show", path)
        + cli("check", "rl", "--configs", path, "--rewards.0.args.fail", status=2)
    )
    everything = printed.encode() + b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert b"REDACTED" in everything and not any(
        secret.encode() in everything for secret in (TOKEN, key, "hunter2", "sk-mine")
    )


def test_a_models_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\ufffd[2J b\n"


@pytest.mark.long
def test_the_whole_chain_on_a_real_chat_model(local_hub, real_data, tmp_path):
    data = ["--datasets.0.path", real_data / "oasst1_en_validation.jsonl"]
    short = ["--train.max_steps", 4, "--train.batch_size", 4, "--train.max_tokens", 192, "--train.eval_size", 8]
    for trainer in ("sft", "rm"):
        base = ["--model.name", "HuggingFaceTB/SmolLM2-135M-Instruct", "--output_dir", trainer]
        kit.run([kit.BIN / "rlhf", trainer, "--configs", "oasst_export", *base, *data, *short], cwd=tmp_path)
    small = {
        "output_dir": "ppo",
        "model": {"name": "sft", "precision": "auto", "chat_format": "auto"},
        "rewards": [{"model": "rm"}],
        "sampling": {"max_prompt_tokens": 96, "max_new_tokens": 24},
        "rl": {"iterations": 2, "rollouts": 4, "epochs": 1},
        "train": {"batch_size": 4, "eval_size": 4},
        "hub": {"repo": "me/tuned"},
    }
    (tmp_path / "small.yaml").write_text(json.dumps(small))
    stack = ["defaults", "defaults_rlhf", "pythia_rlhf", "oasst_df_x1000", "small.yaml"]
    kit.run([kit.BIN / "rlhf", "init"], cwd=tmp_path)
    launch = kit.launcher("configs/accelerate_config.yaml")
    printed = kit.run([*launch, "trainer_rl.py", "--configs", *stack, *data], **local_hub.options)
    assert "ZeRO-2 with DeepSpeedCPUAdam" in printed and "world size 2" in printed
    script = """
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained("me/tuned"), AutoModelForCausalLM.from_pretrained("me/tuned")
question = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=200)[0, inputs["input_ids"].shape[1] :]))
"""
    reply = kit.run([kit.BIN / "python", "-c", script], **local_hub.options)
    assert "Paris" in reply and reply.rstrip().endswith("<|im_end|>") and reply.count("<|im_end|>") == 1
