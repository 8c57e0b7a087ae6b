"""The RL methods, each against a few lines of its paper's maths on plain transformers, and against TRL."""

from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from torch.nn.utils.rnn import pad_sequence

from rlhf.config import load_config
from rlhf.jobs import run as runner
from rlhf.jobs.job import Given

NEW = ["dapo", "dr_grpo", "gspo", "cispo", "reinforce_pp"]
LENGTH = 8
GRPO = {"algorithm": "grpo", "kl_coef": 0}
METHODS = {
    "dapo": {"algorithm": "dapo", "mask_truncated": True},
    "dr_grpo": {"algorithm": "dr_grpo"},
    "gspo": {"algorithm": "gspo", "clip_range": 0.05, "clip_range_high": 0.1},
    "cispo": {"algorithm": "cispo", "clip_range_high": 0.3},
    "kl in the loss": GRPO | {"kl_in": "loss", "kl_coef": 0.4, "average": "sequence"},
    "entropy": GRPO | {"entropy_coef": 0.3, "average": "sequence", "mask_truncated": True},
}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return kit.make_model(tmp_path_factory.mktemp("model"), "llama", spare_rows=0, eos_token_id=[*range(0, 320, 8)])


@pytest.fixture
def ready(recipe, talker):
    """Gives the loop of a run whose responses end at all lengths, and its first step."""

    def build(rl, given=None, drift=0.0, **overrides):
        rl = {"rollouts": 16, "epochs": 1} | rl
        options = {"train__batch_size": rl["rollouts"], "sampling__temperature": 0.8, "overwrite": True} | overrides
        job = runner.checked_job("rl", recipe(model__name=talker, rl=rl, **options), given)
        Path("run").mkdir(exist_ok=True)
        loop = runner.assemble(job, runner.load(job))
        shake(loop.algorithm.model, drift)  # away from the reference
        (term,), loop.metrics = kit.first_step(loop)
        shake(loop.algorithm.model, drift)  # and from the sampler's weights, so that the clips come into play
        return loop, term

    return build


@torch.no_grad()
def shake(model, size):
    for parameter in model.parameters():
        parameter.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)) * size)


def ours(loop, term):
    """In two micro-batches, as an engine would."""
    total = sum(term.loss(part)[0] for part in (term.examples[:5], term.examples[5:])) / term.count
    total.backward()
    named = loop.algorithm.model.language_model.model.named_parameters()
    return total.item(), {name: parameter.grad.to_dense() for name, parameter in named}


def plain_copy(loop):
    model = loop.algorithm.model.language_model.model
    start, now = (transformers.AutoModelForCausalLM.from_pretrained(model.name_or_path).eval() for _ in range(2))
    now.load_state_dict(model.state_dict())
    return start, now


def read(model, episode):
    logprobs = (kit.plain_logits(model, episode.tokens) / 0.8).log_softmax(-1)
    chosen = episode.tokens.ids[episode.tokens.targets]
    return logprobs[range(len(chosen)), chosen], -(logprobs.exp() * logprobs).sum(-1)


@pytest.mark.parametrize("method", METHODS)
def test_the_loss_and_its_gradient_are_the_papers(ready, method):
    loop, term = ready(METHODS[method], drift=0.02)
    (start, model), losses, entropies, batch = plain_copy(loop), [], [], kit.episodes_of(term)
    for episode in batch:
        (logprobs, entropy), gain = read(model, episode), episode.advantages[0]
        ratio = (logprobs - torch.tensor(episode.logprobs).float()).exp()
        low, high = {"dapo": (0.8, 1.28), "gspo": (0.95, 1.1)}.get(method, (0.8, 1.2))
        ratio = ratio.prod() ** (1 / len(ratio)) * torch.ones_like(ratio) if method == "gspo" else ratio
        loss = -torch.min(ratio * gain, ratio.clamp(low, high) * gain)
        if method == "cispo":
            loss = -ratio.clamp(max=1.3).detach() * gain * logprobs
        if method == "kl in the loss":
            other = (read(start, episode)[0].detach() - logprobs).exp()
            loss = loss + 0.4 * ratio * (other - other.log() - 1)
        if episode.sample.finished or method not in ("dapo", "entropy"):
            losses, entropies = [*losses, loss], [*entropies, entropy]
    total = {
        "dapo": torch.cat(losses).mean(),
        "cispo": torch.cat(losses).mean(),
        "dr_grpo": torch.cat(losses).sum() / (16 * LENGTH),
    }
    total = (
        total.get(method, sum(loss.mean() for loss in losses) / 16)
        - 0.3 * (method == "entropy") * torch.cat(entropies).mean()
    )
    total.backward()
    found, gradients = ours(loop, term)
    assert 0 < sum(episode.sample.finished for episode in batch) < 16
    assert term.loss(term.examples)[1]["policy/clipfrac"] > 0
    assert found == approx(total.item(), abs=1e-5)
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()}, atol=2e-5, rtol=0)


@pytest.mark.long
def test_the_losses_and_gradients_are_trls(ready):
    theirs = {
        "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
        "dr_grpo": {"loss_type": "dr_grpo"},
        "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "epsilon_high": 0.1},
        "cispo": {"loss_type": "cispo", "epsilon_high": 1.3},
        "kl in the loss": {"loss_type": "grpo", "beta": 0.4},
        "entropy": {"loss_type": "grpo", "entropy_coef": 0.3},
    }
    cases, found = {}, {}
    for method, settings in theirs.items():
        loop, term = ready(METHODS[method], drift=0.02)
        (start, model), batch, masks = plain_copy(loop), kit.episodes_of(term), loop.config.rl.mask_truncated

        def padded(rows, side="right"):
            return pad_sequence([torch.as_tensor(np.array(row)) for row in rows], True, padding_side=side)

        inputs = {
            "prompt_ids": padded([e.sample.prompt.ids for e in batch], "left"),
            "prompt_mask": padded([[1] * len(e.sample.prompt) for e in batch], "left"),
            "completion_ids": padded([e.sample.output_ids for e in batch]),
            "completion_mask": padded([[int(e.sample.finished or not masks)] * len(e.logprobs) for e in batch]),
            "old_per_token_logps": padded([e.logprobs for e in batch]).float(),
            "ref_per_token_logps": padded([read(start, e)[0].tolist() for e in batch]).float(),
            "advantages": torch.tensor([e.advantages[0] for e in batch]).float(),
        }
        cases[method] = (settings | {"temperature": 0.8, "max_completion_length": LENGTH}, inputs)
        found[method] = ours(loop, term)
    model.save_pretrained("policy")
    loop.algorithm.collector.chat.tokenizer.save_pretrained("policy")
    torch.save(cases, "cases.pt")
    kit.run([kit.ROOT / ".venv-trl/bin/python", kit.ROOT / "tests/trl_grpo_losses.py", "policy", "cases.pt"], cwd=".")
    torch.testing.assert_close(found, torch.load("trl.pt"), atol=2e-5, rtol=0)


def test_dr_grpos_advantage_is_the_distance_from_the_groups_mean(ready):
    batch = kit.episodes_of(ready({"algorithm": "dr_grpo"})[1])
    scores = np.reshape([episode.score.total for episode in batch], (4, 4))
    assert [episode.advantages[0] for episode in batch] == approx((scores - scores.mean(1, keepdims=True)).flatten())


def test_reinforce_pps_advantage_is_the_whitened_return(ready):
    batch = kit.episodes_of(ready({"algorithm": "reinforce_pp", "kl_coef": 0.5}, drift=0.02)[1])
    returns = np.concatenate([e.score.total - 0.5 * e.kl[::-1].cumsum()[::-1] for e in batch])
    assert np.concatenate([e.advantages for e in batch]) == approx((returns - returns.mean()) / returns.std(), abs=1e-6)
    assert len({tuple(episode.sample.prompt.ids) for episode in batch}) == 16


@pytest.mark.parametrize("sampling", [{}, {"top_p": 0.6}])
def test_a_kl_in_the_loss_is_not_in_the_advantage_too(ready, sampling):
    flat = {"rewards": [{"function": "one"}], "given": Given(functions={"one": lambda outputs: [1] * len(outputs)})}
    loop, term = ready(METHODS["kl in the loss"], drift=0.02, sampling=sampling, **flat)
    for episode in kit.episodes_of(term)[:3]:
        assert not episode.advantages.any()
        assert episode.reference_logprobs == approx(read(plain_copy(loop)[0], episode)[0].tolist(), abs=1e-4)


def test_groups_that_score_alike_are_replaced_from_fresh_prompts(ready):
    def sparse(prompts, output_ids):
        return [ids[0] * (len(prompt) % 2) for prompt, ids in zip(prompts, output_ids, strict=True)]

    options = {"rewards": [{"function": "sparse"}], "given": Given(functions={"sparse": sparse})}
    (plain, _), (loop, term) = (ready(GRPO | {"resample": times}, **options) for times in (0, 20))
    metrics = loop.metrics
    assert np.ptp(np.reshape([episode.score.total for episode in kit.episodes_of(term)], (4, 4)), axis=1).all()
    assert metrics["rollout/sampled"] == 4 * loop.algorithm.state.prompts_drawn > 16
    for key in ("rollout/uniform_groups", "rollout_scores/mean"):  # of the first draw, which no selection has biased
        assert metrics[key] == plain.metrics[key] > 0


def test_without_a_kl_there_is_no_reference(train, monkeypatch):
    watched = train(output="a", rl={"kl_coef": 0, "watch_kl": True})
    monkeypatch.setattr("rlhf.jobs.trainee.Trainee.frozen_copy", lambda *_: pytest.fail("a reference was made"))
    result = train(output="b", rl__kl_coef=0)
    assert watched.metrics[-1]["policy/kl"] != 0 and not {"policy/kl", "eval/kl"} & result.metrics[-1].keys()
    assert kit.largest_gap("a", "b") == 0


@pytest.mark.parametrize("algorithm", NEW)
def test_each_method_resumes_exactly(train, algorithm):
    rl = {"algorithm": algorithm, "mask_truncated": False}
    options = {"rewards": [{"function": "reward_models.rules:regex", "args": {"pattern": "e"}}]}
    train(output="whole", rl=rl, **options), train(rl=rl | {"iterations": 1}, **options)
    train(rl=rl, train__resume=True, **options)
    assert kit.largest_gap("whole", "run") == 0 and kit.untimed("whole")[-1]["grad_norm"] > 0


def test_a_users_key_outranks_the_algorithms_default():
    settings = load_config([{"rl": {"algorithm": "dapo", "kl_coef": 0.1}}]).rl
    assert (settings.kl_coef, settings.clip_range_high, settings.mask_truncated) == (0.1, 0.28, False)


def test_cut_responses_and_saturated_scores_are_counted(train, caplog):
    masked = {"algorithm": "dapo", "mask_truncated": True, "clip_reward": 1e-3, "iterations": 1}
    result = train(rl=masked, sampling__stop=["y"])
    assert result.metrics[-1]["rollout/cut"] > 0.5 and result.metrics[-1]["rollout/saturated"] > 0.5
    assert "`rl.mask_truncated` keeps those from being trained on" in caplog.text
