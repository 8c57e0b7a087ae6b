"""What only `rlhf.train` takes: loaded models, data sets and callbacks."""

import copy
from pathlib import Path

import datasets
import kit
import peft
import pytest
import torch
import transformers

import rlhf
from rlhf.errors import InputError, RunError

BRIEF = {"rl__iterations": 1, "rl__epochs": 1, "train__max_steps": 2}


def edited(folder):
    model = kit.plain(folder)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.9)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("trainer", "kind"),
    [
        ("rl", "gpt_neox"),
        ("rm", "gpt2"),
        *(pytest.param("sft", kind, marks=pytest.mark.long) for kind in ("t5", "qwen3_moe", "gemma3", "llama")),
    ],
)
def test_a_loaded_model_trains_as_if_it_were_saved_and_is_not_changed(recipe, tiny, trainer, kind):
    model, tokenizer = edited(tiny(kind))
    tokenizer.add_tokens(["<new>"])
    model.save_pretrained("saved")
    tokenizer.save_pretrained("saved")
    tokenizer(["leaves its settings behind"], truncation=True, max_length=2)
    before, size = copy.deepcopy(model.state_dict()), len(tokenizer)
    options = BRIEF | {"model__added_tokens": ["<newer>"]}
    rlhf.train(recipe(trainer, "a", model__name="saved", **options), trainer=trainer)
    rlhf.train(recipe(trainer, "b", **options), trainer=trainer, model=model, tokenizer=tokenizer)
    assert kit.largest_gap("a", "b") == 0 and kit.untimed("a") == kit.untimed("b")
    assert all(torch.equal(before[name], weight) for name, weight in model.state_dict().items())
    assert len(tokenizer) == size


def test_a_peft_model_starts_the_run_with_its_adapters(recipe, tiny, caplog):
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(kit.plain(tiny()), settings), torch.arange(9)[None]
    expected, config = model(ids).logits, recipe("sft", optimizer__lr=0, **BRIEF)
    result = rlhf.train(config, trainer="sft", model=model)
    torch.testing.assert_close(result.model(ids).logits[..., :320], expected[..., :320], atol=1e-4, rtol=0)
    assert torch.equal(model(ids).logits, expected) and "merged into a copy" in caplog.text
    with pytest.raises(InputError, match="get_peft_model"):
        rlhf.train(config, model=model.get_base_model())


def test_a_run_from_a_loaded_model_says_so_and_resumes_only_from_the_same_weights(recipe, tiny, cli):
    model, tokenizer = edited(tiny())
    rlhf.train(recipe(rl__iterations=1), model=model, tokenizer=tokenizer)
    assert "starting model was given in Python" in Path("run/model/README.md").read_text()
    assert "Pass it again from Python" in cli("rl", "--configs", "run/config.yaml", "--train.resume", status=2)
    again = {"configs": "run/config.yaml", "overrides": {"train.resume": True, "rl.iterations": 2}}
    assert len(rlhf.train(**again, model=model, tokenizer=tokenizer).metrics) == 3
    model.get_input_embeddings().weight.data[3, 5] += 1e-4
    with pytest.raises(InputError, match="its weights"):
        rlhf.train(**again, model=model, tokenizer=tokenizer)


def test_what_cannot_be_used_is_refused_by_name(recipe, tiny, no_weights):
    model, splits = kit.plain(tiny()), datasets.DatasetDict(train=datasets.Dataset.from_list(kit.CHATS))
    for arguments, message in [
        ({"model": tiny()}, "is a str"),
        ({"tokenizer": tiny()}, "is a str"),
        ({"model": model, "overrides": {"model.lora.export": "adapter"}}, "only in memory"),
        ({"model": model, "overrides": {"model.random_init": True}}, "would drop"),
        ({"prompts": splits}, r"splits \['train'\]"),
        ({"callbacks": [transformers.TrainerCallback()]}, "`TrainerCallback` must be a plain function"),
        ({"callbacks": lambda: None}, "one argument"),
    ]:
        with pytest.raises(InputError, match=message):
            rlhf.train(recipe(), **arguments)


def test_a_dataset_gives_what_its_rows_give(recipe, caplog):
    rows = [{"prompt": prompt, "level": index} for index, prompt in enumerate(kit.PROMPTS)]
    data = datasets.Dataset.from_list(rows)
    for name, given in {
        "rows": rows,
        "table": data.with_format("pandas"),
        "stream": data.to_iterable_dataset(),
    }.items():
        rlhf.train(recipe(output=name, **BRIEF), prompts=given, eval_prompts=given, rewards=lambda level: level)
        assert kit.untimed(name) == kit.untimed("rows")
    assert "is a stream" in caplog.text and f"only 6 of the {len(rows)} examples" in caplog.text


@pytest.mark.parametrize(("trainer", "at"), [("rl", 1), ("sft", 0)])
def test_a_callback_logs_and_stops_the_run_cleanly(recipe, trainer, at):
    def watch(event):
        event.log({"mine": torch.tensor(event.step + 0.5)})
        if (event.iteration or event.step) == at:
            event.stop()

    result = rlhf.train(recipe(trainer), trainer=trainer, callbacks=watch)
    assert [row["mine"] for row in result.metrics] == [row["step"] + 0.5 for row in result.metrics]
    assert len(result.metrics) == at + 1 and {"time/evaluation", "stopped"} <= result.metrics[-1].keys()
    assert "The run was stopped at" in Path("run/model/README.md").read_text()
    assert Path(f"run/checkpoints/{at:06}").is_dir()
    rlhf.train(recipe(trainer, train__resume=True), trainer=trainer)
    rlhf.train(recipe(trainer, "whole"), trainer=trainer)
    assert kit.largest_gap("run", "whole") == 0 and "callback" not in Path("run/model/README.md").read_text()


def test_a_callback_that_raises_loses_nothing(recipe, train):
    with pytest.raises(RunError, match=r"'step' cannot be logged.*test_python_api.py.*kept at iteration 1"):
        rlhf.train(recipe(), callbacks=lambda event: event.iteration and event.log({"step": 1}))
    train(train__resume=True)
    train(output="whole")
    assert kit.untimed("run") == kit.untimed("whole") and kit.largest_gap("run", "whole") == 0
    assert Path("run/rollouts.jsonl").read_text() == Path("whole/rollouts.jsonl").read_text()
