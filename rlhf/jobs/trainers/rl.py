import logging
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import nn

from reward_models.deadline import Abandonable
from reward_models.functions import FunctionScorer
from reward_models.metrics import MetricFunction
from reward_models.reward_set import RewardSet
from reward_models.triton import TritonReference
from rlhf.algorithms.base import note_partial_evaluation
from rlhf.algorithms.rl.evaluation import EVAL_PROMPTS, Evaluator, default_eval_size
from rlhf.algorithms.rl.iteration import OnPolicy
from rlhf.algorithms.rl.objective_functions import advantage_function, loss_function
from rlhf.algorithms.rl.update import Update
from rlhf.config.schema import EvalSampling, Model, Sampling
from rlhf.config.show import public_values
from rlhf.data.encoding import Encoder
from rlhf.data.examples import Examples
from rlhf.data.templates.truncation import Side
from rlhf.errors import Problems
from rlhf.jobs.episodes import episode_runner, longest_tools
from rlhf.jobs.job import Job
from rlhf.jobs.preflight.defaults import Defaults, Reader, report_shares, report_tallies, reward_readers, stops_at_cuts
from rlhf.jobs.preflight.inputs import imported_code
from rlhf.jobs.tasks import Tasks
from rlhf.jobs.trainee import Trainee
from rlhf.jobs.trainers.critics import CriticSource
from rlhf.jobs.trainers.servers import Servers
from rlhf.jobs.trainers.teachers import TeacherSource
from rlhf.models.io.checkpoint import rewards_digest
from rlhf.models.language_model import LanguageModel
from rlhf.models.policy import Policy
from rlhf.models.scalar import ScalarModel
from rlhf.models.vision.tower import Tower, share_tower
from rlhf.models.weights.precision import Precision
from rlhf.plugins import import_callable, source_checksum
from rlhf.rollout.collector import Collector
from rlhf.rollout.episode_runner import EpisodeRunner
from rlhf.rollout.executors import BackgroundExecutor
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.rollout.references import LocalReference, Reference, ShardedReference
from rlhf.rollout.sampling import NO_IMAGES, Sampler
from rlhf.rollout.served.sampler import ServedSampler
from rlhf.training import costs
from rlhf.training.model_size import Size
from rlhf.types import Json, Prompt, Tokens

log = logging.getLogger(__name__)

_EVALUATION_KEYS = {*EvalSampling.model_fields, "max_prompt_tokens", "max_turns", "max_episode_tokens"}
_TRIAL_PROMPTS = 4


class RLJob(Job[Prompt]):
    metric_fn: MetricFunction | None = None
    served_reference: TritonReference | None = None
    pretraining: Examples[Tokens] | None = None
    servers: Servers | None = None
    interaction: EpisodeRunner | None = None
    sampler_class: Callable[..., Sampler] = LocalSampler

    @cached_property
    def teacher(self) -> TeacherSource | None:
        return TeacherSource(self.config) if self.config.has_teacher else None

    @cached_property
    def critic(self) -> CriticSource:
        return CriticSource(self.config, self.description)

    @property
    def local_sampling(self) -> Sampling | None:
        settings = self.config.sampling
        return None if settings.sampler or settings.server else settings

    @property
    def compares_distributions(self) -> bool:  # type: ignore[override]
        return self.config.sampling.truncates or bool(self.teacher and not self.teacher.is_served)

    @property
    def extra_passes(self) -> float:  # type: ignore[override]
        return (1 + self.config.uses_reference) / self.config.rl.epochs  # the sampler's and the reference's

    @property
    def max_tokens(self) -> int:
        return self.config.sampling.max_prompt_tokens + self.longest_response

    @property
    def longest_response(self) -> int:
        return max(self.config.sampling.max_new_tokens, self.config.eval_sampling.max_new_tokens)

    @property
    def longest_example(self) -> int:
        if not self.interaction:
            return super().longest_example + self.longest_response
        if self.config.for_episodes("agent"):
            return self.interaction.max_tokens
        settings = self.config.sampling
        turns = settings.max_turns * (self.longest_response + settings.max_observation_tokens)
        # No observation follows the last turn, so its budget covers the text that starts an episode.
        return min(super().longest_example + turns, self.interaction.max_tokens)

    @property
    def encoder(self) -> Encoder[Prompt]:
        if self.interaction:
            return self.interaction.encoder
        return Encoder(self.chat, "rl", self.config.sampling.max_prompt_tokens, side=self.config.train.truncation_side)

    @property
    def rounds(self) -> int:
        return self.config.rl.iterations

    @property
    def critic_size(self) -> int:
        return self.critic.parameters

    @property
    def longest_episode(self) -> int:
        """Held-out prompts count too, and an environment may add to a prompt."""
        if self.interaction:
            return self.interaction.max_tokens
        return max([*self.train.longest, *self.held_out.longest]) + self.longest_response

    @property
    def evaluated(self) -> Examples[Prompt]:
        return self.held_out or self.train

    @property
    def eval_size(self) -> int:
        is_kept = self.checkpoint and self.checkpoint.evaluation.get("eval_size") == EVAL_PROMPTS
        return self.config.train.eval_size or default_eval_size(1 if is_kept else len(self.evaluated.by_dataset()))

    def own_code(self) -> list[Callable[..., Json]]:
        return imported_code(self.config, self.given.functions)

    def choose_lengths(self, defaults: Defaults) -> None:
        config, is_stored = defaults.config, bool(self.checkpoint)
        readers = [] if is_stored else reward_readers(config, config.rewards)
        if not is_stored and (context := self.critic.context):
            readers.append(Reader("the critic", context))
        readers += self.teacher.readers if self.teacher else []
        defaults.for_sampling(readers, longest_tools(config, self.corpus, self.given.functions))
        if Tasks(config, self.corpus).have_own_scales:
            defaults.for_mixed_rewards()
        if self.data.pretraining:
            defaults.for_examples(is_plain_text=not self.data.pretraining.has_conversations)

    def check_settings(self, problems: Problems) -> None:
        settings, batch = self.config.rl, self.config.train.batch_size
        with problems.collect():
            advantage_function(settings), loss_function(settings)
        if name := self.config.sampling.sampler:
            with problems.collect():
                self.sampler_class = import_callable(name, "sampler", ["chat", "end_ids", "settings", "rows"])
        if batch > settings.rollouts:
            problems.add(f"`train.batch_size` ({batch}) is above `rl.rollouts` ({settings.rollouts}). Lower it.")
        if settings.rollouts < self.world.size:
            problems.add(
                f"`rl.rollouts` ({settings.rollouts}) counts all {self.world.size} ranks, so some would idle. Raise it."
            )

    def check_method(self, problems: Problems) -> None:
        config = self.config
        columns, functions, tasks = self.corpus.columns, self.given.functions, Tasks(config, self.corpus)
        tasks.warn_of_unused_rewards()
        self.interaction = episode_runner(config, self.encoder, self.description.context, self.corpus, functions)
        self.trial_prompts = self.corpus.first_examples(self.encoder, _TRIAL_PROMPTS)
        with problems.collect():
            self.reward_set = RewardSet(config.rewards, self.chat, columns, self.world, functions, scopes=tasks.scopes)
            if self.interaction:
                self.interaction.keep_environments(self.reward_set.reads_environments, self.corpus.columns_by_dataset)
            turns = self.interaction.try_out(self.trial_prompts) if self.interaction else ()
            scored = self.reward_set.try_out(self.trial_prompts, turns=turns, threaded=bool(config.rl.staleness))
            self.reward_set.rewards += self.interaction.rewards if self.interaction else []
            if not self.checkpoint and not config.has_teacher:
                self.reward_set.check_datasets(scored, self.corpus.columns_by_dataset)
        if self.given.metric_fn:
            with problems.collect():
                append_eos = any(getattr(reward, "append_eos", False) for reward in config.rewards)
                self.metric_fn = MetricFunction(self.given.metric_fn, self.chat.tokenizer, columns, append_eos)
        if (address := config.rl.reference_triton) and config.uses_reference:
            with problems.collect():
                self.served_reference = TritonReference(
                    address, len(self.chat.tokenizer), self.world.device, config.train.timeout / 2
                )
        if self.teacher:
            with problems.collect():
                self.teacher.check(self.description, self.chat, self.has_images)
        if self.has_images and not getattr(self.sampler_class, "sees_images", False):
            problems.add(f"The data has images. {NO_IMAGES}")
        with problems.collect():
            self.critic.check(self.has_images)

    def check_examples(self) -> None:
        problems = Problems()
        if not self.checkpoint:  # a resumed run keeps its limits
            self.reward_set.check_lengths(self.longest_episode, self.longest_response, problems)
        if (self.critic.context or 2**31) < self.longest_episode:
            problems.add(
                f"`rl.critic` {self.critic.name} must be a reward model with {self.longest_episode} positions."
            )
        if self.teacher and (self.teacher.context or 2**31) < self.longest_episode:
            problems.add(
                f"The teacher reads {self.teacher.context:,} tokens, and an episode may have {self.longest_episode:,}. "
                "Lower the limits under `sampling`."
            )
        if self.config.sampling.server:
            self.servers = Servers(self.config, self.description, self.chat, self.world, self.longest_episode)
            with problems.collect():
                self.servers.check(problems)
        problems.raise_any()
        for prompts in (self.train, self.held_out):
            self.reward_set.check_records(prompts, prompts.key)
        if corpus := self.data.pretraining:
            limit = min(self.config.train.max_tokens, self.description.context or 2**31)
            side: Side = "none" if self.config.train.truncation_side == "none" else "left"
            self.pretraining, _ = corpus.split(Encoder[Tokens](self.chat, "sft", limit, side=side))
            report_tallies(corpus, self.chat, self.config, "sft")
            report_shares(self.pretraining)

    def estimate(self, setup: costs.Setup) -> costs.Estimate:
        frozen = [
            Size.of(scorer.description.config, Model(), has_head=False).total
            * (2 if setup.on_gpu and scorer.spec.precision in ("bf16", "fp16") else 4)
            for scorer in self.reward_set.classifiers
        ]
        estimate = costs.estimate_memory(
            self.config, self.size, setup, self.longest_example, samples=True, frozen=frozen, critic=self.critic_size
        )
        estimate = self.with_vision(estimate, setup)
        return self.teacher.add_to(estimate, self.config, setup) if self.teacher else estimate

    def evaluation_settings(self, algorithm: OnPolicy) -> dict[str, Json]:  # type: ignore[override]
        scorers = [reward.scorer for reward in self.reward_set.rewards if not reward.watched]
        code = [scorer.function for scorer in scorers if isinstance(scorer, FunctionScorer)]
        code += self.interaction.code if self.interaction else []
        rewards = {"rewards": rewards_digest(public_values(self.config))}
        rewards |= self.world.on_main(
            lambda: {"reward code": zlib.crc32(repr(list(map(source_checksum, code))).encode())}
        )
        if self.checkpoint:
            then = {key: self.checkpoint.evaluation.get(key, value) for key, value in rewards.items()}
            # A reward whose code changed but whose scores did not counts as the same reward.
            if then != rewards and algorithm.evaluator.scores_as_before(
                self.checkpoint.state["algorithm"].get("evaluated", [])
            ):
                rewards = then
        sampling = self.config.eval_sampling.model_dump(include=_EVALUATION_KEYS)
        return super().evaluation_settings(algorithm) | sampling | rewards | self.world.on_main(self._deciding_reward)

    def _deciding_reward(self) -> dict[str, Json]:
        """An evaluation-only reward may change freely, unless it selects the best checkpoint."""
        for spec, reward in zip(public_values(self.config)["rewards"], self.reward_set.rewards, strict=False):
            if reward.watched and reward.name == self.config.train.best_by:
                code = source_checksum(reward.scorer.function) if isinstance(reward.scorer, FunctionScorer) else None
                return {"train.best_by": [rewards_digest({"rewards": [spec | {"use": "train"}]}), code]}
        return {}

    def load_reward_models(self) -> None:
        self.reward_set.load(self.config.memory, self.trial_prompts)

    def build(self, trainee: Trainee) -> OnPolicy:
        config, memory = self.config, self.config.memory
        reference = (self.served_reference or self._reference(trainee)) if config.uses_reference else None
        policy = self._policy(trainee.trainable(), trainee.precision)
        policy = policy if trainee.lazy else policy.to(self.world.device)
        executors: dict[str, BackgroundExecutor] = {}
        if config.rl.staleness:
            names = ["generate", "score"] if self.servers else ["score"]
            executors = {name: BackgroundExecutor(name, self.world, config.train.timeout) for name in names}
        for reward in self.reward_set.rewards:
            reward.run = Abandonable(self.world.backend.adopt_thread) if executors else self.stop.run_interruptibly
        if self.servers:
            self.sampler_class = partial(ServedSampler, self.servers.pool())
        sampler = self.sampler_class(self.chat, self.description.end_ids, config.sampling, memory.decode_rows)
        collector = Collector(
            sampler,
            reference,
            [reward for reward in self.reward_set.rewards if not reward.watched],
            self.chat,
            self.world,
            memory.micro_batch_tokens,
            self.stop.poll,
            keeps_reference_logprobs=config.rl.kl_in == "loss",
            replays_routing=config.rl.replay_routing,
            interaction=self.interaction,
            executors=executors,
        )
        if self.teacher and self.teacher.is_served:
            collector.teacher = self.teacher.connect(self.world, self.stop.poll)
        elif self.teacher:
            collector.teacher = self.teacher.load(trainee, self.world, self.stays_on_disk)
        update = Update(config, policy, sampler.distribution, self.world, trainee.precision.name, self.pretraining)
        algorithm = OnPolicy(config, self.train, collector, update, self._evaluator(collector))
        algorithm.towers = self._towers(policy, [reference, collector.teacher])
        return algorithm

    def _towers(self, policy: Policy, frozen: list[object]) -> list[Tower]:
        """Returns the distinct vision towers, after the critic and the reward models have shared what they can."""
        scalars = [policy.critic, *(scorer.frozen.model for scorer in self.reward_set.classifiers)]
        for scalar in scalars if self.has_images else ():
            if isinstance(scalar, ScalarModel):
                share_tower(scalar.model, self.description.tower)
        wrappers = [policy.language_model, *scalars, *(getattr(each, "model", None) for each in frozen)]
        found = (getattr(getattr(wrapper, "model", None), "tower", None) for wrapper in wrappers)
        return list(dict.fromkeys(filter(None, found)))

    def _evaluator(self, collector: Collector) -> Evaluator:
        config, available, size = self.config, self.evaluated, self.eval_size
        if self.held_out:
            note_partial_evaluation(size, len(self.held_out))
        else:
            log.info("No prompts are held out, so evaluation uses training prompts.")
        watched = [reward for reward in self.reward_set.rewards if reward.watched]
        collector = replace(
            collector, rewards=[*collector.rewards, *watched], replays_routing=False, sums_teacher_kl=True
        )
        if config.eval_sampling != config.sampling:
            # A low temperature would magnify the KL, so the KL is still measured at the training temperature.
            own = self.sampler_class(
                self.chat, self.description.end_ids, config.eval_sampling, config.memory.decode_rows
            )
            collector = replace(collector, sampler=own, kl_distribution=collector.sampler.distribution)
        return Evaluator(
            config,
            available.take(available.for_evaluation(size)),
            collector,
            self.metric_fn,
            stops_at_cuts(self.choices, config, self.chat),
            self.corpus.shows_datasets,
            Tasks(config, self.corpus).have_own_scales,
        )

    def starting_model(self, trainee: Trainee) -> nn.Module:
        return self._policy(super().starting_model(trainee), trainee.precision)  # type: ignore[arg-type]

    def _reference(self, trainee: Trainee) -> Reference:
        offload = self.config.memory.offload_reference
        if trainee.lazy:
            return ShardedReference(trainee.stored_copy(), trainee.precision.weight_dtype, self.world, offload)
        # Frozen weights are shared, unless the reference is offloaded or the engine is about to shard them.
        share = not offload and not self.engine_choice.shards_weights
        model = trainee.frozen_copy(share, torch.device("cpu") if offload else None)
        if self.config.model.train_vision and self.description.tower and not offload:
            self.description.tower.adopt(model.model)
        return LocalReference(model, self.world.device, offload)

    def _policy(self, language_model: LanguageModel, precision: Precision) -> Policy:
        return Policy(language_model, self.critic.build(precision, bool(self.config.memory.gradient_checkpointing)))
