"""Turns prompts into episodes: sample, score, then add values and the KL penalty. Each rank does its share."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from reward_models.contract import Reward, Score, TrainerState
from reward_models.reward_set import score
from rlhf.backends import to_device
from rlhf.backends.out_of_memory import each_batch
from rlhf.data.batching import by_token_budget
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import BadSettings, Diverged, ToolkitError
from rlhf.models.language_model import with_routes_of
from rlhf.models.policy import Policy
from rlhf.models.prediction import Distribution
from rlhf.models.vision.tower import tower_of
from rlhf.rollout.divergence import exact_kl, truncated_kl
from rlhf.rollout.episode import Episode
from rlhf.rollout.episode_runner import EpisodeRunner, roll_out
from rlhf.rollout.executors import BackgroundExecutor, Work
from rlhf.rollout.reference_answer import answer_ids
from rlhf.rollout.references import LocalReference, Reference, ShardedReference
from rlhf.rollout.sampling import Response, Sampler, kept_states
from rlhf.rollout.served.teacher import ServedTeacher
from rlhf.rollout.transcript import Segment, Transcript
from rlhf.types import Floats, Ints, Metrics, Prompt, Tokens
from rlhf.worker import result_of
from rlhf.world import World, gathers_weights

T = TypeVar("T")
_NO_ANSWER = np.empty(0, int)


class Request(NamedTuple):
    """One rollout to be sampled."""

    prompt: Prompt
    generator: np.random.Generator
    group: int
    prompt_index: int = 0


@dataclass(frozen=True)
class Pending(Generic[T]):
    """This rank's share of a batch. With `rl.staleness`, its results may still be on their way."""

    requests: Sequence[Request]
    version: int  # of the weights that sample it
    seconds: Metrics
    results: futures.Future[list[T]]


@dataclass(frozen=True)
class Rollouts:
    """The episodes of all ranks, group after group."""

    episodes: list[Episode]
    seconds: Metrics  # by phase
    sampled: int  # counts the episodes that were replaced, too


class TokenStats(NamedTuple, Generic[T]):
    """The fields of an `Episode` that come from the models. Each is [tokens]."""

    logprobs: T
    values: T
    penalty: T
    kl: T
    reference_logprobs: T
    teacher_kl: T


@dataclass
class Collector:
    sampler: Sampler
    reference: Reference | None
    rewards: Sequence[Reward]
    chat: ChatFormat
    world: World
    token_budget: int
    poll: Callable[[], None] = lambda: None
    keeps_reference_logprobs: bool = False
    replays_routing: bool = False
    kl_distribution: Distribution | None = None  # if the KL is not measured under the sampler's
    interaction: EpisodeRunner | None = None
    executors: dict[str, BackgroundExecutor] = field(default_factory=dict)  # for `generate` and `score`
    teacher: Reference | ServedTeacher | None = None
    sums_teacher_kl: bool = False  # over the vocabulary, which has less noise than the sampled token's estimate

    def sample(self, policy: Policy, requests: Sequence[Request], version: int) -> Pending[Transcript]:
        """Samples from the weights that `policy` has now, even if that happens later in the background."""
        if images := [each.image for request in requests for each in request.prompt.images]:
            tower_of(policy.language_model.model).spread(images, self.world)
        requests, executor, seconds = self.world.share(requests), self.executors.get("generate"), Metrics()
        prompts, generators = [each.prompt for each in requests], [each.generator for each in requests]
        weight_seconds = seconds if self.sampler.is_remote else {}
        if executor and self.sampler.settings.server_weights == "nccl":  # these weights take effect at once
            executor.drain()
        needs_logits = bool(self.reference and (self.kl_distribution or self.sampler.settings.truncates))
        needs_logits |= bool(self.teacher and self.sums_teacher_kl)
        self.sampler.keeps_states = policy.critic is not None or needs_logits
        with _timed(weight_seconds, "weights"):
            self.sampler.load_weights(policy.language_model, version)
        pinned = self.sampler.pinned()

        def work(world: World, poll: Callable[[], None]) -> list[Transcript]:
            if executor:
                seconds["sampler_waits"] = executor.idle_seconds
            with _timed(weight_seconds, "weights"):
                sampler = pinned(world, poll)
            with _timed(seconds, "generate"):
                transcripts, idle = world.locally(
                    lambda: _finite(*roll_out(sampler, self.interaction, prompts, generators, poll))
                )
            if self.interaction:
                seconds["tools"] = idle
            return transcripts

        return Pending(requests, version, seconds, self._submit("generate", work))

    def score(self, sampled: Pending[Transcript], trainer_state: TrainerState) -> Pending[tuple[Transcript, Score]]:
        def work(world: World, poll: Callable[[], None]) -> list[tuple[Transcript, Score]]:
            transcripts = [
                replace(each, sample=replace(each.sample, trainer_state=trainer_state))
                for each in world.locally(sampled.results.result)
            ]
            samples = [transcript.sample for transcript in transcripts]
            with _timed(sampled.seconds, "score"):
                scores = score(self.rewards, samples, self.chat, world)
            if self.interaction:
                self.interaction.release([sample.turns.environment for sample in samples if sample.turns])
            return list(zip(transcripts, scores, strict=True))

        return Pending(sampled.requests, sampled.version, sampled.seconds, self._submit("score", work))

    def gather(self, policy: Policy, batch: Pending[tuple[Transcript, Score]], version: int) -> Rollouts:
        """Waits for the batch, adds values and the KL penalty, and gives every rank all the episodes."""
        with _timed(batch.seconds if self.executors else {}, "trainer_waits"):
            scored = self.world.locally(lambda: result_of(batch.results, self.poll))
        is_on_policy = batch.version == version and not self.sampler.is_remote
        segments = [segment for transcript, _ in scored for segment in transcript.segments]
        answers = [self._answer(policy, transcript) for transcript, _ in scored]
        repeated = [answer for (each, _), answer in zip(scored, answers, strict=True) for _ in each.segments]
        is_served = any(model and not _if_local(model) for model in (self.reference, self.teacher))
        if is_served and any(self.world.gather(any(segment.tokens.images for segment in segments))):
            raise BadSettings.everywhere("An episode has an image, which a served reference or teacher does not get.")
        for segment in segments if self.replays_routing else ():
            segment.tokens = replace(segment.tokens, routes=segment.routes())
        with _timed(batch.seconds, "reference"):
            by_segment = iter(
                self.world.locally(lambda: self._logprobs_and_values(policy, segments, repeated, is_on_policy))
            )
        episodes = []
        for (transcript, earned), request, answer in zip(scored, batch.requests, answers, strict=True):
            own = list(itertools.islice(by_segment, len(transcript.segments)))
            stats = TokenStats(*(np.hstack(own) if own else np.empty((len(TokenStats._fields), 0))))
            episode = Episode(
                segments=[segment.tokens for segment in transcript.segments],
                group=request.group,
                prompt_index=request.prompt_index,
                sample=transcript.sample,
                score=earned,
                versions=transcript.versions,
                logprobs=transcript.logprobs if is_on_policy else stats.logprobs,
                values=stats.values,
                penalty=stats.penalty,
                kl=stats.kl,
                reference_logprobs=stats.reference_logprobs,
                sampler_logprobs=None if is_on_policy else transcript.logprobs,
                answer=answer,
            )
            episodes.append(self._graded(episode, stats.teacher_kl) if self.teacher else episode)
        episodes = self.world.collect(episodes)
        return Rollouts(episodes, batch.seconds, len(episodes))

    def collect(self, policy: Policy, requests: Sequence[Request], version: int, state: TrainerState) -> Rollouts:
        """Runs the three steps above in a row."""
        return self.gather(policy, self.score(self.sample(policy, requests, version), state), version)

    def drop_work(self, seconds: float | None = None) -> None:
        for executor in self.executors.values():
            executor.drop_work(seconds)
        if self.interaction:
            self.interaction.release()

    def _submit(self, name: str, work: Work[T]) -> futures.Future[T]:
        """Runs `work` in the background if that step has an executor, and otherwise right now."""
        if name in self.executors:
            return self.executors[name].submit(work)
        (future := futures.Future[T]()).set_result(work(self.world, self.poll))
        return future

    def _graded(self, episode: Episode, teacher_kl: Floats) -> Episode:
        """An episode that no reward applies to scores minus its KL a token, by which it is ranked and reported."""
        episode = replace(episode, teacher_kl=teacher_kl)
        if episode.sample.failure or any(each.scores(episode.dataset) and not each.watched for each in self.rewards):
            return episode
        per_token = np.pad([-teacher_kl.mean()], (len(teacher_kl) - 1, 0))
        return replace(
            episode, score=replace(episode.score, per_token=per_token, scored=True), is_scored_by_teacher=True
        )

    def _answer(self, policy: Policy, transcript: Transcript) -> Ints:
        return answer_ids(transcript.sample.prompt.record, self.chat) if policy.has_value_head else _NO_ANSWER

    @torch.no_grad()
    def _logprobs_and_values(
        self, policy: Policy, segments: list[Segment], answers: list[Ints], is_on_policy: bool
    ) -> list[TokenStats[Floats]]:
        micro_batches = by_token_budget([len(segment.tokens) for segment in segments], self.token_budget)
        frozen = [model for model in (self.reference, self.teacher) if model]
        # Each pass over sharded weights is a collective, so all ranks must make as many.
        in_lockstep = gathers_weights(policy) or any(isinstance(each, ShardedReference) for each in frozen)
        dummy, on_device = [Tokens.of([0], [0])], list[tuple[Sequence[int], Tensor]]()

        def forward(indices: Sequence[int]) -> Tensor:
            if not in_lockstep:
                self.poll()
            turns = [turn for index in indices for turn in segments[index].turns] if is_on_policy else []
            batch = [segments[index].tokens for index in indices]
            stats, batch = self._forward(policy, batch, [answers[index] for index in indices], turns)
            for index, tokens in zip(indices, batch, strict=True):
                segments[index].tokens = tokens
            return torch.stack(stats)

        # The passes that only keep the ranks in step ask no server.
        local = replace(self, reference=_if_local(self.reference), teacher=_if_local(self.teacher))
        with ExitStack() as stack:
            for model in frozen:
                stack.enter_context(model.in_use())
            for _ in range(self.world.padding_passes(len(micro_batches)) if in_lockstep else 0):
                local._forward(policy, dummy, [_NO_ANSWER], [])
            try:
                for done in each_batch(forward, micro_batches, can_split=not in_lockstep):
                    on_device.append(done)
            except ToolkitError:  # a server failed, and the other ranks still need this one's passes
                for _ in micro_batches[len(on_device) + 1 :] if in_lockstep else ():
                    local._forward(policy, dummy, [_NO_ANSWER], [])
                raise
        found = {}
        for indices, stacked in on_device:
            parts = stacked.cpu().double().split([len(segments[index].tokens.targets) for index in indices], 1)
            found.update({index: TokenStats(*part.numpy()) for index, part in zip(indices, parts, strict=True)})
        return [found[index] for index in range(len(segments))]

    def _forward(
        self, policy: Policy, batch: list[Tokens], answers: list[Ints], turns: list[Response]
    ) -> tuple[TokenStats[Tensor], list[Tokens]]:
        """`turns` are given if these weights sampled them here. Their log-probs and hidden states then save a pass.

        Also returns the batch. If the sampler reported no routes, it now has those of the pass that gave the log-probs.
        """
        model, distribution = policy.language_model, self.sampler.distribution
        truncates = self.sampler.settings.truncates
        if turns:
            logprobs = to_device([p for turn in turns for p in turn.logprobs], self.world.device, torch.float32)
            hidden = kept_states(turns)
            needs_logits = (self.reference and truncates) or (self.teacher and self.sums_teacher_kl)
            if hidden is None and (policy.critic is not None or needs_logits):
                hidden = model(batch).hidden
        else:
            prediction = model(batch)
            hidden, logprobs = prediction.hidden, prediction.logprobs(distribution)
            batch = with_routes_of(batch, prediction) if self.replays_routing else batch
        penalty = kl = teacher_kl = reference_logprobs = zeros = torch.zeros_like(logprobs)
        values = zeros if hidden is None else policy.values(batch, hidden, answers)

        unrouted = [replace(tokens, routes=None) for tokens in batch]  # the other models route themselves
        if self.teacher and not isinstance(self.teacher, ServedTeacher):
            teacher = self.teacher.predict(unrouted)
            if self.sums_teacher_kl:
                teacher_kl = exact_kl(model(batch, hidden), teacher, self.kl_distribution or distribution)
            else:
                teacher_kl = logprobs - teacher.logprobs(distribution)

        if self.reference:
            reference = self.reference.predict(unrouted)
            if self.kl_distribution:
                penalty = kl = exact_kl(model(batch, hidden), reference, self.kl_distribution)
            elif not truncates:
                penalty = kl = logprobs - reference.logprobs(distribution)
                reference_logprobs = logprobs - kl
            else:
                if cutoffs := [cutoff for turn in turns for cutoff in turn.cutoffs]:
                    penalty, kl = truncated_kl(model(batch, hidden), reference, distribution, cutoffs)
                else:
                    penalty = kl = exact_kl(model(batch, hidden), reference, distribution)
                if self.keeps_reference_logprobs:
                    reference_logprobs = reference.logprobs(distribution)
        if isinstance(self.teacher, ServedTeacher):  # last, so that its failure leaves no pass half done
            own = model(batch, hidden).logprobs(self.kl_distribution) if self.kl_distribution else logprobs
            teacher_kl = own - self.teacher.logprobs(batch)
        return TokenStats(logprobs, values, penalty, kl, reference_logprobs, teacher_kl), batch


def _if_local(model: object) -> Reference | None:
    return model if isinstance(model, LocalReference | ShardedReference) else None


def _finite(transcripts: list[Transcript], idle_seconds: float) -> tuple[list[Transcript], float]:
    if not all(np.isfinite(transcript.logprobs).all() for transcript in transcripts):
        raise Diverged("the policy's log-probs are not finite")
    return transcripts, idle_seconds


@contextmanager
def _timed(seconds: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - start
