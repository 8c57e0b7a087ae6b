"""An iteration of RL: collect episodes, find their advantages, and take steps on their loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reward_models.contract import Sample
from rlhf.algorithms.base import Algorithm, Term, Unsharded, joint_loss, with_balancing
from rlhf.algorithms.rl import losses
from rlhf.algorithms.rl.advantages import critic_errors
from rlhf.algorithms.rl.controls import Moments, adapted_kl_coef, reward_divisor
from rlhf.algorithms.rl.health import Health, describe
from rlhf.algorithms.rl.objectives import objective_of
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.backends import to_device
from rlhf.config.schema import Config
from rlhf.data.corpus import Examples
from rlhf.data.order import Seeds
from rlhf.models.policy import Policy
from rlhf.rollout.collector import Collector
from rlhf.rollout.episode import Episode
from rlhf.types import Evaluation, Metrics, Prompt

EVAL_PROMPTS = 64


@dataclass
class RLData:
    prompts: Examples
    eval_prompts: Examples
    pretraining: Examples | None = None
    metric_fn: Callable[[Sequence[Sample]], Metrics] | None = None


@dataclass
class _State:
    kl_coef: float
    prompts_drawn: int = 0
    first_std: float | None = None
    moments: Moments = field(default_factory=Moments)
    first_variety: list[float] | None = None


class OnPolicy(Algorithm):
    model: Policy
    round_name = "iteration"

    def __init__(self, config: Config, policy: Policy, collector: Collector, data: RLData) -> None:
        self.config, self.settings, self.model, self.collector, self.data = config, config.rl, policy, collector, data
        self.steps_per_round = self.settings.epochs * math.ceil(self.settings.rollouts / config.train.batch_size)
        self.total_steps = min(self.settings.iterations * self.steps_per_round, config.train.max_steps or 2**62)
        self.rounds = math.ceil(self.total_steps / self.steps_per_round)
        self.objective, self.state = objective_of(self.settings), _State(self.settings.kl_coef)
        self.health = Health(config.guards.max_kl)
        self.rollout_metrics: Metrics = {}

    def plan(self, round_index: int, seeds: Seeds, unsharded: Unsharded) -> Iterator[list[Term]]:
        settings, state = self.settings, self.state
        count = settings.rollouts // settings.responses_per_prompt
        drawn = self.data.prompts.take(seeds.draw("prompts", len(self.data.prompts), state.prompts_drawn, count))
        prompts = [prompt for prompt in drawn for _ in range(settings.responses_per_prompt)]
        generators = [seeds.generator("rollout", round_index, index) for index in range(len(prompts))]
        episodes, summary = self._collect(prompts, generators, unsharded)

        moments = state.moments.including(np.array([episode.score.total for episode in episodes]))
        first_std = moments.std if state.first_std is None else state.first_std
        state = replace(state, prompts_drawn=state.prompts_drawn + count, moments=moments, first_std=first_std)
        self._find_advantages(episodes, state)
        self.rollout_metrics = self._rollout_metrics(summary, state)
        state.first_variety = self.health.warn_of_collapse(summary, state.first_variety)
        state.kl_coef = adapted_kl_coef(
            state.kl_coef, summary["kl"], settings.kl_target, len(episodes), settings.kl_horizon
        )
        self.state = state
        return self._steps(episodes, round_index, seeds)

    def loss(self, micro_batch: list[Episode]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, batch = self.settings, [episode.tokens for episode in micro_batch]
        prediction = self.model.language_model(batch)
        columns = [
            (e.logprobs, e.advantages, e.values, e.returns, np.full(len(e.logprobs), index))
            for index, e in enumerate(micro_batch)
        ]
        table = to_device(np.concatenate(columns, 1), prediction.hidden.device, torch.float32)
        old_logprobs, advantages, old_values, returns, episode = table

        def token_losses(logprobs: Tensor, rows: slice) -> tuple[Tensor, dict[str, Tensor]]:
            inputs = losses.LossInputs(logprobs, old_logprobs[rows], advantages[rows], episode[rows].long())
            return self.objective.token_losses(inputs, settings)

        through_head = prediction.loss if self.objective.by_token else partial(joint_loss, prediction)
        total, logprobs = through_head(self.collector.sampler.distribution, lambda *at: token_losses(*at)[0].sum())
        statistics = {
            "losses/policy_loss": total,
            **{f"policy/{name}": values.sum() for name, values in token_losses(logprobs, slice(None))[1].items()},
            "policy/approx_kl": losses.approximate_kl(logprobs, old_logprobs).sum(),
            "policy/sampler_drift": (logprobs - old_logprobs).abs().sum(),
        }
        if self.model.critic is not None:
            values = self.model.values(batch, prediction.hidden)
            value_loss = losses.clipped_value_loss(values, old_values, returns, settings.value_clip_range).sum()
            statistics["losses/value_loss"] = value_loss
            total = total + settings.value_coef * value_loss
        return total, statistics | {"losses/total_loss": total}

    def summarize(self, steps: list[Metrics]) -> Metrics:
        drift = {"policy/sampler_drift": steps[0]["policy/sampler_drift"]} if steps else {}
        return self.rollout_metrics | super().summarize(steps) | drift

    def evaluate(self, seeds: Seeds, unsharded: Unsharded) -> Evaluation:
        prompts = self.data.eval_prompts.first(self.config.train.eval_size or EVAL_PROMPTS)
        # The same draws every time, so that a change in the reward comes from the model.
        generators = [Seeds(seeds.seed).generator("eval", index) for index in range(len(prompts))]
        episodes, summary = self._collect(prompts, generators, unsharded)
        metrics = {"reward/mean": summary["mean"], "reward/std": summary["std"]}
        metrics |= {f"reward/{key}": value for key, value in summary.items() if key.startswith("parts/")}
        metrics |= {f"eval/{key}": summary[key] for key in ("kl", "length", "finished")}
        if metric_fn := self.data.metric_fn:
            metrics |= self.collector.world.on_main(lambda: metric_fn([episode.sample for episode in episodes]))
        samples = [
            {"prompt": e.sample.prompt.text, "output": e.sample.output, "reward": e.score.total} for e in episodes
        ]
        return Evaluation(metrics, summary["mean"], samples)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = replace(_State(**state), moments=Moments(**state["moments"]))
        if not self.settings.kl_target or not self.state.kl_coef:
            self.state.kl_coef = self.settings.kl_coef  # a fixed coefficient is a setting, not state

    def _collect(
        self, prompts: list[Prompt], generators: list[np.random.Generator], unsharded: Unsharded
    ) -> tuple[list[Episode], Metrics]:
        version = self.state.prompts_drawn * self.settings.responses_per_prompt // self.settings.rollouts
        with unsharded() as policy:
            episodes = self.collector.collect(policy, prompts, generators, version)
        summary = describe(episodes)
        self.health.check_kl(summary["kl"], summary["length"])
        return episodes, summary

    def _find_advantages(self, episodes: list[Episode], state: _State) -> None:
        settings = self.settings.model_copy(update={"kl_coef": state.kl_coef})
        std = {"none": 1.0, "running": state.moments.std, "fixed": settings.reward_std or state.first_std or 0.0}
        divisor, limit = reward_divisor(std[settings.scale_reward], state.moments.mean), settings.clip_reward or np.inf
        for episode in episodes:
            episode.rewards = (episode.score.per_token / divisor).clip(-limit, limit)
            episode.rewards[-1] -= 0.0 if episode.sample.finished else settings.no_eos_penalty
        for episode, advantages in zip(episodes, self.objective.advantages(episodes, settings), strict=True):
            episode.advantages = advantages
            episode.returns = episode.values + (0 if self.model.critic is None else critic_errors(episode, settings))

    def _steps(self, episodes: list[Episode], round_index: int, seeds: Seeds) -> Iterator[list[Term]]:
        size, step = self.config.train.batch_size, round_index * self.steps_per_round
        groups = np.arange(len(episodes)).reshape(-1, self.settings.responses_per_prompt)
        for epoch in range(self.settings.epochs):
            # Groups stay in one piece, since responses that meet in a micro-batch share the pass over their prompt.
            order = seeds.generator("minibatches", round_index, epoch).permutation(groups).flatten()
            for start in range(0, len(order), size):
                if step >= self.total_steps:
                    return
                batch = [episodes[index] for index in order[start : start + size]]
                term = Term(batch, self.loss, sum(len(episode.logprobs) for episode in batch))
                # The term that uses every parameter goes last, where the engines expect all gradients.
                yield [*self._pretraining(step, seeds), with_balancing(term, self.model.language_model.model)]
                step += 1

    def _pretraining(self, step: int, seeds: Seeds) -> list[Term]:
        if not (examples := self.data.pretraining):
            return []
        size = self.settings.ptx.batch_size or self.config.train.batch_size
        batch = examples.take(seeds.draw("pretraining", len(examples), step * size, size))
        return [language_model_term(self.model.language_model, batch, "losses/ptx_loss", self.settings.ptx.coef)]

    def _rollout_metrics(self, summary: Metrics, state: _State) -> Metrics:
        seconds = self.collector.seconds
        return {
            **{f"rollout_scores/{key}": v for key, v in summary.items() if key in ("mean", "std") or "/" in key},
            "rollout_scores/running_mean": state.moments.mean,
            "rollout_scores/running_std": state.moments.std,
            "policy/kl": summary["kl"],
            "policy/sqrt_kl": math.sqrt(max(summary["kl"], 0)),
            "policy/entropy": summary["entropy"],
            "kl_ctl_value": state.kl_coef,
            **{f"rollout/{key}": summary[key] for key in ("length", "finished", "distinct")},
            **{f"time/rollout_{phase}": value for phase, value in seconds.items()},
            "time/rollout_time": sum(seconds.values()),
        }
