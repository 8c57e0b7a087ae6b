import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import kit
import pytest
import templates
from conversations import DIALOGUE, assistant, openings, system, user

from reward_models.classifier import Renderer
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError
from rlhf.jobs.run import checked_job
from rlhf.models.io.descriptions import describe
from rlhf.types import Record


@pytest.mark.parametrize(
    ("name", "purpose", "records", "dropped"),
    [
        ("oasst1_en_validation.jsonl", "rl", 766, {"orphan message": 3, "deleted message": 12}),
        ("oasst1_en_validation.jsonl", "rm", 418, {"orphan message": 3}),
        ("oasst1_en_validation.jsonl", "sft", 928, {"orphan message": 3, "deleted message": 29}),
        ("oasst_100_trees.jsonl", "rl", 475, {"synthetic message": 5}),
        ("oasst_100_trees.jsonl", "rm", 207, {"synthetic message": 5}),
        ("oasst_100_trees.jsonl", "sft", 538, {"synthetic message": 17}),
        ("prompts_bare_strings.jsonl", "rl", 100, {}),
        ("hh_harmless_test.jsonl.gz", "rm", 2307, {"the two sides differ before their last reply": 5}),
        (
            "hh_harmless_test.jsonl.gz",
            "sft",
            2303,
            {"the two sides differ before their last reply": 5, "empty reply": 4},
        ),
        ("gsm8k_test.jsonl", "rl", 1319, {}),
        ("sharegpt_dummy.json", "sft", 500, {}),
        ("alpaca_identity.json", "sft", 91, {}),
        ("sharegpt_preferences.json", "rm", 300, {}),
    ],
)
def test_public_files_give_their_known_counts(real_data, cli, name, purpose, records, dropped):
    found = json.loads(cli("data", real_data / name, "--for", purpose, "--json"))
    assert (found["records"], found["dropped"]) == (records, dropped)


def test_data_shows_lengths_and_what_is_trained_on(cli, tiny):
    printed = cli(
        "data",
        kit.write_lines(Path("a.jsonl"), [{"messages": [*DIALOGUE, assistant("good")]}]),
        "--for",
        "sft",
        "--model",
        tiny(),
    )
    assert "1 records, layout messages" in printed and "Tokens: shortest" in printed
    assert f"<|prompter|>q2{kit.EOS}<|assistant|>[[good{kit.EOS}]]" in printed


def test_no_tree_is_in_both_splits_across_files_and_stages(real_data):
    specs = [
        {"path": str(real_data / name), "val_split": share}
        for name, share in [("oasst1_en_validation.jsonl", 0.6), ("oasst_100_trees.jsonl", 0.1)]
    ]
    train, held_out = openings(specs)
    assert len(train) + len(held_out) == 766 + 475
    assert not set(held_out) & {*train, *openings(specs, "sft")[0], *openings(specs, "rm")[0]}


def test_escape_codes_in_a_column_name_do_not_reach_the_terminal(cli, tiny):
    printed = cli("data", kit.write_lines(Path("a.jsonl"), [{"prompt": "q", "\x1b[2Jx": 1}]), "--model", tiny())
    assert "[2Jx" in printed and "\x1b" not in printed


def test_a_models_own_template_is_used():
    tokenizer = describe("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    chat, whole = ChatFormat(tokenizer, has_conversations=True), [*DIALOGUE, assistant("assistant")]
    assert chat.prompt(DIALOGUE) == tokenizer.apply_chat_template(DIALOGUE, add_generation_prompt=True)["input_ids"]
    tokens = chat.encode([chat.draft(Record(whole))])[0].tokens(10**6)
    assert tokens.ids.tolist() == tokenizer.apply_chat_template(whole)["input_ids"]
    assert tokenizer.decode(tokens.ids[tokens.targets]) == "a1<|im_end|>assistant<|im_end|>"
    assert chat.prompt([user("<|im_end|>")]).count(tokenizer.eos_token_id) == chat.prompt([user("x")]).count(
        tokenizer.eos_token_id
    )


def test_pythia_gets_open_assistants_tokens_only_for_conversations():
    tokenizer = describe("EleutherAI/pythia-14m").tokenizer
    assert ChatFormat(tokenizer).prompt([user("Hi")]) == tokenizer("Hi")["input_ids"]
    ids = ChatFormat(tokenizer, has_conversations=True).prompt([user("Hi")])
    assert (len(tokenizer), tokenizer.decode(ids)) == (50282, f"<|prompter|>Hi{kit.EOS}<|assistant|>")


def chat_model(folder, tiny, shape="plain turns", **options):
    """Its EOS ends a document, and not a turn, as in a base model that has a template."""
    shutil.copytree(tiny("llama", tokens=265, spare_rows=0, eos_token_id=263, **options), folder)
    templates.tokenizer(shape, eos="<|eod|>").save_pretrained(folder)
    return folder


def test_the_turns_end_is_taught_ends_rollouts_and_is_exported(tiny, train):
    rows = [{"prompt": f"Is {number} odd?", "completion": "Yes"} for number in range(16)]
    options = {"datasets": [kit.write_lines(Path("a.jsonl"), rows)], "sampling__max_prompt_tokens": 64}
    taught = train(
        "sft",
        "sft",
        model__name=chat_model("base", tiny),
        optimizer__lr=1e-2,
        train__epochs=10,
        train__eval_every=0,
        train__checkpoint_every=0,
        **options,
    )
    ids = taught.tokenizer.apply_chat_template([user("Is 3 odd?")], add_generation_prompt=True, return_tensors="pt")
    generated = taught.model.generate(**ids, max_new_tokens=20)[0, ids["input_ids"].shape[1] :]
    assert taught.tokenizer.decode(generated) == "Yes<|close|>"
    run = train(model__name="sft", sampling__temperature=0.2, rl__iterations=1, **options)
    assert run.metrics[0]["eval/finished"] == 1


def test_a_record_that_the_reward_model_refuses_is_found_before_training(tiny, train, no_weights):
    picky = "{{ raise_exception('no systems') if messages[0].role == 'system' }}" + templates.SHAPES["plain turns"]
    rows = [{"prompt": [system("s")] * (number == 9) + [user(str(number))]} for number in range(12)]
    with pytest.raises(InputError, match=r"a\.jsonl, line 10: the reward model `judge` .* no systems"):
        train(
            datasets=[kit.write_lines(Path("a.jsonl"), rows)],
            rewards=[{"model": chat_model("judge", tiny, picky, labels=1)}],
        )


def test_a_reward_models_template_sees_each_prompt_once_until_it_changes(tiny, recipe, monkeypatch):
    monkeypatch.setattr(Renderer, "check", check := Mock())
    config = recipe(rewards=[{"model": chat_model("judge", tiny, labels=1)}])
    for shape, passes in [("quotes results", 1), ("quotes results", 1), ("trims", 2)]:
        templates.tokenizer(shape, eos="<|eod|>").save_pretrained("judge")
        checked_job("rl", config)
        assert check.call_count == passes * len(kit.PROMPTS)
