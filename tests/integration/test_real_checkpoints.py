"""What published checkpoints hold: nested configs, experts, narrow heads, adapters, no pad token, revisions."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

import rlhf
from reward_models.classifier import ClassifierScorer
from rlhf.algorithms.base import with_balancing
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.config.rewards.model import ModelReward
from rlhf.config.schema import Memory, Model
from rlhf.jobs import run as runner
from rlhf.jobs.inference import InferenceModel
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.models.prediction import Distribution
from rlhf.models.weights import tuning
from rlhf.models.weights.precision import Precision
from rlhf.training.model_size import Size

BRIEF = {"train__max_steps": 2, "rl__iterations": 1, "train__eval_size": 2, "sampling__max_new_tokens": 4}
SEQUENCES = [np.array(ids) for ids in ([5, 6, 7, 0], [9, 1], [4, 0, 8, 9, 2, 2], [3])]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def adapter_on(model, folder, **settings):
    torch.manual_seed(0)
    wrapper = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    return wrapper.eval()


def scores(**spec):
    scorer = ClassifierScorer(ModelReward(precision="fp32", output="logit", **spec))
    scorer.load(torch.device("cpu"), Memory())
    return scorer.score_tokens(SEQUENCES)


@torch.no_grad()
def scores_alone(model, label=0):
    return pytest.approx([float(model(torch.tensor(ids)[None]).logits[0, label]) for ids in SEQUENCES], abs=1e-4)


@pytest.fixture
def exports_what_it_trained(recipe, monkeypatch):
    def check(trainer, **overrides):
        (tokens,), seen = kit.random_batch(1, count=1), []
        job = runner.checked_job(trainer, recipe(trainer, optimizer__lr=0.02, **BRIEF | overrides))

        def finish(algorithm, _):
            model = getattr(algorithm.model, "language_model", algorithm.model)
            seen.append(model([tokens]).all_logprobs(Distribution(320), slice(None))[:, :320])

        monkeypatch.setattr(job, "finish", finish)
        runner.run(job)
        auto = transformers.AutoModelForSeq2SeqLM if job.description.config.is_encoder_decoder else AutoModelForCausalLM
        exported, report = auto.from_pretrained("run/model", output_loading_info=True)
        assert not any(report.values())
        found, start = (
            kit.plain_logits(model, tokens)[:, :320].log_softmax(-1)
            for model in (exported, auto.from_pretrained(job.config.model.name))
        )
        torch.testing.assert_close(found, seen[0], atol=2e-4, rtol=0)
        assert (found - start).abs().max() > 0.01

    return check


@pytest.mark.parametrize(
    ("trainer", "kind", "changes", "model"),
    [
        ("rl", "gemma3", {}, {"added_tokens": list("αβγδ")}),
        ("sft", "qwen3_5", {}, {"lora": {}}),
        ("rl", "qwen3_moe", {}, {"lora": {}}),
        ("sft", "llama4_text", {}, {"lora": {}}),
        ("rl", "opt", {"word_embed_proj_dim": 16}, {}),
        ("sft", "llama", {"tie_word_embeddings": True}, {"lora": {"target_modules": ["q_proj", "embed_tokens"]}}),
        ("rl", "llama", {"tie_word_embeddings": True}, {"lora": {"target_modules": ["lm_head"]}}),
        ("sft", "gemma3", {}, {"lora": {"target_modules": ["embed_tokens"]}}),
        ("sft", "t5", {}, {"lora": {"target_modules": ["embed_tokens", "lm_head"]}}),
    ],
)
def test_the_export_is_the_trained_model(exports_what_it_trained, tiny, trainer, kind, changes, model):
    exports_what_it_trained(trainer, model=model | {"name": tiny(kind, **changes), "chat_format": "plain"})


def test_a_nested_config_gives_the_text_models_limits_and_sizes(train, tiny, no_weights):
    with pytest.raises(rlhf.InputError, match="has 128 positions"):
        train("sft", model__name=tiny("gemma3"), train__max_tokens=129)
    size, model = (
        Size.of(describe(tiny("gemma3")).config, Model()),
        AutoModelForCausalLM.from_pretrained(tiny("gemma3")),
    )
    assert (size.layers, size.width, size.vocabulary, size.total) == (2, 32, 323, model.num_parameters())
    assert size.trainable == model.get_decoder().num_parameters()


@pytest.mark.parametrize(
    ("kind", "settings", "prefix"),
    [
        ("t5", {"lora": {}, "frozen_layers": 1}, "decoder.block.1."),
        ("bart", {"lora": {}, "trainable_layers": 1}, "model.decoder.layers.1."),
        ("qwen3_moe", {"lora": {}, "trainable_layers": 1}, "model.layers.1."),
        ("gemma3", {"lora": {}, "trainable_layers": 1}, "model.language_model.layers.1."),
        ("gemma3", {"trainable_layers": 1}, ("model.language_model.layers.1.", "model.language_model.norm.")),
        ("gemma3", {}, "model.language_model."),
    ],
)
def test_only_the_chosen_text_layers_train_and_each_of_their_matmuls(tiny, kind, settings, prefix):
    model, settings = loading.load_language_model(describe(tiny(kind))), Model(**settings)
    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and n.startswith(prefix)]
    tuning.freeze(model, settings, has_new_tokens=False)
    if settings.lora:
        tuning.add_lora(model, settings.lora, settings)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert all(name.startswith(prefix) for name in trained)
    assert linear and all(any(name.startswith(f"{layer}.") for name in trained) for layer in linear)


def test_a_resumed_encoder_decoder_keeps_its_adapters_where_they_are(train, tiny, monkeypatch):
    def elsewhere(model, lora, *_):
        return peft.get_peft_model(model, peft.LoraConfig(lora_alpha=lora.alpha, target_modules=["wi"]))

    options = {"model": {"name": tiny("t5"), "lora": {"export": "adapter"}, "frozen_layers": 1}, **BRIEF}
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "add_lora", elsewhere)
        train("sft", **options)
    before = load_file("run/model/adapter_model.safetensors")
    train("sft", train__resume=True, **options)
    torch.testing.assert_close(load_file("run/model/adapter_model.safetensors"), before)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_balancing_loss_and_its_gradient_are_transformers_own(tiny, checkpointing):
    folder, batch = tiny("qwen3_moe", router_aux_loss_coef=0.5), kit.random_batch(0)
    ours = loading.as_language_model(loading.load_language_model(describe(folder)), Precision("fp32"))
    if checkpointing:
        tuning.use_gradient_checkpointing(ours.model)
    term = with_balancing(language_model_term(ours, batch, coef=0.0), ours.model)
    total, statistics = term.loss(batch)
    (total / term.count).backward()

    theirs, rows = AutoModelForCausalLM.from_pretrained(folder), [torch.tensor(t.ids[:-1]).long() for t in batch]
    ids, mask = (torch.nn.utils.rnn.pad_sequence(part, True) for part in (rows, list(map(torch.ones_like, rows))))
    expected = theirs(input_ids=ids, attention_mask=mask).aux_loss
    (0.5 * expected).backward()
    torch.testing.assert_close(statistics["losses/balancing_loss"] / term.count, expected)
    torch.testing.assert_close(*(model.model.layers[0].mlp.gate.weight.grad for model in (ours.model, theirs)))

    alone = [len(t) * theirs(input_ids=row[None]).aux_loss for t, row in zip(batch, rows, strict=True)]
    apart = sum(term.loss([tokens])[1]["losses/balancing_loss"] for tokens in batch)
    torch.testing.assert_close(apart / term.count, sum(alone) / sum(map(len, batch)))


@pytest.mark.parametrize(("trainer", "asks"), [("rl", True), ("rm", True), ("dpo", True), ("sft", False)])
def test_a_run_balances_experts_if_the_config_asks(train, tiny, trainer, asks):
    last = train(trainer, model__name=tiny("qwen3_moe", output_router_logits=asks), **BRIEF).metrics[-1]
    assert 1.5 < last["losses/balancing_loss"] < 4 if asks else "losses/balancing_loss" not in last


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_end_ids_fall_back_to_the_models_config(tmp_path, kind):
    folder = kit.make_model(tmp_path / "base", kind, eos_token_id=[7, 9])
    Path(folder, "generation_config.json").unlink()
    assert describe(folder).end_ids == (0, 7, 9)


@pytest.mark.parametrize("lora", [None, {"export": "adapter"}])
def test_the_exported_generation_config_lists_every_end_and_keeps_the_rest(recipe, tiny, lora):
    shutil.copytree(tiny(), "base")
    edit("base/generation_config.json", temperature=0.6, do_sample=False, eos_token_id=7)
    job = runner.checked_job("sft", recipe("sft", model={"name": "base", "lora": lora}, **BRIEF))
    job.description.turn_end_ids += (9,)
    runner.run(job)
    exported = GenerationConfig.from_pretrained("run/model")
    assert (exported.eos_token_id, exported.temperature, exported.do_sample) == ([0, 7, 9], 0.6, False)
    assert describe("run").end_ids == (0, 7, 9)


@pytest.mark.parametrize(
    ("kind", "pad"), [("gemma2", None), ("opt", None), ("gemma3", None), ("llama", None), ("gemma2", -1)]
)
def test_a_reward_model_with_no_pad_token_scores_each_text_as_if_alone(tiny, monkeypatch, kind, pad):
    monkeypatch.setattr("reward_models.classifier.by_similar_length", lambda lengths, *_, **__: [range(len(lengths))])
    folder = tiny(kind, labels=1, pad_token_id=pad)
    assert scores(model=folder) == scores_alone(AutoModelForSequenceClassification.from_pretrained(folder))


@pytest.mark.parametrize("labels", [1, 3])
def test_an_adapter_with_a_scoring_head_is_a_reward_model(tiny, recipe, labels):
    base = AutoModelForSequenceClassification.from_pretrained(tiny("llama"), num_labels=labels)
    judge = adapter_on(base, "judge", task_type="SEQ_CLS")
    assert scores(model="judge", label=labels - 1) == scores_alone(judge, labels - 1)
    with pytest.raises(rlhf.InputError, match="is a reward model"):
        InferenceModel("judge", recipe())


def test_an_adapter_without_a_head_or_with_other_names_is_refused(tiny):
    adapter_on(AutoModelForCausalLM.from_pretrained(tiny("llama")), "adapter", task_type="CAUSAL_LM")
    with pytest.raises(rlhf.InputError, match="no scoring head"):
        scores(model="adapter")
    file = "adapter/adapter_model.safetensors"
    save_file({name.replace("layers", "language_model.layers"): w for name, w in load_file(file).items()}, file)
    with pytest.raises(rlhf.InputError, match="does not fit"):
        loading.load_language_model(describe("adapter"))


@pytest.mark.parametrize(("kind", "from_adapter"), [("llama", False), ("gemma3", False), ("llama", True)])
def test_a_reward_model_trains_from_a_base_with_no_room_for_a_pad_token(train, kind, from_adapter):
    name = kit.make_model("base", kind, spare_rows=0, pad_token_id=0)
    file = Path("base/tokenizer.json")
    file.write_text(file.read_text().replace("<|padding|>", "<|spare|>"))
    if from_adapter:
        name = str(train("sft", "sft", model={"name": name, "lora": {"export": "adapter"}}, **BRIEF).run_dir)
    result = train("rm", model__name=name, **BRIEF)
    exported = AutoModelForSequenceClassification.from_pretrained("run/model")
    assert exported.config.get_text_config().pad_token_id == result.tokenizer.pad_token_id >= 320
    assert np.subtract(scores(model="run"), getattr(exported.config, "score_offset", 0)) == scores_alone(exported)


def test_a_family_with_no_classifier_is_refused_before_its_weights_load(train, tiny, no_weights):
    with pytest.raises(rlhf.InputError, match=r"family granite, for which transformers \S+ has no sequence classifier"):
        train("rm", model__name=tiny("granite"))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into an offline Hub cache as the tag `v1`. There is no main branch, so reading that fails."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(folder, name):
        repository, commit = tmp_path / "cache" / f"models--us--{name}", "a" * 40
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "v1").write_text(commit)
        return f"us/{name}"

    return put


def test_revisions_reach_every_file(train, tiny, publish):
    base, judge = publish(tiny(eos_token_id=7), "base"), publish(tiny(labels=1), "judge")
    with pytest.raises(rlhf.InputError, match="not found at revision `v2`"):
        train(model={"name": base, "revision": "v2"})
    model = {"name": base, "revision": "v1", "lora": {"export": "adapter"}}
    result = train(model=model, rewards=[{"model": judge, "revision": "v1"}], **BRIEF)
    settings = peft.PeftConfig.from_pretrained("run/model")
    assert (settings.base_model_name_or_path, settings.revision) == (base, "v1")
    adapter = describe(publish("run/model", "adapter"), revision="v1")
    assert adapter.end_ids == (0, 7)
    torch.testing.assert_close(loading.load_language_model(adapter).state_dict(), result.model.state_dict())


def test_a_revision_of_a_local_folder_draws_a_warning(tiny, caplog):
    assert describe(tiny(), revision="v1").base_revision is None
    assert "`revision: v1` has no effect" in caplog.text


@pytest.mark.parametrize("trainer", ["sft", "dpo", "rm"])
def test_throughput_counts_every_token_and_only_the_experts_in_use(recipe, tiny, trainer):
    job = runner.checked_job(trainer, recipe(trainer, model__name=tiny("qwen3_moe")))
    trainee, batch = runner.load(job), job.train.first(3)
    metrics = job.size.throughput([job.build(trainee).term(batch)], seconds=1, extra_passes=0)
    replies = [reply for example in batch for reply in getattr(example, "replies", [example])]
    tokens, targets = sum(len(reply.ids) for reply in replies), sum(len(reply.targets) for reply in replies)
    blocks = sum(p.numel() / (2 if "experts" in n else 1) for n, p in trainee.model.model.layers.named_parameters())
    head = 0 if trainer == "rm" else 323 * 32
    assert metrics["throughput/tokens_per_second"] == tokens
    assert metrics["throughput/tflops"] * 1e12 == pytest.approx(6 * (blocks * tokens + head * targets))
