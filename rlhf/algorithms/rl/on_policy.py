"""An iteration of RL: collect episodes, find their advantages, and take steps on their loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from reward_models.contract import Reward, Sample, TrainerState
from rlhf.algorithms.base import Algorithm, Term, Unsharded, note_partial_evaluation, with_balancing
from rlhf.algorithms.rl.advantages import critic_errors, explained_variance
from rlhf.algorithms.rl.controls import Moments, adapted_kl_coef, reward_divisor
from rlhf.algorithms.rl.health import Health
from rlhf.algorithms.rl.objectives import objective_of
from rlhf.algorithms.rl.over_optimisation import Reading, higher_of, is_over_optimised
from rlhf.algorithms.rl.summaries import describe, episode_rows, off_policy_metrics, rollout_metrics, uniform_groups
from rlhf.algorithms.rl.update import Update
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.config.schema import RL, Config
from rlhf.data.corpus import Examples
from rlhf.data.order import Seeds
from rlhf.models.policy import Policy
from rlhf.rollout.collector import Collector, InFlight
from rlhf.rollout.episode import Episode
from rlhf.rollout.sampling import Sampler
from rlhf.types import Evaluation, Floats, Metrics, Prompt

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
    weights_version: int = 0  # the iterations that are done
    first_std: float | None = None
    moments: Moments = field(default_factory=Moments)
    first_variety: list[float] | None = None
    ahead: tuple[int, ...] = ()  # the places in the data order of the prompts that are drawn, and not yet trained on
    peaks: dict[str, Reading] = field(default_factory=dict)  # each watched reward's best evaluation


class OnPolicy(Algorithm):
    model: Policy
    round_name = "iteration"
    eval_sampler: Sampler | None = None  # if evaluation has settings of its own
    watched: Sequence[Reward] = ()  # rewards that only evaluation scores

    def __init__(self, config: Config, policy: Policy, collector: Collector, data: RLData) -> None:
        self.config, self.settings, self.model, self.collector, self.data = config, config.rl, policy, collector, data
        self.steps_per_round = self.settings.epochs * math.ceil(self.settings.rollouts / config.train.batch_size)
        self.total_steps = min(self.settings.iterations * self.steps_per_round, config.train.max_steps or 2**62)
        self.rounds = math.ceil(self.total_steps / self.steps_per_round)
        self.state, sampler = _State(self.settings.kl_coef), collector.sampler
        longest = config.sampling.max_new_tokens * (config.sampling.max_turns if config.has_turns else 1)
        self.update = Update(policy, objective_of(config.rl), sampler.distribution, config.rl, longest)
        self.health = Health(config.guards.max_kl)
        self.rollout_metrics: Metrics = {}
        self._in_flight: list[InFlight] = []
        if data.eval_prompts is not data.prompts:
            note_partial_evaluation(self.evaluated_examples, len(data.eval_prompts))

    @property
    def samples_here(self) -> bool:
        return not self.collector.sampler.is_remote

    @property
    def evaluated_examples(self) -> int:
        return min(self.config.train.eval_size or EVAL_PROMPTS, len(self.data.eval_prompts))

    def plan(self, round_index: int, seeds: Seeds, unsharded: Unsharded) -> Iterator[list[Term]]:
        settings, state = self.settings, replace(self.state, weights_version=round_index)
        self.collector.trainer_state = self._trainer_state(state)
        with unsharded() as policy:
            episodes = self._next_batch(policy, state, seeds)
            summary, seconds = self._summary(episodes), dict(self.collector.seconds)
            state.moments = state.moments.including(np.array([episode.score.total for episode in episodes]))
            state.first_std = state.moments.std if state.first_std is None else state.first_std
            uniform = uniform_groups(episodes, settings.responses_per_prompt)
            sampled = self._resample(episodes, policy, state, seeds, seconds)
        saturated = self._find_advantages(episodes, state)
        self.rollout_metrics = rollout_metrics(summary, state.moments, state.kl_coef, seconds) | {
            **({"rollout/uniform_groups": float(uniform.mean())} if settings.responses_per_prompt > 1 else {}),
            **({"rollout/sampled": sampled} if settings.resample else {}),
            **({"rollout/saturated": saturated} if settings.clip_reward else {}),
        }
        if self.model.critic is not None:
            self.rollout_metrics["critic/explained_variance"] = explained_variance(episodes, self._in_force(state))
        if settings.staleness or self.collector.sampler.is_remote:
            self.rollout_metrics |= off_policy_metrics(episodes, round_index, settings.importance_cap)
        self.logged = episode_rows(episodes, settings.responses_per_prompt, settings.logged_rollouts)
        state.first_variety = self.health.warn_of_collapse(summary, state.first_variety)
        self.health.warn_of_cuts(summary, self.config)
        self.update.settings = settings.model_copy(update={"kl_coef": state.kl_coef})
        state.kl_coef = adapted_kl_coef(
            state.kl_coef, summary.get("kl", 0), settings.kl_target, len(episodes), settings.kl_horizon
        )
        self.state = replace(state, weights_version=round_index + 1)
        return self._steps(episodes, round_index, seeds)

    def loss(self, micro_batch: list[Episode]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.update.loss(micro_batch)

    def summarize(self, steps: list[Metrics]) -> Metrics:
        drift = {"policy/sampler_drift": steps[0]["policy/sampler_drift"]} if steps else {}
        return super().summarize(steps) | drift | self.rollout_metrics

    def evaluate(self, seeds: Seeds, unsharded: Unsharded) -> Evaluation:
        prompts = self.data.eval_prompts.first(self.evaluated_examples)
        self.collector.trainer_state = self._trainer_state(self.state)
        # The same draws every time, so that a change in the reward comes from the model.
        generators = [Seeds(seeds.seed).generator("eval", index) for index in range(len(prompts))]
        collector = replace(self.collector, rewards=[*self.collector.rewards, *self.watched])
        if self.eval_sampler:  # a low temperature would magnify the KL, so that is measured at the training's
            collector = replace(collector, sampler=self.eval_sampler, kl_under=collector.sampler.distribution)
        with unsharded() as policy:
            episodes = collector.collect(policy, prompts, generators, self.state.weights_version)
        summary = self._summary(episodes, as_trained=not self.eval_sampler)
        metrics = {"reward/mean": summary["mean"], "reward/std": summary["std"]}
        metrics |= {f"reward/{key}": value for key, value in summary.items() if key.startswith("parts/")}
        metrics |= {f"eval/{key}": summary[key] for key in ("kl", "length", "finished") if key in summary}
        metrics |= {f"eval/{key}": summary[key] for key in ("episodes/turns", "tools/calls") if key in summary}
        if metric_fn := self.data.metric_fn:
            metrics |= self.collector.world.on_main(lambda: metric_fn([episode.sample for episode in episodes]))
        samples = [
            {"prompt": e.sample.prompt.text, "output": e.sample.shown, "reward": e.score.total} for e in episodes
        ]
        metrics |= self._watch(episodes)
        return Evaluation(metrics, self._eval_score(summary, collector.rewards), samples)

    def forget_evaluations(self) -> None:
        self.state.peaks = {}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close(seconds=None)
        self.state = replace(_State(**state), moments=Moments(**state["moments"]), ahead=tuple(state.get("ahead", ())))
        if not self.settings.kl_target or not self.state.kl_coef:
            self.state.kl_coef = self.settings.kl_coef  # a fixed coefficient is a setting, not state

    def close(self, seconds: float | None = 5) -> None:
        self._in_flight = []
        self.collector.drop_work(seconds)
        self.collector.sampler.close()

    def _watch(self, episodes: list[Episode]) -> Metrics:
        metrics, peaks = {}, dict(self.state.peaks)
        for reward in self.watched:
            scores = [episode.score.parts.get(reward.name) for episode in episodes]
            signed = [score and score * math.copysign(1, reward.weight) for score in scores]
            now = Reading(self.state.weights_version, [episode.score.total for episode in episodes], signed)
            peak = Reading(*peaks[reward.name]) if reward.name in peaks else now
            fooled = is_over_optimised(peak, now)
            self.health.warn_of_over_optimisation(fooled, reward.name, peak, now)
            peaks[reward.name], metrics[f"over_optimised/{reward.name}"] = higher_of(peak, now), float(fooled)
        self.state.peaks = peaks
        return metrics

    def _eval_score(self, summary: Metrics, rewards: Sequence[Reward]) -> float | None:
        if not (name := self.config.train.best_by):
            return summary["mean"]
        sign = math.copysign(1, next(reward.weight for reward in rewards if reward.name == name))
        self.health.warn_of_no_score(f"parts/{name}" not in summary, name)
        return sign * summary[f"parts/{name}"] if f"parts/{name}" in summary else None

    def _trainer_state(self, state: _State) -> TrainerState:
        step, size = min(state.weights_version * self.steps_per_round, self.total_steps), len(self.data.prompts)
        planned = self.rounds * self.settings.rollouts // self.settings.responses_per_prompt
        return TrainerState(step, self.total_steps, state.prompts_drawn / size, math.ceil(planned / size))

    def _next_batch(self, policy: Policy, state: _State, seeds: Seeds) -> list[Episode]:
        """Starts this iteration's batch and the `staleness` after it, as far as they are not under way already."""
        settings, version = self.settings, state.weights_version
        started, self._in_flight = self._in_flight, []
        size = settings.rollouts // settings.responses_per_prompt
        for offset in range(len(started), min(settings.staleness + 1, self.rounds - version)):
            state.ahead += self._draw(state, max(0, (offset + 1) * size - len(state.ahead)))
            generators = [seeds.generator("rollout", version + offset, index) for index in range(settings.rollouts)]
            prompts = self._prompts(seeds, state.ahead[offset * size : (offset + 1) * size])
            started.append(self.collector.start(policy, prompts, generators, version))
        episodes = self.collector.finish(policy, started[0], version)
        self._in_flight, state.ahead = started[1:], state.ahead[size:]
        return episodes

    def _draw(self, state: _State, count: int) -> tuple[int, ...]:
        """Sets prompts aside, and returns their places in the data order."""
        state.prompts_drawn += count
        return tuple(range(state.prompts_drawn - count, state.prompts_drawn))

    def _prompts(self, seeds: Seeds, places: Sequence[int]) -> list[Prompt]:
        data = self.data.prompts
        drawn = data.take([index for place in places for index in seeds.draw("prompts", len(data), place, 1)])
        return [prompt for prompt in drawn for _ in range(self.settings.responses_per_prompt)]

    def _resample(self, episodes: list[Episode], policy: Policy, state: _State, seeds: Seeds, seconds: Metrics) -> int:
        """Replaces groups that score alike (DAPO, Yu et al. 2025). Returns how many episodes were sampled in all."""
        size, sampled = self.settings.responses_per_prompt, len(episodes)
        for _ in range(self.settings.resample):
            if not len(starts := size * np.flatnonzero(uniform_groups(episodes, size))):
                break
            count, version = size * len(starts), state.weights_version
            generators = [seeds.generator("rollout", version, sampled + index) for index in range(count)]
            prompts = self._prompts(seeds, self._draw(state, len(starts)))
            fresh = self.collector.collect(policy, prompts, generators, version)
            for index, start in enumerate(starts):
                episodes[start : start + size] = fresh[index * size : (index + 1) * size]
            sampled += len(fresh)
            seconds.update({phase: seconds[phase] + spent for phase, spent in self.collector.seconds.items()})
        return sampled

    def _summary(self, episodes: list[Episode], as_trained: bool = True) -> Metrics:
        summary = describe(episodes)
        if self.collector.reference:
            self.health.check_kl(summary["kl"], summary["length"], as_trained)
        else:
            del summary["kl"]
        return summary

    def _in_force(self, state: _State) -> RL:
        """With the penalty that rewards bear now."""
        return self.settings.model_copy(update={"kl_coef": state.kl_coef * (self.settings.kl_in == "reward")})

    def _find_advantages(self, episodes: list[Episode], state: _State) -> float:
        """Returns the share of episodes whose score was clipped."""
        settings = self._in_force(state)
        std = {"none": 1.0, "running": state.moments.std, "fixed": settings.reward_std or state.first_std or 0.0}
        divisor, limit = reward_divisor(std[settings.scale_reward], state.moments.mean), settings.clip_reward or np.inf
        for episode in episodes:
            episode.rewards = (episode.score.per_token / divisor).clip(-limit, limit)
            episode.rewards[-1] -= 0.0 if episode.sample.finished else settings.no_eos_penalty
        for episode, *estimates in zip(episodes, *self._estimates(episodes, settings), strict=True):
            episode.advantages, episode.returns = estimates
        return float(np.mean([np.abs(episode.score.per_token).max() > limit * divisor for episode in episodes]))

    def _estimates(self, episodes: list[Episode], settings: RL) -> tuple[list[Floats], list[Floats]]:
        """The advantages, and the critic's targets."""
        advantages, has_critic = self.update.objective.advantages(episodes, settings), self.model.critic is not None
        return advantages, [e.values + (critic_errors(e, settings) if has_critic else 0) for e in episodes]

    def _steps(self, episodes: list[Episode], round_index: int, seeds: Seeds) -> Iterator[list[Term]]:
        size, step = self.config.train.batch_size, round_index * self.steps_per_round
        groups = np.arange(len(episodes)).reshape(-1, self.settings.responses_per_prompt)
        for epoch in range(self.settings.epochs):
            # Groups stay in one piece, since responses that meet in a micro-batch share the pass over their prompt.
            order = seeds.generator("minibatches", round_index, epoch).permutation(groups).flatten()
            for start in range(0, len(order), size):
                if step >= self.total_steps:
                    return
                batch = self.update.weighted([episodes[index] for index in order[start : start + size]])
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
