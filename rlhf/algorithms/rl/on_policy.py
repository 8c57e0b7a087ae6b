"""What PPO and its relatives share: collect rollouts, turn scores into rewards, and take clipped steps on them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reward_models.contract import Sample
from rlhf.algorithms.base import Algorithm, Term, Unsharded, with_balancing
from rlhf.algorithms.rl import losses
from rlhf.algorithms.rl.controls import Moments, adapted_kl_coef, reward_divisor
from rlhf.algorithms.rl.health import Health, describe
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.config.schema import Config
from rlhf.data.corpus import Examples
from rlhf.data.order import Seeds
from rlhf.models.buffers import to_device
from rlhf.models.policy import Policy
from rlhf.rollout.collector import Collector, Rollout
from rlhf.types import Evaluation, Floats, Metrics, Prompt, Tokens

EVAL_PROMPTS = 64


@dataclass(frozen=True)
class Experience:
    tokens: Tokens
    table: Floats  # [4, response tokens]: the sampler's log-probs, the values, the advantages and the returns

    def __len__(self) -> int:
        return len(self.tokens)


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
        self.state = _State(self.settings.kl_coef)
        self.health = Health(config.guards.max_kl)
        self.rollout_metrics: Metrics = {}

    @abstractmethod
    def advantages(self, rollouts: list[Rollout], rewards: list[Floats]) -> tuple[list[Floats], list[Floats]]:
        """The advantages and the critic's targets, from per-token rewards that include the KL penalty."""

    def plan(self, round_index: int, seeds: Seeds, unsharded: Unsharded) -> Iterator[list[Term]]:
        settings, state = self.settings, self.state
        count = settings.rollouts // settings.responses_per_prompt
        drawn = self.data.prompts.take(seeds.draw("prompts", len(self.data.prompts), state.prompts_drawn, count))
        prompts = [prompt for prompt in drawn for _ in range(settings.responses_per_prompt)]
        rollouts = self._collect(
            prompts, [seeds.generator("rollout", round_index, i) for i in range(len(prompts))], unsharded
        )
        summary = describe(rollouts)
        self.health.check_kl(summary["kl"], summary["length"])

        state.prompts_drawn += count
        state.first_variety = self.health.warn_of_collapse(summary, state.first_variety)
        scores = np.array([rollout.score.total for rollout in rollouts])
        state.moments = state.moments.including(scores)
        state.first_std = state.moments.std if state.first_std is None else state.first_std
        advantages, returns = self.advantages(rollouts, [self._rewards(rollout) for rollout in rollouts])
        experience = [
            Experience(rollout.tokens, np.stack([rollout.logprobs, rollout.values, advantage, target]))
            for rollout, advantage, target in zip(rollouts, advantages, returns, strict=True)
        ]
        self.rollout_metrics = self._rollout_metrics(summary)
        state.kl_coef = adapted_kl_coef(
            state.kl_coef, summary["kl"], settings.kl_target, len(rollouts), settings.kl_horizon
        )
        return self._steps(experience, round_index, seeds)

    def loss(self, micro_batch: list[Experience]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, batch = self.settings, [item.tokens for item in micro_batch]
        prediction = self.model.language_model(batch)
        table = np.concatenate([item.table for item in micro_batch], 1)
        old_logprobs, old_values, advantages, returns = to_device(table, prediction.hidden.device, torch.float32)

        def surrogate(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            return losses.clipped_policy_loss(logprobs, old_logprobs[rows], advantages[rows], settings.clip_range)

        total, logprobs = prediction.loss(self.collector.sampler.distribution, lambda *at: surrogate(*at)[0].sum())
        statistics = {
            "losses/policy_loss": total,
            "policy/clipfrac": surrogate(logprobs, slice(None))[1].sum(),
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
        rollouts = self._collect(
            prompts, [Seeds(seeds.seed).generator("eval", i) for i in range(len(prompts))], unsharded
        )
        summary = describe(rollouts)
        self.health.check_kl(summary["kl"], summary["length"])
        metrics = {"reward/mean": summary["mean"], "reward/std": summary["std"]}
        metrics |= {f"reward/{key}": value for key, value in summary.items() if key.startswith("parts/")}
        metrics |= {f"eval/{key}": summary[key] for key in ("kl", "length", "finished")}
        if metric_fn := self.data.metric_fn:
            metrics |= self.collector.world.on_main(lambda: metric_fn([rollout.sample for rollout in rollouts]))
        samples = [
            {"prompt": r.sample.prompt.text, "output": r.sample.output, "reward": r.score.total} for r in rollouts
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
    ) -> list[Rollout]:
        with unsharded() as policy:
            return self.collector.collect(policy, prompts, generators)

    def _rewards(self, rollout: Rollout) -> Floats:
        settings, state = self.settings, self.state
        std = {"none": 1.0, "running": state.moments.std, "fixed": settings.reward_std or state.first_std or 0.0}
        rewards = rollout.score.per_token / reward_divisor(std[settings.scale_reward], state.moments.mean)
        if settings.clip_reward:
            rewards = rewards.clip(-settings.clip_reward, settings.clip_reward)
        rewards[-1] -= 0.0 if rollout.sample.finished else settings.no_eos_penalty
        return rewards - state.kl_coef * rollout.penalty

    def _steps(self, experience: list[Experience], round_index: int, seeds: Seeds) -> Iterator[list[Term]]:
        size, step = self.config.train.batch_size, round_index * self.steps_per_round
        groups = np.arange(len(experience)).reshape(-1, self.settings.responses_per_prompt)
        for epoch in range(self.settings.epochs):
            # Groups stay in one piece, since responses that meet in a micro-batch share the pass over their prompt.
            order = seeds.generator("minibatches", round_index, epoch).permutation(groups).flatten()
            for start in range(0, len(order), size):
                if step >= self.total_steps:
                    return
                batch = [experience[index] for index in order[start : start + size]]
                term = Term(batch, self.loss, sum(e.table.shape[1] for e in batch))
                # The term that uses every parameter goes last, where the engines expect all gradients.
                yield [*self._pretraining(step, seeds), with_balancing(term, self.model.language_model.model)]
                step += 1

    def _pretraining(self, step: int, seeds: Seeds) -> list[Term]:
        if not (examples := self.data.pretraining):
            return []
        size = self.settings.ptx.batch_size or self.config.train.batch_size
        batch = examples.take(seeds.draw("pretraining", len(examples), step * size, size))
        return [language_model_term(self.model.language_model, batch, "losses/ptx_loss", self.settings.ptx.coef)]

    def _rollout_metrics(self, summary: Metrics) -> Metrics:
        seconds = self.collector.seconds
        return {
            **{f"rollout_scores/{key}": v for key, v in summary.items() if key in ("mean", "std") or "/" in key},
            "rollout_scores/running_mean": self.state.moments.mean,
            "rollout_scores/running_std": self.state.moments.std,
            "policy/kl": summary["kl"],
            "policy/sqrt_kl": math.sqrt(max(summary["kl"], 0)),
            "policy/entropy": summary["entropy"],
            "kl_ctl_value": self.state.kl_coef,
            **{f"rollout/{key}": summary[key] for key in ("length", "finished", "distinct")},
            **{f"time/rollout_{phase}": value for phase, value in seconds.items()},
            "time/rollout_time": sum(seconds.values()),
        }
