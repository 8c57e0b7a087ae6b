"""What is called held out was not trained on, and what is exported is the model that deserves it."""

import io
import json
import shutil
from pathlib import Path

import kit
import pytest
import templates
import torch
import transformers
from conversations import assistant, user

import rlhf
from reward_models.classifier import ClassifierScorer
from reward_models.contract import Sample
from rlhf.config.rewards.model import ModelReward
from rlhf.config.schema import Dataset, Memory
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.templates.chat import ChatFormat
from rlhf.intervals import beats_clearly, is_higher
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.types import Prompt, Record


def held_out(rows, **options):
    corpus = Corpus([Source(Dataset(path="rows", **options), rows)], "rl")
    return [
        {prompt.text for prompt in part} for part in corpus.split(Encoder(ChatFormat(kit.make_tokenizer()), "rl", 999))
    ]


@pytest.mark.parametrize("split_seed", range(3))
@pytest.mark.parametrize("sharing", [1000, 900])
def test_few_shot_records_are_held_out_at_their_share(sharing, split_seed):
    shots = [user("1 + 1?"), assistant("2"), user("2 + 2?"), assistant("4")]
    train, held = held_out([[*shots * (n < sharing), user(f"{n} + 7?")] for n in range(1000)], split_seed=split_seed)
    assert 25 < len(held) < 80 and len(train | held) == 1000 and not train & held


def test_records_that_differ_in_their_system_message_alone_are_split_if_it_holds_the_task():
    def corpus(systems):
        rows = [{"system": f"Document {n}", "prompt": "Summarise it."} for n in systems]
        return Corpus([Source(Dataset(path="rows"), rows)], "rl")

    encoder = Encoder(ChatFormat(kit.make_tokenizer()), "rl", 999)
    assert 3 < len(corpus(range(200)).split(encoder)[1]) < 25
    trained = set(corpus(range(200)).trained_questions())
    assert len(corpus(range(200, 300)).unseen(encoder, trained, [True])) == 100
    # Under a few other system messages, a question is still the one that was trained on.
    assert not corpus([500, 501] * 20).unseen(encoder, trained, [True])


def test_a_prompt_that_most_records_repeat_is_never_the_held_out_one():
    for split_seed in range(4):
        train, held = held_out(["same"] * 90 + list("abcdefghij"), val_split=0.3, split_seed=split_seed)
        assert "same" in train and held


def test_evaluation_prompts_are_kept_out_of_training_or_not_called_held_out(recipe, capsys):
    config = recipe(rl={"rollouts": 16, "iterations": 1}, sampling__max_prompt_tokens=64)
    prompts = [f"Prompt {n}" for n in range(12)]
    rlhf.train(config, prompts=prompts, eval_prompts=prompts[:4])
    assert {row["messages"][0]["content"] for row in kit.read_lines("run/rollouts.jsonl")} == set(prompts[4:])
    assert "held-out reward" in capsys.readouterr().out
    rlhf.train(config, overrides={"output_dir": "same"}, prompts=prompts, eval_prompts=prompts)
    said = capsys.readouterr().out + Path("same/model/README.md").read_text()
    assert "held-out" not in said.lower() and "held out" not in said and "that it also trained on" in said


def test_eval_scores_all_that_the_models_run_did_not_train_on(recipe, tiny, cli):
    trained, fresh = [f"Trained {n}" for n in range(20)], [f"Fresh {n}" for n in range(100)]
    rlhf.train(
        recipe(rl__iterations=1, train__eval_size=None),
        rewards=kit.reward("letters"),
        prompts=trained,
        eval_prompts=["x"],
    )
    data = ["--datasets", f"[{kit.write_lines(Path('test.jsonl'), trained[:7] + fresh)}]", "--json"]

    def scored(*arguments):
        result = json.loads(cli("eval", *arguments, *data).splitlines()[0])
        return result["prompts"], result["held_out"]

    assert scored("run") == scored("run/checkpoints/000001") == (100, True)
    assert scored(tiny(), "--configs", "run/config.yaml") == (107, None)
    assert scored("run", "--train.eval_size", 9) == (9, True)
    later = recipe(output="later", rl__iterations=1, train__eval_size=None, model__name="run")
    rlhf.train(later, prompts=fresh[:10], eval_prompts=["x"])
    assert scored("later") == (90, True)


def test_eval_of_a_run_that_kept_no_list_asks_its_data(trained, cli):
    (trained() / ".trained_prompts").unlink()
    assert json.loads(cli("eval", "run", "--train.eval_size", 99, "--json").splitlines()[0])["prompts"] == 8


def overfitting(**options):
    """The held-out replies begin as the trained ones do and end otherwise, so their loss falls and then rises."""
    rows = {
        use: [{"prompt": f"{use} {n}", "completion": " the story" + end} for n in range(16)]
        for use, end in (("train", " zz"), ("eval", " qj"))
    }
    datasets = [{"path": kit.write_lines(Path(f"{use}.jsonl"), own), "use": use} for use, own in rows.items()]
    return {
        "datasets": datasets,
        "optimizer__lr": 0.02,
        "train": {"epochs": 10, "eval_every": 4, "eval_size": 16},
    } | options


def test_the_best_weights_are_exported_if_the_last_are_clearly_worse(train, cli):
    losses = {row["step"]: row["eval/loss"] for row in train("sft", **overfitting()).metrics if "eval/loss" in row}
    best = min(losses, key=losses.get)
    assert 0 < best < 40 and losses[40] > losses[best] + 0.2
    assert f"weights after step {best}" in Path("run/model/README.md").read_text()
    cli("export", f"run/checkpoints/{best:06d}", "-o", "best/model")
    cli("export", "run", "-o", "chosen/model")
    train("sft", "last", **overfitting(train__export="last"))
    assert kit.largest_gap("run", "best") == kit.largest_gap("run", "chosen") == 0 < kit.largest_gap("run", "last")


def test_a_model_that_is_clearly_worse_than_its_start_is_not_pushed(train, monkeypatch):
    pushed = []
    monkeypatch.setattr("rlhf.reporting.hub.check_login", lambda *_: None)
    monkeypatch.setattr("rlhf.reporting.hub.push", lambda folder, *_: pushed.append(folder.parent.name))
    train("sft", "better", hub__repo="me/model")
    with pytest.raises(rlhf.RunError, match=r"not pushed, since it scored clearly worse.*rlhf push \S*worse"):
        train("sft", "worse", hub__repo="me/model", optimizer__lr=3.0)
    assert pushed == ["better"] and Path("worse/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("edit", "afresh"), [("len(text) + 50", True), ("len(text.upper().lower()) * 0 + len(text)", False)]
)
def test_a_resume_with_another_reward_starts_its_scores_afresh(train, edit, afresh):
    options = {"rewards": [{"function": "own_reward.py:f"}], "train__eval_every": 1}
    for score, more in (("len(text)", {"rl__iterations": 1}), (edit, {"rl__iterations": 3, "train__resume": True})):
        Path("own_reward.py").write_text(f"def f(outputs):\n    return [{score} for text in outputs]")
        metrics = train(**options, **more).metrics
    card = Path("run/model/README.md").read_text()
    assert ("start afresh at iteration 2" in card) == afresh
    assert f"| Held-out reward | {metrics[2 if afresh else 0]['reward/mean']:.3f} |" in card


def test_scores_start_afresh_after_a_change_that_the_stored_samples_cannot_show(train, caplog):
    watched = {"function": "watched.py:f", "use": "eval", "name": "watched"}
    options = {"rewards": [{"function": "own_reward.py:f"}, watched], "train": {"eval_every": 1, "best_by": "watched"}}
    for iterations, (own, other, changed) in enumerate(
        [(1, 1, ""), (100, 1, "reward code"), (100, 2, "train.best_by")]
    ):
        Path("own_reward.py").write_text(
            f"def f(outputs):\n    return [{own} * float('@@' in text) for text in outputs]"
        )
        Path("watched.py").write_text(f"def f(outputs):\n    return [{other} * len(text) for text in outputs]")
        caplog.clear()
        train(**options, rl__iterations=iterations + 1, train__resume=bool(iterations))
        assert not changed or f"`{changed}`" in caplog.text


def test_an_export_keeps_the_bases_stop_strings_and_not_an_earlier_runs(train, tiny):
    train(sampling__stop=["e"], rl__iterations=1)
    transformers.GenerationConfig(stop_strings=["x"]).save_pretrained(shutil.copytree(tiny(), "base"))
    for name, stops in (("run", None), ("base", ["x"])):
        train("sft", f"after_{name}", model__name=name, train__max_steps=1)
        assert transformers.GenerationConfig.from_pretrained(f"after_{name}/model").stop_strings == stops


@pytest.mark.parametrize("source", ["run/model", "exported"])
def test_an_export_prompts_and_stops_as_it_was_trained(train, tiny, cli, monkeypatch, source):
    templates.tokenizer("keeps the last reasoning").save_pretrained(shutil.copytree(tiny(tokens=265), "base"))
    system = "Say 'hi' {{ 1 + 1 }} {% generation %}\n\\n é"
    data = [{"path": kit.write_lines(Path("a.jsonl"), list("abcdefghi")), "system": system}]
    model = {"name": "base", "template_options": {"enable_thinking": False}}
    result = train(model=model, datasets=data, sampling={"stop": ["END"], "max_prompt_tokens": 120}, rl__iterations=1)
    cli("export", "run", "-o", "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def prompt(*messages, **options):
        return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True, **options)

    trained = f"<|open|>system\n{system}<|close|>\n<|open|>user\nq<|close|>\n<|open|>assistant\n<think></think>"
    assert prompt(user("q")) == trained
    own = prompt({"role": "system", "content": "Mine."}, user("q"), enable_thinking=True)
    assert own == trained.replace(system, "Mine.").removesuffix("<think></think>")
    assert transformers.GenerationConfig.from_pretrained(source).stop_strings == ["END"]
    assert result.model.generate(**tokenizer("q", return_tensors="pt"), max_new_tokens=2).shape[1] > 2
    asked = []
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    generate = LocalSampler.generate

    def watched(self, prompts, *rest):
        asked.append((tokenizer.decode(prompts[0]), self.settings.stop))
        return generate(self, prompts, *rest)

    monkeypatch.setattr(LocalSampler, "generate", watched)
    cli("chat", source, "--sampling.max_new_tokens", 2)
    assert asked == [(trained, ["END"])]


def test_the_export_of_a_model_that_reads_images_has_its_processor_files(train, tiny):
    Path(shutil.copytree(tiny("gemma3"), "base"), "preprocessor_config.json").write_text('{"size": 28}')
    train("sft", model__name="base", train__max_steps=1)
    assert Path("run/model/preprocessor_config.json").read_text() == '{"size": 28}'


def scorer_of(name, **options):
    scorer = ClassifierScorer(ModelReward(model=name, **options))
    scorer.load(torch.device("cpu"), Memory())
    return scorer


def sample(output, finished=True):
    return Sample(Prompt([1], Record([user("Why so?")])), output, [1], finished)


def test_a_trained_reward_model_reads_its_whole_context_and_always_the_prompt(train):
    train("rm", train={"max_tokens": 32, "max_steps": 3})
    for tail in (" zzz" * 20, " zzz" * 200):
        scorer = scorer_of("run")
        good, bad = scorer([sample("the story" + tail), sample("you fool" + tail)])
        assert abs(good - bad) > 1e-5
        assert "Why so?" in scorer.render.chat.decode(scorer.render(sample(tail))[0].tolist())


@pytest.mark.parametrize("shape", [None, "plain turns"])
def test_a_reward_model_gets_no_eos_after_cut_text_unless_it_is_asked_for(tiny, shape):
    name = shutil.copytree(tiny(labels=1, tokens=265 if shape else 320), "rm")
    if shape:
        templates.tokenizer(shape).save_pretrained(name)

    def read(finished, **options):
        render = ClassifierScorer(ModelReward(model="rm", **options)).render
        return render.chat.decode(render(sample("It is", finished))[0].tolist(), keep_special=True).rpartition("It is")[
            2
        ]

    assert read(False) == "" and read(True) == read(False, append_eos=True) == ("<|close|>\n" if shape else kit.EOS)


def test_a_loaded_classifier_as_a_reward_and_data_with_no_pairs_get_a_right_message(recipe, tiny):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(labels=1))
    with pytest.raises(rlhf.InputError, match=r"cannot be a loaded GPTNeoXForSequenceClassification. Name its folder"):
        rlhf.train(recipe(), rewards=classifier)
    with pytest.raises(rlhf.InputError, match="It holds no ranked replies"):
        rlhf.train(recipe("dpo"), trainer="dpo", prompts=kit.CHATS)


def test_a_gap_among_few_examples_must_be_wider_to_count():
    gaps = [0.3, 1.0, 2.2]  # 2.1 standard errors
    assert is_higher(gaps, [0] * 3) and not beats_clearly(gaps, [0] * 3) and beats_clearly(gaps * 3, [0] * 9)
