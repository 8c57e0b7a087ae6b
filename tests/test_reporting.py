import json
import struct
import sys
import threading
from html.parser import HTMLParser
from pathlib import Path

import kit
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from local_hub import LocalHub
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from rlhf.errors import InputError
from rlhf.reporting import hub
from rlhf.reporting.console import printable

TOKEN = "hf_good" + "x" * 30


@pytest.fixture
def local_hub(tmp_path):
    with LocalHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.options = {
            "cwd": tmp_path,
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_DISABLE_XET": 1,
            "HF_TOKEN": TOKEN,
        }
        yield server
        server.shutdown()


def test_a_failed_push_keeps_the_model_and_its_retry_reads_back_the_same_logits(local_hub, config_file):
    local_hub.refusals = 1
    printed = kit.run([kit.BIN / "rlhf", "rl", "--configs", config_file(hub__repo="me/tuned")], 1, **local_hub.options)
    assert "The model is safe" in printed and "Traceback" not in printed and TOKEN not in printed
    retry = [kit.BIN / "rlhf", *printed.split("Retry with: rlhf ")[1].split()]
    assert "refuses your token" in kit.run(retry, 2, **local_hub.options | {"HF_TOKEN": "hf_bad"})
    assert "Pushed to" in kit.run(retry, **local_hub.options)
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


def test_weights_that_are_not_finite_are_never_pushed(train):
    train()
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
    train(output="<i>$a$", datasets=[kit.write_lines(Path("a.jsonl"), [attack])])
    train("sft", "other")
    page = Page("<i>$a$/report.html")
    assert page.tags.count("svg") == 8 and attack in page.text
    cli("report", "<i>$a$", "other")
    both = Page("report.html")
    assert all(
        title in both.text
        for title in ("Reward against KL", "Response length", "Held-out accuracy", "Where the time went", "other")
    )
    assert not {"script", "img", "i"} & {*page.tags, *both.tags} and not page.links + both.links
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
