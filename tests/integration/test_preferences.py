"""The values of `dpo.loss`, and KTO's unpaired records."""

import json
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn import functional as F

import rlhf
from rlhf.algorithms.supervised.kto import partners
from rlhf.config.schema import Dataset
from rlhf.data.parsing.records import Tally, read_records
from rlhf.errors import InputError
from rlhf.jobs import run as runner
from rlhf.types import Tokens

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def logprob(model, tokens):
    targets = torch.tensor(tokens.ids[tokens.targets]).long()
    return -F.cross_entropy(kit.plain_logits(model, tokens)[:, :320], targets, reduction="sum")


def mean_logprob(model, tokens):
    return logprob(model, tokens) / len(tokens.targets)


def ipo(model, reference, batch):
    ratios = torch.stack(
        [torch.stack([mean_logprob(model, t) - mean_logprob(reference, t) for t in pair.replies]) for pair in batch]
    )
    return (ratios[:, 0] - ratios[:, 1] - 1 / 0.6).square().mean()


def simpo(model, reference, batch):
    margins = torch.stack([mean_logprob(model, p.replies[0]) - mean_logprob(model, p.replies[1]) for p in batch])
    return -F.logsigmoid(0.3 * margins - 0.5).mean()


def orpo(model, reference, batch):
    odds = torch.stack([torch.stack([mean_logprob(model, t).exp() for t in pair.replies]) for pair in batch]).logit()
    texts = [Tokens(ids := pair.replies[0].ids, np.arange(1, len(ids))) for pair in batch]
    nll = -sum(logprob(model, text) for text in texts) / sum(len(text.targets) for text in texts)
    return nll - 0.3 * F.logsigmoid(odds[:, 0] - odds[:, 1]).mean()


def kto(model, reference, batch):
    def ratios(sequences):
        return torch.stack([logprob(model, tokens) - logprob(reference, tokens) for tokens in sequences])

    kl = ratios([each.mismatched.replies[0] for each in batch]).mean().detach()
    assert kl > 0.1
    rewards, good = ratios([each.replies[0] for each in batch]), torch.tensor([each.is_desirable for each in batch])
    return (1 - torch.where(good, 0.3 * (rewards - kl), 0.3 * (kl - rewards)).sigmoid()).mean()


@pytest.mark.parametrize("plain_loss", [ipo, simpo, orpo, kto])
def test_each_loss_and_its_gradient_are_the_papers(recipe, tiny, plain_loss):
    config = recipe("dpo", model__chat_format="plain", dpo={"loss": plain_loss.__name__, "beta": 0.3})
    job = runner.checked_job("dpo", config)
    loop = runner.assemble(job, trainee := runner.load(job))
    plain, reference, batch = kit.plain(tiny()), kit.plain(tiny()).requires_grad_(False), loop.algorithm.train.first(6)
    # A step towards all the replies makes KTO's KL positive.
    sum(logprob(plain, tokens) for each in batch for tokens in each.replies).backward()
    for ours, theirs in zip(trainee.model.parameters(), plain.parameters(), strict=True):
        ours.data.copy_(theirs.data.add_(1e-3 * theirs.grad.sign()))
        theirs.grad = None
    term = loop.algorithm.term_for_step(batch, loop.inference_model)
    found = sum(term.loss(part)[0] for part in (batch[:1], batch[1:])) / term.count
    (found + (expected := plain_loss(plain, reference, batch))).backward()
    assert found.item() == approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(
        [p.grad.to_dense() for p in trainee.model.parameters()],
        [p.grad for p in plain.parameters()],
        atol=5e-5,
        rtol=1e-3,
    )


@pytest.mark.long
@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "simpo", "orpo", "kto"])
def test_each_loss_is_trls_on_a_fixed_batch(train, tiny, tmp_path, loss):
    ours = theirs = kit.PAIRS[:6]
    if loss == "kto":  # four good replies and two bad ones, in an order that gives TRL our mismatched replies
        sides = [" the story", " the story z", " the story was", " the story", " the z", " the story"]
        ours = [{"prompt": p, "completion": c, "label": "z" not in c} for p, c in zip(kit.PROMPTS, sides, strict=False)]
        order = [0]
        while len(order) < len(ours):
            order.insert(0, partners(len(ours))[order[0]])
        theirs = [ours[index] for index in order]
    beta, lr, steps, model = 0.3, 0.002, 6, tiny(spare_rows=0)  # TRL's softmax would count rows that have no token
    script, data = kit.ROOT / "tests/trl_preference_losses.py", kit.write_lines(tmp_path / "theirs.jsonl", theirs)
    kit.run([kit.ROOT / ".venv-trl/bin/python", script, model, data, loss, beta, lr, steps], cwd=tmp_path)
    result = train(
        "dpo",
        datasets=[{"path": kit.write_lines(tmp_path / "ours.jsonl", ours), "use": "train"}],
        model={"name": model, "chat_format": "raw", "precision": "fp32"},
        dpo={"loss": loss, "beta": beta},
        train={"batch_size": 6, "epochs": steps, "max_tokens": 128},
        optimizer={"name": "sgd", "lr": lr, "max_grad_norm": None, "weight_decay": 0},
    )
    expected = json.loads(Path("losses.json").read_text())
    assert expected[-1] < expected[0] - 0.005
    assert [row["train/loss"] for row in result.metrics if row["step"]] == approx(expected, abs=1e-5)
    assert loss != "kto" or any(row.get("train/kl", 0) > 0.01 for row in result.metrics)


@pytest.mark.parametrize(("loss", "passes"), [("simpo", False), ("orpo", False), ("ipo", True)])
def test_only_a_loss_with_a_reference_runs_the_model_before_training(recipe, monkeypatch, loss, passes):
    job, calls = runner.checked_job("dpo", recipe("dpo", dpo__loss=loss)), []
    monkeypatch.setattr(
        "rlhf.algorithms.supervised.dpo.reply_logprobs", lambda _, b: calls.append(b) or [[0, 0]] * len(b)
    )
    job.build(runner.load(job))
    assert bool(calls) == passes


def read(*rows, **options):
    tally = Tally("rows")
    return list(read_records(Dataset(path="rows", **options), "kto", tally, rows)), tally


@pytest.mark.parametrize(
    ("up", "down"),
    [
        (True, False),
        (1, 0),
        (1.0, -1),
        ("TRUE", "False"),
        ("+1", "-1"),
        (" Yes", "no "),
        ("👍🏽", "👎️"),
        ("thumbs_up", "Thumbs-Down"),
        (":thumbsup:", "down"),
        ("good", "bad"),
        ("liked", "dislike"),
        ("1", "0.0"),
    ],
)
def test_labels_are_read_as_people_write_them(up, down):
    records, tally = read(
        *({"prompt": "Hi", "completion": "Hello", "label": each} for each in (up, down, None, "", "NaN"))
    )
    assert [record.labels for record in records] == [[True], [False]]
    assert tally.dropped == {"no label": 3}


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": [USER], "completion": [REPLY], "label": False}, {}),
        ({"messages": [USER, REPLY], "label": False}, {}),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}], "kto_tag": False},
            {},
        ),
        ({"instruction": "Hi", "input": "", "output": "Hello", "kto_tag": "false"}, {}),
        ({"question": "Hi", "response": "Hello", "Vote": "down"}, {"columns": {"label": "vote"}}),
    ],
)
def test_each_unpaired_layout_gives_the_same_record(row, options):
    (record,), _ = read(row, **options)
    assert (record.answered(record.replies[0]).messages, record.labels) == ([USER, REPLY], [False])


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([{"label": 1}, {"label": 4}], "neither a thumbs up"),
        ([{"label": 0}, {"label": -1}], "both 0 and -1"),
        ([{"rating": True}], "columns: {label"),
    ],
)
def test_a_label_that_is_unclear_is_refused(labels, words):
    with pytest.raises(InputError, match=words):
        read(*({"prompt": "Hi", "completion": "Hello"} | label for label in labels))


def test_only_the_last_reply_is_labelled_and_rare_labels_weigh_as_much_as_common_ones(recipe):
    rows = [
        {"messages": [{"role": "user", "content": prompt}, REPLY, USER, {"role": "assistant", "content": "the"}]}
        | {"label": index % 8 == 0}
        for index, prompt in enumerate(kit.PROMPTS[:32])
    ]
    config = recipe("dpo", dpo__loss="kto", datasets=[{"path": kit.write_lines("x.jsonl", rows), "use": "train"}])
    job = runner.checked_job("dpo", config)
    algorithm = job.build(runner.load(job))
    assert algorithm.weights == approx({True: 4, False: 4 / 7})
    assert {job.chat.decode(t.ids[t.targets].tolist()) for each in algorithm.train for t in each.replies} == {"the"}


def test_a_run_cannot_resume_with_another_loss(train):
    train("dpo", dpo__loss="ipo", train__max_steps=1)
    with pytest.raises(InputError, match=r"`dpo\.loss` was 'ipo'"):
        train("dpo", train__max_steps=2, train__resume=True)


@pytest.mark.long
def test_kto_on_a_classifiers_thumbs_raises_the_judged_score(cli):
    base = ["--configs", "reviews", "--model.name", "EleutherAI/pythia-70m"]
    cli("generate", "EleutherAI/pythia-70m", *base, "--samples", 2, "--output", "samples.jsonl")
    rows = [row | {"label": row["reward"] > 0.5} for row in kit.read_lines("samples.jsonl")]
    rlhf.train("reviews_kto", trainer="dpo", overrides={"output_dir": "kto"}, prompts=rows)
    cli("compare", "EleutherAI/pythia-70m", "kto", *base, "--output", "comparison.json")
    assert json.loads(Path("comparison.json").read_text())["win_rates"]["reward"]["low"] > 0.5
