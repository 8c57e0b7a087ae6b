"""SFT, the reward model, DPO and distillation, and the chain from SFT to a verdict."""

import io
import json
from pathlib import Path

import kit
import pytest
import torch
import transformers
from pytest import approx
from scipy.stats import kendalltau
from torch.nn import functional as F

import rlhf
from rlhf.algorithms.supervised.reward_modeling import evaluation_of
from rlhf.jobs import run as runner
from rlhf.types import Ranking


@pytest.fixture
def against_plain(recipe):
    """Checks a trainer's loss and gradient against `plain_loss(model, batch)` on an unpacked transformers model."""

    def check(trainer, plain_loss, **overrides):
        job = runner.checked_job(trainer, recipe(trainer, model__chat_format="plain", **overrides))
        algorithm = job.build(trainee := runner.load(job))
        plain = type(trainee.model).from_pretrained(job.config.model.name).eval()
        for ours, theirs in zip(trainee.model.parameters(), plain.parameters(), strict=True):
            theirs.data.copy_(ours.data.add_(0.02 * torch.randn_like(ours)))
        term = algorithm.term(algorithm.train.first(5))
        found, expected = term.loss(term.examples)[0] / term.count, plain_loss(plain, term.examples)
        (found + expected).backward()
        assert found.item() == approx(expected.item(), rel=1e-4)
        torch.testing.assert_close(
            [p.grad for p in trainee.model.parameters()], [p.grad for p in plain.parameters()], atol=2e-5, rtol=1e-3
        )

    return check


def logits_and_targets(model, batch):
    return torch.cat([kit.plain_logits(model, t)[:, :320] for t in batch]), torch.cat(
        [torch.tensor(t.ids[t.targets]).long() for t in batch]
    )


@pytest.mark.parametrize("kind", ["gpt_neox", "t5"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_sft_is_cross_entropy_on_the_replies(against_plain, tiny, kind, smoothing):
    def loss(model, batch):
        logits, targets = logits_and_targets(model, batch)
        assert set(kit.make_tokenizer().decode(targets).replace(kit.EOS, "").split()) == {"good"}
        return F.cross_entropy(logits, targets, label_smoothing=smoothing)

    against_plain("sft", loss, model__name=tiny(kind), sft__label_smoothing=smoothing)


def test_dpo_is_the_papers_loss(against_plain, tiny):
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny()).eval()

    def loss(model, batch):
        def log_ratio(tokens):
            theirs, ours = (
                F.cross_entropy(*logits_and_targets(m, [tokens]), reduction="sum") for m in (reference, model)
            )
            return theirs - ours

        return -F.logsigmoid(
            0.3 * torch.stack([log_ratio(pair.replies[0]) - log_ratio(pair.replies[1]) for pair in batch])
        ).mean()

    against_plain("dpo", loss, dpo__beta=0.3)


def test_distillation_mixes_its_three_losses(against_plain, tiny):
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tiny(seed=1)).eval()

    def loss(model, batch):
        (ours, targets), (theirs, _) = logits_and_targets(model, batch), logits_and_targets(teacher, batch)
        kl = ((theirs / 2).softmax(-1) * ((theirs / 2).log_softmax(-1) - (ours / 2).log_softmax(-1))).sum(-1).mean()
        mse = F.mse_loss(ours - ours.mean(-1, True), theirs - theirs.mean(-1, True))
        return 0.2 * F.cross_entropy(ours, targets) + 0.7 * 4 * kl + 0.1 * mse

    against_plain("distill", loss, distill={"alpha_lm": 0.2, "alpha_kld": 0.7, "alpha_mse": 0.1, "temperature": 2})


def test_a_teacher_with_another_vocabulary_is_refused(train, tiny, no_weights):
    with pytest.raises(rlhf.InputError, match="different vocabularies"):
        train("distill", distill__teacher=tiny(tokens=300))


@pytest.mark.parametrize(
    ("trainer", "kind", "model", "metric"),
    [
        ("sft", "llama", {"lora": {}}, "eval/loss"),
        ("sft", "bart", {}, "eval/loss"),
        ("rm", "gpt2", {"lora": {}}, "eval/loss"),
        ("dpo", "gpt_neox", {}, "eval/loss"),
        ("distill", "gpt_neox", {}, "eval/teacher_kl"),
    ],
)
def test_each_trainer_learns(train, tiny, trainer, kind, model, metric):
    result = train(
        trainer,
        model=model | {"name": tiny(kind)},
        train__epochs=2,
        distill__alpha_lm=0,
        optimizer__lr=0.005,
        memory__gradient_checkpointing=True,
    )
    assert result.metrics[-1][metric] < 0.8 * result.metrics[0][metric]
    assert all(
        result.metrics[-1][f"throughput/{name}"] > 0 for name in ("samples_per_second", "tokens_per_second", "tflops")
    )


def test_accuracy_and_tau_beside_the_length_baseline():
    scores = [torch.tensor([3.0, 1.0, 2.0, 0.0]), torch.tensor([0.0, 1.0])]
    metrics = evaluation_of([Ranking([], [4, 3, 2, 1]), Ranking([], [5, 5])], scores).metrics
    taus = [kendalltau(row, range(len(row), 0, -1)).statistic for row in scores]
    assert [metrics["eval/accuracy"], metrics["eval/kendall_tau"], metrics["eval/longer_accuracy"]] == approx(
        [5 / 7, sum(taus) / 2, 6.5 / 7]
    )


def test_an_encoder_can_be_a_reward_model(train):
    config = transformers.BertConfig(
        vocab_size=320, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    kit.make_tokenizer().save_pretrained("bert")
    assert train("rm", "rm", model__name="bert", train__epochs=3, optimizer__lr=0.003).metrics[-1]["eval/accuracy"] == 1
    assert "reward/parts/rm" in train(rewards=[{"model": "rm/model"}]).metrics[-1]


def test_the_chain_from_sft_to_a_verdict(train, cli, monkeypatch):
    sft = train("sft", "sft", train__epochs=2, optimizer__lr=0.003)
    assert sft.metrics[-1]["eval/loss"] < sft.metrics[0]["eval/loss"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("sft/model")
    opening = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    assert opening == f"<|prompter|>Hi{kit.EOS}<|assistant|>"

    pairs = [
        {"prompt": prompt, "chosen": " good good", "rejected": bad} for prompt in kit.PROMPTS for bad in kit.PROMPTS[:2]
    ]
    data = [{"path": kit.write_lines(Path("pairs.jsonl"), pairs), "val_split": 0.2}]
    assert train("rm", "rm", model__name="sft/model", datasets=data).metrics[-1]["eval/accuracy"] > 0.9
    scorer, tokenizer = (
        auto.from_pretrained("rm/model")
        for auto in (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer)
    )

    def direct(prompt, reply):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"][:, -64:]
        return scorer(ids).logits.item() + getattr(scorer.config, "score_offset", 0)

    both = torch.tensor([direct(pair["prompt"], pair[side]) for pair in pairs for side in ("chosen", "rejected")])
    assert abs(both.mean()) < 0.1 * both.std()

    train(
        output="ppo",
        model__name="sft/model",
        rewards=[{"model": "rm/model"}],
        rl={"iterations": 10, "rollouts": 32},
        train__batch_size=16,
        datasets__0__val_split=0.5,
    )
    shown = kit.read_lines("ppo/samples.jsonl")[-1]
    assert shown["reward"] == approx(direct(shown["prompt"], shown["output"]), abs=1e-3)
    judge = json.dumps({"function": "reward_models.rules:regex", "args": {"pattern": "never"}})
    printed = cli("compare", "sft", "ppo", "--judge", judge, "--output", "verdict.json")
    verdict = json.loads(Path("verdict.json").read_text())
    assert verdict["win_rates"]["reward"]["low"] > 0.5 and verdict["kl"] > 0
    assert "B is better" in printed and "may be exploiting the reward" in printed
    assert (
        "no clear difference" in (same := cli("compare", "ppo", "ppo", "--samples", 8)) and "KL(B || A): 0.00" in same
    )

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\n/new\nHi\n"))
    inputs = tokenizer(opening, return_tensors="pt")
    greedy = transformers.AutoModelForCausalLM.from_pretrained("ppo/model").generate(**inputs, max_new_tokens=8)
    reply = tokenizer.decode(greedy[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert cli("chat", "ppo", "--sampling.max_new_tokens", 8, "--sampling.top_k", 1) == f"{reply}\n" * 2
