import json
import re
from dataclasses import replace
from pathlib import Path

import kit
import pytest
import templates
import torch
import transformers
from pytest import approx
from reward_samples import SAMPLES, totals
from safetensors.torch import load_file, save_file

from reward_models.classifier import Renderer
from reward_models.contract import Turns
from rlhf.config.rewards.model import ModelReward
from rlhf.data.templates.chat import ChatFormat


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_open_assistants_reward_model_loads_with_no_remote_code(tiny, pooling):
    body = transformers.AutoModel.from_pretrained(tiny(spare_rows=8)).eval()
    head, tokenizer = torch.nn.Linear(32, 1), ChatFormat(kit.make_tokenizer(), "open_assistant").tokenizer
    tokenizer.chat_template = None
    tokenizer.save_pretrained("rm")
    tensors = {
        name: t
        for name, t in load_file(Path(tiny(spare_rows=8), "model.safetensors")).items()
        if name.startswith("gpt_neox.")
    }
    save_file(tensors | {f"out_proj.{name}": t for name, t in head.state_dict().items()}, "rm/model.safetensors")
    config = body.config.to_dict() | {
        "model_type": "gpt_neox_reward_model",
        "architectures": ["GPTNeoXRewardModel"],
        "pooling": pooling,
    }
    Path("rm/config.json").write_text(json.dumps(config))
    texts = [f"<|prompter|>{s.prompt.text}{kit.EOS}<|assistant|>{s.output}{kit.EOS}" for s in SAMPLES]
    states = [body(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    expected = [head(hidden[-1] if pooling == "last" else hidden.mean(0)).item() for hidden in states]
    assert totals({"model": "rm"}) == approx(expected, abs=1e-4)


_TAKES_TURNS = "{% for m in messages %}{{ raise_exception('no') if m.role == 'tool' }}{{ m.content }};{% endfor %}"
_IGNORES = "{% for m in messages if m.role != 'tool' %}{{ m.content }};{% endfor %}"


@pytest.mark.parametrize("template", ["plain turns", _TAKES_TURNS, _IGNORES, None])
def test_a_reward_model_reads_every_call_and_result(template, caplog):
    call = {"type": "function", "id": "call00000", "function": {"name": "lookup", "arguments": {"key": "colour"}}}
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "tool_call_id": "call00000", "content": "violet"},
        {"role": "assistant", "content": "Done."},
    ]
    render = Renderer(templates.tokenizer(template), ModelReward(model="any"), None)
    ids = render(replace(SAMPLES[0], turns=Turns(messages))).ids
    assert re.search(r"(?s)film.*lookup.*colour.*violet.*Done", render.chat.decode(ids.tolist()))
    assert ("as a line of text" in caplog.text) == (template != "plain turns")
