"""An iteration of RL: collect episodes, find their advantages, and take steps on their loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from reward_models.contract import Reward, Sample, TrainerState
from rlhf.algorithms.base import Algorithm, Term, Unsharded, note_partial_evaluation, with_balancing
from rlhf.algorithms.rl import evaluation
from rlhf.algorithms.rl.advantages import critic_errors, explained_variance
from rlhf.algorithms.rl.controls import Moments, adapted_kl_coef, reward_divisor
from rlhf.algorithms.rl.dead_ends import DeadEnds, check_most_finish
from rlhf.algorithms.rl.health import Health
from rlhf.algorithms.rl.objectives import objective_of
from rlhf.algorithms.rl.old_logprobs import kl_since, recomputed
from rlhf.algorithms.rl.over_optimisation import Reading
from rlhf.algorithms.rl.summaries import (
    are_alike,
    describe,
    episode_rows,
    off_policy_metrics,
    rollout_metrics,
    uniform_groups,
)
from rlhf.algorithms.rl.update import Update
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.config.schema import RL, Config
from rlhf.data.corpus import Examples
from rlhf.data.order import Seeds
from rlhf.models.policy import Policy
from rlhf.models.weights.precision import TOLERANCE
from rlhf.rollout.collector import Collector, InFlight
from rlhf.rollout.episode import Episode
from rlhf.rollout.sampling import Sampler
from rlhf.types import Evaluation, Floats, Json, Metrics, Prompt

EVAL_PROMPTS = 64
_GUARD_EPISODES = 4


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
    has_had_signal: bool = False  # some iteration has had something to learn from
    evaluated: list[Json] = field(default_factory=list)  # a few of the last evaluation's samples, with their scores


class OnPolicy(Algorithm):
    model: Policy
    round_name = "iteration"
    eval_sampler: Sampler | None = None  # if evaluation has settings of its own
    watched: Sequence[Reward] = ()  # rewards that only evaluation scores
    _is_idle = False  # the iteration takes no step, so it has no loss
    stops_at_cuts = False  # if most of the first evaluation is cut
    recomputes_logprobs = False  # the ratios start from the trainer's log-probs, and not the sampler's

    def __init__(self, config: Config, policy: Policy, collector: Collector, data: RLData) -> None:
        self.config, self.settings, self.model, self.collector, self.data = config, config.rl, policy, collector, data
        self.steps_per_round = self.settings.epochs * math.ceil(self.settings.rollouts / config.train.batch_size)
        self.total_steps = min(self.settings.iterations * self.steps_per_round, config.train.max_steps or 2**62)
        self.rounds = math.ceil(self.total_steps / self.steps_per_round)
        self.state, sampler = _State(self.settings.kl_coef), collector.sampler
        longest = config.sampling.max_new_tokens * (config.sampling.max_turns if config.has_turns else 1)
        self.update = Update(policy, objective_of(config.rl), sampler.distribution, config.rl, longest)
        self.health, self.dead_ends = Health(config.guards.max_kl), DeadEnds(config)
        self._latest: list[Episode] = []  # a few of the last iteration's, for a guard that has no reference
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
            self._check_last_update(policy)
            episodes = self._next_batch(policy, state, seeds)
            summary, seconds = self._summary(episodes), dict(self.collector.seconds)
            if scores := [episode.score.total for episode in episodes if episode.score.scored]:
                state.moments = state.moments.including(np.array(scores))
                state.first_std = state.moments.std if state.first_std is None else state.first_std
            uniform = uniform_groups(episodes, settings.responses_per_prompt)
            sampled = self._resample(episodes, policy, state, seeds, seconds)
            self.dead_ends.check(episodes, is_last=round_index + 1 == self.rounds)
            saturated = self._find_advantages(episodes, state)
            state.has_had_signal = state.has_had_signal or self._has_signal(episodes, state)
            batches = self._batches(episodes, policy, round_index, seeds, state.has_had_signal)
        self.rollout_metrics = rollout_metrics(summary, state.moments, state.kl_coef, seconds) | {
            **({"rollout/uniform_groups": float(uniform.mean())} if settings.responses_per_prompt > 1 else {}),
            **({"rollout/sampled": sampled} if settings.resample else {}),
            **({"rollout/saturated": saturated} if settings.clip_reward else {}),
        }
        if self.model.critic is not None and (scored := [episode for episode in episodes if episode.score.scored]):
            self.rollout_metrics["critic/explained_variance"] = explained_variance(scored, self._in_force(state))
        if settings.staleness or self.collector.sampler.is_remote:
            self.rollout_metrics |= off_policy_metrics(episodes, round_index, settings.importance_cap)
        self.logged = episode_rows(episodes, settings.responses_per_prompt, settings.logged_rollouts)
        state.first_variety = self.health.warn_of_collapse(summary, state.first_variety)
        self.health.warn_of_cuts(summary, self.config)
        self.health.warn_of_unscored(episodes)
        self.update.settings = settings.model_copy(update={"kl_coef": state.kl_coef})
        state.kl_coef = adapted_kl_coef(
            state.kl_coef, summary.get("kl", 0), settings.kl_target, len(scores), settings.kl_horizon
        )
        if not self.collector.reference and self.config.guards.max_kl is not None:
            self._latest = episodes[:: -(-len(episodes) // _GUARD_EPISODES)]
        self.state = replace(state, weights_version=round_index + 1)
        self._is_idle = not any(batches)
        return self._steps(batches, round_index, seeds)

    def loss(self, micro_batch: list[Episode]) -> tuple[Tensor, dict[str, Tensor]]:
        return self.update.loss(micro_batch)

    def summarize(self, steps: list[Metrics]) -> Metrics:
        if not steps:
            idle = ["losses/policy_loss", "losses/total_loss", "policy/approx_kl", "policy/clipfrac", "grad_norm"]
            idle += ["losses/value_loss"] if self.model.critic is not None else []
            return (dict.fromkeys(idle, 0.0) if self._is_idle else {}) | self.rollout_metrics
        drift = {"policy/sampler_drift": steps[0]["policy/sampler_drift"]}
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
            self._check_last_update(policy)
            episodes = collector.collect(policy, prompts, generators, self.state.weights_version)
        if self.stops_at_cuts and not self.state.weights_version:
            check_most_finish([episode.sample for episode in episodes], self.config.sampling.max_new_tokens)
        metrics = evaluation.metrics_of(self._summary(episodes, as_trained=not self.eval_sampler))
        if metric_fn := self.data.metric_fn:
            metrics |= self.collector.world.on_main(lambda: metric_fn([episode.sample for episode in episodes]))
        alarms, self.state.peaks = evaluation.watch(
            episodes, self.watched, self.state.peaks, self.state.weights_version, self.health
        )
        self.state.evaluated = evaluation.kept_samples(episodes)
        scores = evaluation.deciding_scores(episodes, collector.rewards, self.config.train.best_by, self.health)
        return evaluation.result(episodes, metrics | alarms, scores)

    def scores_as_before(self, stored: dict[str, Any]) -> bool:
        return evaluation.scores_as_before(stored.get("evaluated", []), self.data.eval_prompts, self.collector)

    def forget_evaluations(self, rewards_changed: bool = False) -> None:
        self.state.peaks = {}
        if rewards_changed:
            self.state.moments, self.state.first_std = Moments(), None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close(seconds=None)
        self._latest, state = [], {"has_had_signal": True} | state  # release 0.1 does not say
        self.state = replace(_State(**state), moments=Moments(**state["moments"]), ahead=tuple(state.get("ahead", ())))
        if not self.settings.kl_target or not self.state.kl_coef:
            self.state.kl_coef = self.settings.kl_coef  # a fixed coefficient is a setting, not state

    def close(self, seconds: float | None = 5) -> None:
        self._in_flight = []
        self.collector.drop_work(seconds)
        self.collector.sampler.close()

    def _check_last_update(self, policy: Policy) -> None:
        """With no reference to measure from, the guard measures from the policy of the iteration before."""
        if episodes := self._latest:
            budget, self._latest = self.config.memory.micro_batch_tokens, []
            kl = kl_since(episodes, policy.language_model, self.update.distribution, budget)
            length = float(np.mean([len(episode.logprobs) for episode in episodes]))
            self.health.check_kl(self.collector.world.gather(kl)[0], length, to="the policy before the last iteration")

    def _has_signal(self, episodes: list[Episode], state: _State) -> bool:
        """Until there is one, the policy is the reference. Its KL penalty is rounding, which Adam would scale up."""
        settings = self.settings
        if settings.advantage or settings.loss or settings.entropy_coef or self.data.pretraining:
            return True
        if any(e.rewards[:-1].any() or (settings.gamma < 1 and e.rewards.any()) for e in episodes if e.score.scored):
            return True
        if np.abs(np.concatenate([episode.penalty for episode in episodes])).mean() > 2 * TOLERANCE:
            return True  # a served reference may be another model
        if settings.responses_per_prompt == 1 and state.moments.std > 1e-9 * max(1, abs(state.moments.mean)):
            return True
        totals = [episode.rewards.sum() if episode.score.scored else None for episode in episodes]
        return not are_alike(totals, size if (size := settings.responses_per_prompt) > 1 else len(totals)).all()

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
            kl, length = np.mean([(episode.kl.sum(), len(episode.kl)) for episode in episodes], 0)  # scored or not
            self.health.check_kl(kl, length, as_trained)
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
        for start in range(0, len(episodes), settings.responses_per_prompt):
            # A user's advantage function may not know of unscored episodes. Their group's mean changes it least.
            group = episodes[start : start + settings.responses_per_prompt]
            totals = [episode.rewards.sum() for episode in group if episode.score.scored]
            for episode in (episode for episode in group if not episode.score.scored):
                episode.rewards[-1] = np.mean(totals or [0.0])
        for episode, *estimates in zip(episodes, *self._estimates(episodes, settings), strict=True):
            episode.advantages, episode.returns = estimates
        clipped = [np.abs(e.score.per_token).max() > limit * divisor for e in episodes if e.score.scored]
        return float(np.mean(clipped or [0]))

    def _estimates(self, episodes: list[Episode], settings: RL) -> tuple[list[Floats], list[Floats]]:
        """The advantages, and the critic's targets."""
        advantages, has_critic = self.update.objective.advantages(episodes, settings), self.model.critic is not None
        return advantages, [e.values + (critic_errors(e, settings) if has_critic else 0) for e in episodes]

    def _batches(
        self, episodes: list[Episode], policy: Policy, round_index: int, seeds: Seeds, has_signal: bool
    ) -> list[list[Episode]]:
        """The episodes of each step: those that are scored, and none before there is anything to learn."""
        size, epochs = self.config.train.batch_size, self.settings.epochs
        groups = np.arange(len(episodes)).reshape(-1, self.settings.responses_per_prompt)

        def shuffled(epoch: int) -> list[list[Episode]]:
            # Groups stay in one piece, since responses that meet in a micro-batch share the pass over their prompt.
            order = seeds.generator("minibatches", round_index, epoch).permutation(groups).flatten()
            batches = ([episodes[index] for index in order[at : at + size]] for at in range(0, len(order), size))
            scored = ([episode for episode in batch if episode.score.scored and has_signal] for batch in batches)
            return [
                batch if any(e.sample.finished or not self.settings.mask_truncated for e in batch) else []
                for batch in scored
            ]

        if not self.recomputes_logprobs:
            return [batch for epoch in range(epochs) for batch in shuffled(epoch)]
        # Every epoch has the same batches, since another batch would round otherwise.
        first, *others = shuffled(0)
        options = policy.language_model, self.update.distribution, self.config, self.collector.world
        again = [batch and recomputed(batch, *options) for batch in [first if epochs > 1 else [], *others]]
        return [[replace(episode, is_current=True) for episode in again[0] or first], *(again * epochs)[1:]]

    def _steps(self, batches: list[list[Episode]], round_index: int, seeds: Seeds) -> Iterator[list[Term]]:
        for step, batch in zip(range(round_index * self.steps_per_round, self.total_steps), batches, strict=False):
            if not batch:
                yield []
                continue
            term = Term(self.update.weighted(batch), self.loss, sum(len(episode.logprobs) for episode in batch))
            # The term that uses every parameter goes last, where the engines expect all gradients.
            yield [*self._pretraining(step, seeds), with_balancing(term, self.model.language_model.model)]

    def _pretraining(self, step: int, seeds: Seeds) -> list[Term]:
        if not (examples := self.data.pretraining):
            return []
        size = self.settings.ptx.batch_size or self.config.train.batch_size
        batch = examples.take(seeds.draw("pretraining", len(examples), step * size, size))
        return [language_model_term(self.model.language_model, batch, "losses/ptx_loss", self.settings.ptx.coef)]
