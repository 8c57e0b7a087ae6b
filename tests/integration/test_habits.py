"""`model.chat_template`, and LoRA under peft's names."""

import json
from pathlib import Path

import kit
import peft
import pytest
import templates
import torch
import transformers
from vllm_servers import StandIn

import rlhf
from rlhf.errors import InputError
from rlhf.jobs import run as runner
from rlhf.models.io.descriptions import describe

TEMPLATE = (
    "{% for m in messages %}<|from|>{{ m.role }} é\n{{ m.content }}<|over|>{% endfor %}\n"
    "{% if add_generation_prompt %}<|from|>assistant é\n{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hi"}]


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)


def test_the_export_and_a_checkpoint_carry_a_files_template_and_its_tokens(train):
    Path("own.jinja").write_bytes(f"{TEMPLATE}\n\n \n".replace("\n", "\r\n").encode("utf-8-sig"))
    result = train("sft", model__chat_template="own.jinja", train__max_steps=2)
    Path("own.jinja").write_text(TEMPLATE.replace("é", "e"))
    with pytest.raises(InputError, match=r"`model\.chat_template \(its text\)` was"):
        train("sft", model__chat_template="own.jinja", train__resume=True)
    Path("own.jinja").unlink()
    for tokenizer in (
        transformers.AutoTokenizer.from_pretrained("run/model"),
        describe("run/checkpoints/000002").tokenizer,
    ):
        assert prompt_of(tokenizer) == "<|from|>user é\nHi<|over|><|from|>assistant é\n"
        assert len(tokenizer.encode("<|from|><|over|>")) == 2
    assert result.tokenizer.convert_tokens_to_ids("<|over|>") in result.model.generation_config.eos_token_id


def test_a_template_comes_from_another_model_or_its_json(train, tiny, cli):
    source = templates.tokenizer("plain turns")
    source.save_pretrained(folder := kit.stored_in(torch.float32, tiny(), "source"))
    Path("source.json").write_text(json.dumps({"chat_template": source.chat_template}))
    for output, name in {"model": folder, "json": "source.json"}.items():
        result = train(output=output, model__chat_template=str(name), rl__iterations=1, sampling__max_prompt_tokens=64)
        assert prompt_of(result.tokenizer) == prompt_of(source) and len(result.tokenizer) == 322
    assert "reward/mean" in cli("eval", "json")


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "there is no file"), (" ", "is empty"), ("{% for %}", "cannot format"), ("Words", "cannot format")],
)
def test_a_wrong_template_is_refused_before_any_weights_load(train, no_weights, text, words):
    if text:
        Path("own.jinja").write_text(text)
    with pytest.raises(InputError, match=words):
        train("sft", model__chat_template="own.jinja")


SETTINGS = [
    {"use_rslora": True, "lora_alpha": 5, "init_lora_weights": "gaussian", "task_type": "CAUSAL_LM"},
    {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}, "exclude_modules": ["k_proj"]},
    {"layers_to_transform": [1], "modules_to_save": ["norm", "embed_tokens"]},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_lora_config_trains_what_it_does_in_peft_and_the_sampler_agrees(recipe, tiny, settings):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj", "down_proj"], **settings)
    result = rlhf.train(recipe(model__name=tiny("llama"), optimizer__lr=0.01), peft_config=config)
    assert result.metrics[-1]["policy/sampler_drift"] < 1e-4 < abs(result.metrics[-1]["policy/kl"])
    job = runner.checked_job("rl", result.config.model_copy(update={"output_dir": "other"}))
    ours, theirs = (
        runner.load(job).trainable().model,
        peft.get_peft_model(kit.plain(tiny("llama")), config).base_model.model,
    )

    def trained(model):
        named = ((name.replace(".modules_to_save.default", ""), p) for name, p in model.named_parameters())
        scales = {name: layer.scaling for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
        return {name: p.shape for name, p in named if p.requires_grad}, scales

    assert trained(ours) == trained(theirs)
    assert job.size.trainable >= ours.num_parameters(only_trainable=True)
    torch.testing.assert_close(
        kit.plain("run/model").state_dict(), kit.load("run/checkpoints/000002").model.state_dict()
    )


@pytest.mark.parametrize(
    ("settings", "part"), [({"layers_to_transform": 1}, ".0."), ({"exclude_modules": ["experts"]}, "experts")]
)
def test_experts_that_are_left_out_do_not_train(recipe, tiny, settings, part):
    job = runner.checked_job(
        "sft", recipe("sft", model__name=tiny("qwen3_moe"), model__lora=settings, model__chat_format="plain")
    )
    trained = [name for name, weight in runner.load(job).trainable().model.named_parameters() if weight.requires_grad]
    assert trained and not [name for name in trained if part in name]


@pytest.mark.parametrize(("settings", "route"), zip(SETTINGS, ["lora_adapter", "rpc", "rpc"], strict=True))
def test_a_server_gets_an_adapter_only_if_it_can_apply_it(train, tiny, request, settings, route):
    server = StandIn(model := tiny("llama", spare_rows=0), untied=False)
    request.addfinalizer(server.close)
    result = train(
        model__name=model, model__lora=settings, sampling__server=server.url, rl__algorithm="grpo", optimizer__lr=0.01
    )
    assert result.metrics[-1]["policy/sampler_drift"] < 1e-4 and any(path.endswith(route) for path in server.paths)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lora_dropout": 0.05}, "other log-probs than the sampler"),
        ({"use_dora": True}, "the sampler merges plain adapters"),
        ({"bias": "all"}, "keep the base's biases"),
        ({"init_lora_weights": "pissa"}, "keep the base's weights"),
        ({"trainable_token_indices": [1]}, "sets `trainable_token_indices`"),
        ({"modules_to_save": ["nrom"]}, "has no `nrom`"),
        ({"rank_pattern": {"dense_": 2}}, "has no `dense_`"),
        ({"layers_to_transform": [2], "target_modules": ["dense"]}, "from 0 to 1"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_with_the_reason(recipe, no_weights, settings, words):
    with pytest.raises(InputError, match=words):
        rlhf.train(recipe(), peft_config=peft.LoraConfig(**settings))
