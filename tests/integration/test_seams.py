"""Each extension is one new file and no other edit. The backends' and the families' tests are with their own."""

from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from pytest import approx

from rlhf.errors import InputError, RunError
from rlhf.jobs import run as runner
from rlhf.models.prediction import Distribution
from rlhf.rollout.episode import Episode
from rlhf.types import Tokens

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


def test_an_episode_of_several_turns_trains_only_the_policys_tokens(recipe):
    job = runner.checked_job("rl", recipe(rl__algorithm="grpo"))
    Path("run").mkdir()
    algorithm = runner.assemble(job, runner.load(job)).algorithm
    tokens, gains = Tokens(np.arange(10, 20), np.array([3, 4, 8])), np.array([1.0, 2.0, -1.0])
    logprobs = algorithm.model.language_model([tokens]).logprobs(Distribution(320)).double().numpy()
    episode = Episode(
        tokens, logprobs, np.zeros(3), None, None, *np.zeros((3, 3)), advantages=gains, returns=np.zeros(3)
    )
    algorithm.loss([episode])[0].backward()
    model = algorithm.model.language_model.model
    found = model.get_output_embeddings().weight.grad.clone()
    plain = type(model).from_pretrained(model.name_or_path).eval()
    chosen = kit.plain_logits(plain, tokens)[:, :320].log_softmax(-1)[range(3), [13, 14, 18]]
    (-chosen @ torch.tensor(gains).float()).backward()
    torch.testing.assert_close(found, plain.get_output_embeddings().weight.grad, atol=1e-5, rtol=0)
