"""One iteration of RL. Start reading at `OnPolicy.run_round`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from reward_models.contract import Score, TrainerState
from rlhf.algorithms.base import Algorithm, InferenceContext, RoundResult, Step
from rlhf.algorithms.rl.advantages import with_advantages, with_rewards, with_teacher
from rlhf.algorithms.rl.controls import adapted_kl_coef, reward_scale, settings_with_kl
from rlhf.algorithms.rl.critic import with_returns, with_scaled_values
from rlhf.algorithms.rl.evaluation import Evaluator
from rlhf.algorithms.rl.health import Health
from rlhf.algorithms.rl.learning_signal import has_signal, uniform_groups
from rlhf.algorithms.rl.objective_functions import advantage_function
from rlhf.algorithms.rl.state import State
from rlhf.algorithms.rl.summaries import (
    advantage_metrics,
    dataset_metrics,
    episode_rows,
    off_policy_metrics,
    rollout_metrics,
    summarize,
    update_metrics,
)
from rlhf.algorithms.rl.update import Update
from rlhf.config.schema import Config
from rlhf.data.examples import Examples
from rlhf.data.order import Seeds
from rlhf.models.policy import Policy
from rlhf.models.vision.tower import Tower
from rlhf.rollout.collector import Collector, Pending, Request, Rollouts
from rlhf.rollout.episode import by_group
from rlhf.rollout.served.teacher import ServedTeacher
from rlhf.rollout.transcript import Transcript
from rlhf.types import Evaluation, Json, Prompt


class OnPolicy(Algorithm):
    model: Policy
    round_name = "iteration"
    towers: Sequence[Tower] = ()  # the vision towers of all the run's models

    def __init__(
        self, config: Config, prompts: Examples[Prompt], collector: Collector, update: Update, evaluator: Evaluator
    ) -> None:
        self.config, self.prompts, self.model = config, prompts, update.policy
        self.collector, self.update, self.evaluator = collector, update, evaluator
        self.advantage, self.health = advantage_function(config.rl), Health(config, collector)
        self.steps_per_round = config.rl.epochs * math.ceil(config.rl.rollouts / config.train.batch_size)
        self.total_steps = min(config.rl.iterations * self.steps_per_round, config.train.max_steps or 2**62)
        self.rounds = math.ceil(self.total_steps / self.steps_per_round)
        self.state = State(config.rl.kl_coef)
        self._in_flight: list[Pending[tuple[Transcript, Score]]] = []

    def run_round(self, index: int, seeds: Seeds, inference_model: InferenceContext, step: Step) -> RoundResult:
        """One iteration: draw, sample, score, advantages, steps, metrics."""
        state, settings, collector = replace(self.state, weights_version=index), self.config.rl, self.collector
        progress, in_flight = self._progress(state), list(self._in_flight)

        with inference_model() as policy:
            self.health.check_last_update(policy)

            # Draw, sample and score. This runs once, unless `rl.staleness` lets later batches start early.
            for offset in range(len(in_flight), min(settings.staleness + 1, self.rounds - index)):
                state, requests = self._draw(state, offset, seeds)
                sampled = collector.sample(policy, requests, version=index)
                in_flight.append(collector.score(sampled, progress))
            first_draw = collector.gather(policy, in_flight.pop(0), version=index)
            summary = summarize(first_draw.episodes, has_reference=bool(collector.reference))
            self.health.check_kl(first_draw.episodes)
            state = state.after_first_draw(first_draw.episodes).with_scores(first_draw.episodes, settings.curriculum)
            state, rollouts = self._resample(state, first_draw, policy, seeds, progress)
            self.health.observe(rollouts.episodes, summary, is_last=index + 1 == self.rounds)

            # Advantages. PPO's function is `advantages.from_critic`, which subtracts the KL penalty and runs GAE.
            spreads = state.spreads(rollouts.episodes, are_apart := self.evaluator.has_own_scales)
            scales = {name: reward_scale(settings, spread, are_apart) for name, spread in spreads.items()}
            kl_settings = settings_with_kl(settings, state.kl_coef)
            episodes = with_returns(with_rewards(rollouts.episodes, settings, scales), kl_settings)
            if policy.has_value_head:
                episodes = with_scaled_values(episodes, settings, max(scale.std for scale in scales.values()))
            episodes = with_advantages(episodes, self.advantage, kl_settings)
            episodes = with_teacher(episodes, kl_settings, self.config.distill.coef)
            learns = state.has_had_signal or has_signal(episodes, settings, [own.moments for own in spreads.values()])
            batches = self.update.batches(episodes, policy, index, seeds, learns)

        # Steps. Each one's loss is `Update.loss`. None is taken until some rewards have differed, as `learns` says.
        numbered = zip(range(index * self.steps_per_round, self.total_steps), batches, strict=False)
        results = [step(self.update.terms(batch, state.kl_coef, number, seeds)) for number, batch in numbered]

        # Metrics, and the state for the next iteration.
        metrics = update_metrics(results, settings, is_idle=not any(batches))
        metrics |= rollout_metrics(summary, rollouts, state.moments, state.kl_coef, settings)
        metrics |= advantage_metrics(episodes, kl_settings)
        if self.prompts.shows_datasets:
            metrics |= dataset_metrics(first_draw.episodes)
        if settings.curriculum:
            metrics |= state.curriculum.metrics(len(self.prompts))
        if settings.staleness or collector.sampler.is_remote:
            metrics |= off_policy_metrics(episodes, index, settings.importance_cap)
        coef = adapted_kl_coef(state.kl_coef, summary.kl or 0, settings.kl_target, summary.scored, settings.kl_horizon)
        self.state = replace(state, kl_coef=coef, weights_version=index + 1, has_had_signal=learns)
        self._in_flight = in_flight
        logged = [replace(each, score=given.score) for each, given in zip(episodes, rollouts.episodes, strict=True)]
        return RoundResult(metrics, episode_rows(logged, settings, collector.chat))

    def _draw(self, state: State, offset: int, seeds: Seeds) -> tuple[State, list[Request]]:
        """The prompts of the iteration that comes `offset` after this one. After a resume, they are drawn already."""
        settings = self.config.rl
        count, iteration = settings.rollouts // settings.responses_per_prompt, state.weights_version + offset
        fresh = range(state.prompts_drawn, state.prompts_drawn + max(0, (offset + 1) * count - len(state.ahead)))
        state = replace(state, prompts_drawn=fresh.stop, ahead=(*state.ahead, *fresh))
        return self._requests(state, dict(enumerate(state.ahead[offset * count :][:count])), iteration, 0, seeds)

    def _resample(
        self, state: State, rollouts: Rollouts, policy: Policy, seeds: Seeds, progress: TrainerState
    ) -> tuple[State, Rollouts]:
        """Replaces groups that score alike by groups on new prompts, up to `rl.resample` times (Yu et al. 2025)."""
        for _ in range(self.config.rl.resample):
            if not (uniform := uniform_groups(rollouts.episodes)):
                break
            positions = {group: state.prompts_drawn + offset for offset, group in enumerate(uniform)}
            state = replace(state, prompts_drawn=state.prompts_drawn + len(uniform))
            state, requests = self._requests(state, positions, state.weights_version, rollouts.sampled, seeds)
            fresh = self.collector.collect(policy, requests, state.weights_version, progress)
            state = state.with_scores(fresh.episodes, self.config.rl.curriculum)
            groups = by_group(rollouts.episodes) | by_group(fresh.episodes)
            seconds = {phase: spent + fresh.seconds.get(phase, 0.0) for phase, spent in rollouts.seconds.items()}
            rollouts = Rollouts(
                [e for group in groups.values() for e in group], seconds, rollouts.sampled + fresh.sampled
            )
        return state, rollouts

    def _requests(
        self, state: State, positions: dict[int, int], iteration: int, first: int, seeds: Seeds
    ) -> tuple[State, list[Request]]:
        """`positions` holds each group's position in the data order. The rollouts are numbered from `first`."""
        curriculum, indices = state.curriculum.draw(self.prompts, list(positions.values()), seeds)
        requests: list[Request] = []
        for group, index, prompt in zip(positions, indices, self.prompts.take(indices), strict=True):
            for _ in range(self.config.rl.responses_per_prompt):
                generator = seeds.generator("rollout", iteration, first + len(requests))
                requests.append(Request(prompt, generator, group, index))
        return replace(state, curriculum=curriculum), requests

    def _progress(self, state: State) -> TrainerState:
        """How far the run is, for rewards that ask."""
        step, size = min(state.weights_version * self.steps_per_round, self.total_steps), len(self.prompts)
        planned = self.rounds * self.config.rl.rollouts // self.config.rl.responses_per_prompt
        return TrainerState(step, self.total_steps, state.prompts_drawn / size, math.ceil(planned / size))

    def evaluate(self, seeds: Seeds, inference_model: InferenceContext) -> Evaluation:
        with inference_model() as policy:
            self.health.check_last_update(policy)
            episodes = self.evaluator.sample(policy, seeds, self.state.weights_version, self._progress(self.state))
        return self.evaluator.read(episodes, self.state.weights_version, self.health)

    @contextmanager
    def during_round(self) -> Iterator[None]:
        """Every response, epoch and model of an iteration reads an image's features, so they stay until it ends."""
        with ExitStack() as stack:
            for tower in self.towers:
                stack.enter_context(tower.keeping())
            yield

    @property
    def samples_here(self) -> bool:
        return not self.collector.sampler.is_remote

    @property
    def evaluated_examples(self) -> int:
        return len(self.evaluator.prompts)

    def follow_token_budget(self, tokens: int) -> None:
        self.update.token_budget = tokens

    def forget_evaluations(self, rewards_changed: bool = False) -> None:
        self.evaluator.peaks, self.evaluator.ranges = {}, {}
        if rewards_changed:
            self.state = self.state.without_scores()

    def state_dict(self) -> dict[str, Json]:
        return self.state.as_json() | {
            "names": [spec.name for spec in self.prompts.specs],
            "peaks": dict(self.evaluator.peaks),
            "ranges": dict(self.evaluator.ranges),
            "evaluated": self.evaluator.kept_samples,
            "first_variety": self.health.first_variety,
        }

    def load_state_dict(self, state: dict[str, Json]) -> None:
        self._drop_work(seconds=None)
        state = dict(state)
        # A data set's file may have been renamed since.
        renamed = dict(zip(state.pop("names", ()), (str(spec.name) for spec in self.prompts.specs), strict=False))
        self.evaluator.peaks, self.evaluator.kept_samples = dict(state.pop("peaks", {})), state.pop("evaluated", [])
        self.evaluator.ranges = {renamed.get(name, name): own for name, own in state.pop("ranges", {}).items()}
        self.health.restart(state.pop("first_variety", None))
        self.state = State.from_json(state, renamed)
        if not self.config.rl.curriculum:
            self.state.curriculum = self.state.curriculum.without_scores()
        if not self.config.rl.kl_target or not self.state.kl_coef:
            self.state.kl_coef = self.config.rl.kl_coef  # a fixed coefficient is a setting, not state

    def close(self) -> None:
        self._drop_work(seconds=5)
        if self.collector.interaction:
            self.collector.interaction.close()
        if isinstance(self.collector.teacher, ServedTeacher):
            self.collector.teacher.close()

    def _drop_work(self, seconds: float | None) -> None:
        self._in_flight = []
        self.collector.drop_work(seconds)
        self.collector.sampler.close()
