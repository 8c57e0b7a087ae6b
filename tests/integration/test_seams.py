"""Each extension is one new file and no other edit. The backends' and the families' tests are with their own."""

from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from pytest import approx

from reward_models.contract import Sample, Score
from rlhf.algorithms.rl.advantages import from_group_mean
from rlhf.config.schema import RL
from rlhf.errors import InputError, RunError
from rlhf.jobs import run as runner
from rlhf.rollout.episode import Episode
from rlhf.rollout.transcript import Transcript

METHOD = """
import numpy as np

def above_the_median(episodes, settings):
    totals = np.reshape([episode.rewards.sum() for episode in episodes], (-1, settings.group_size))
    return (totals - np.median(totals, 1, keepdims=True)).flatten()

def reinforce(inputs, settings):
    return -inputs.advantages * inputs.logprobs, {"surprise": -inputs.logprobs}

def textbook(inputs, settings):
    ratio = (inputs.logprobs - inputs.old_logprobs).exp()
    return -(ratio * inputs.advantages).minimum(ratio.clamp(0.8, 1.2) * inputs.advantages)

def summed(inputs, settings):
    return inputs.logprobs.sum()

def one_statistic(inputs, settings):
    return inputs.logprobs, {"mean": inputs.logprobs.mean()}

def faulty(given, settings):
    return 1 / 0

def too_few(episodes, settings):
    return [1.0]

def no_settings(episodes):
    pass
"""

SAMPLER = """
import torch, transformers
from rlhf.rollout.draws import draw, noise_size, truncate_
from rlhf.rollout.sampling import Response, Sampler

class Served(Sampler):
    '''Has its own copy of the weights, in plain transformers, and gives back no hidden states.'''

    def load_weights(self, model, version):
        self.copy = transformers.AutoModelForCausalLM.from_pretrained(model.model.name_or_path).eval()
        self.copy.load_state_dict(model.model.state_dict())
        self.version = version
        print("version", version)

    @torch.no_grad()
    def generate(self, prompts, generators, poll):
        responses = [Response(ids, random, version=self.version) for ids, random in zip(prompts, generators)]
        for r in responses:
            while not r.ending:
                logits = self.copy(torch.tensor([[*r.prompt, *r.ids]])).logits[:, -1]
                chances = self.distribution.probabilities_(logits, torch.tensor([len(r.ids)]))
                if self.settings.truncates:
                    truncate_(chances, self.settings.top_k, self.settings.top_p)
                noise = r.generator.standard_exponential((1, noise_size(chances.shape[1])))
                r.ids.append(int(draw(chances, torch.tensor(noise).float())))
                r.logprobs.append(float(chances[0, r.ids[-1]].log()))
                r.ending = self.stops.ending(r.prompt, r.ids)
            r.text = self.stops.text(r.prompt, r.ids, r.ending)
        return responses
"""

ENGINE = """
from rlhf.training.engines.pytorch import TorchEngine

class Standstill(TorchEngine):
    def describe(self):
        return "an engine that discards its gradients"

    def _update(self):
        self.optimizer.zero_grad()
        return 0.0
"""


@pytest.fixture(autouse=True)
def _own_files(_own_folder_and_log):
    for name, text in {"method": METHOD, "sampler": SAMPLER, "engine": ENGINE}.items():
        Path(f"my_{name}.py").write_text(text)


def test_a_new_method_learns(train):
    method = {"algorithm": "grpo", "advantage": "my_method.py:above_the_median", "loss": "my_method.py:reinforce"}
    result = train(rl=method | {"iterations": 16, "rollouts": 32}, train__batch_size=16, optimizer__lr=3e-3)
    assert result.metrics[-1]["reward/mean"] > result.metrics[0]["reward/mean"] + 1
    assert result.metrics[-1]["policy/surprise"] > 0


def test_a_users_loss_gives_the_update_of_the_same_loss_built_in(train):
    sgd = {"name": "sgd", "lr": 0.05}
    train(output="a", optimizer=sgd), train(output="b", optimizer=sgd, rl__loss="my_method.py:textbook")
    assert kit.largest_gap("a", "b") < 1e-6


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"advantage": "my_method.py:no_settings"}, InputError, r"must take \(episodes, settings\)"),
        ({"loss": "my_method.py:reinforse"}, InputError, "Did you mean `reinforce`"),
        ({"advantage": "my_method.py:too_few"}, RunError, "must give each episode a finite number"),
        ({"loss": "my_method.py:summed"}, RunError, "one number for each token"),
        ({"loss": "my_method.py:one_statistic"}, RunError, "statistics must be a dict of tensors, each with one"),
        ({"loss": "my_method.py:faulty"}, RunError, r"faulty` raised ZeroDivisionError.*my_method.py, line"),
        ({"advantage": "my_method.py:faulty"}, RunError, r"raised ZeroDivisionError.*kept at iteration 0"),
    ],
)
def test_a_wrong_method_is_refused(train, settings, error, message):
    with pytest.raises(error, match=message):
        train(rl=settings)


@pytest.mark.parametrize("sampling", [{}, {"top_p": 0.7}])
def test_another_sampler_gives_the_same_run(train, capsys, sampling):
    options = {"optimizer": {"name": "sgd", "lr": 0.05}, "rl": {"kl_coef": 0 if sampling else 0.05, "watch_kl": True}}
    local = train(output="a", sampling=sampling, **options)
    served = train(output="b", sampling=sampling | {"sampler": "my_sampler.py:Served"}, **options)
    assert kit.largest_gap("a", "b") < 1e-5
    assert served.metrics[-1]["policy/kl"] == approx(local.metrics[-1]["policy/kl"], abs=1e-3)
    assert [line[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("version")] == list("0012")


def test_another_engine_takes_the_steps(train, caplog):
    train(output="a", train__engine="my_engine.py:Standstill"), train(output="b", optimizer__lr=0)
    assert kit.largest_gap("a", "b") == 0 and "an engine that discards" in caplog.text


def rewriting_agent(sampler, _, prompts, generators, poll):
    """Its second turn extends the first. After a long prompt, the third starts afresh, as from a summary."""
    transcripts = []
    for prompt, random in zip(prompts, generators, strict=True):
        turns, context = [], prompt.ids
        for number in range(3):
            turns += sampler.generate([context], random.spawn(1), poll)
            context = [9, *turns[-1].ids[:2]] if number and len(prompt) > 8 else [*context, *turns[-1].ids, 7, 8]
        ids = [token for turn in turns for token in turn.ids]
        transcripts.append(Transcript(turns, Sample(prompt, "".join(turn.text for turn in turns), ids, True)))
    return transcripts, 0.0


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "gspo"])
def test_an_episode_with_a_rewritten_history_trains_each_chosen_token_once(recipe, monkeypatch, algorithm):
    monkeypatch.setattr("rlhf.rollout.collector.roll_out", rewriting_agent)
    settings = {"algorithm": algorithm, "rollouts": 16, "value_coef": 0, "average": "token"}
    job = runner.checked_job("rl", recipe(rl=settings, train__batch_size=16, memory__micro_batch_tokens=40))
    Path("run").mkdir()
    loop = runner.assemble(job, runner.load(job))
    (term,), _ = kit.first_step(loop)
    episodes = list({id(episode): episode for episode in kit.episodes_of(term)}.values())
    assert len(episodes) == 16 and {len(episode.segments) for episode in episodes} == {1, 2}
    assert {episode.dataset for episode in episodes} == {"rl"}
    assert len(term.examples) == (16 if algorithm == "gspo" else sum(len(episode.segments) for episode in episodes))

    for sequence in term.examples:
        term.loss([sequence])[0].backward()
    model = loop.algorithm.model.language_model.model
    plain = kit.plain(model.name_or_path)
    for episode in episodes:
        assert episode.tokens.ids[episode.tokens.targets].tolist() == episode.sample.output_ids
        logprobs = kit.plain_logprobs(plain, episode.segments)
        assert episode.logprobs == approx(logprobs.tolist(), abs=1e-4)
        (-logprobs @ torch.tensor(episode.advantages).float()).backward()
    found, right = (each.get_output_embeddings().weight.grad for each in (model, plain))
    torch.testing.assert_close(found, right, atol=1e-3, rtol=1e-3)
    assert right.abs().max() > 1


def test_groups_are_found_by_their_number_in_any_order_and_size():
    totals = {0: [1.0, 3.0], 1: [10.0, 20.0, 60.0]}
    mixed = [(1, 10.0), (0, 1.0), (1, 20.0), (1, 60.0), (0, 3.0)]
    score = Score(np.zeros(1), {})
    episodes = [Episode([], group, None, score, *np.zeros((5, 1)), rewards=np.array([x])) for group, x in mixed]
    assert from_group_mean(episodes, RL()).tolist() == [x - np.mean(totals[group]) for group, x in mixed]
