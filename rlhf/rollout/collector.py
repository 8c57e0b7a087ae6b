"""Samples, scores and compares with the reference. Each rank does its share, and every rank gets the whole."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from reward_models.contract import Reward, Score, TrainerState
from reward_models.reward_set import score
from rlhf.backends import to_device
from rlhf.data.batching import by_token_budget
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import Diverged, ToolkitError
from rlhf.models.language_model import LanguageModel
from rlhf.models.layers.linear import drop_compute_copies
from rlhf.models.policy import Policy
from rlhf.models.prediction import Distribution, Prediction
from rlhf.models.weights.gathered import ShardedModel
from rlhf.models.weights.offload import FrozenModel
from rlhf.rollout.divergence import Reference, exact_kl, sampled_kl, truncated_kl
from rlhf.rollout.episode import Episode
from rlhf.rollout.executors import Executor
from rlhf.rollout.interaction import Interaction, roll_out
from rlhf.rollout.sampling import Response, Sampler, kept_states
from rlhf.rollout.transcript import Transcript
from rlhf.types import Floats, Metrics, Prompt, Tokens
from rlhf.worker import result_of
from rlhf.world import World, gathers_weights


class LocalReference(FrozenModel):
    model: LanguageModel

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with super().in_use():
            yield
        drop_compute_copies(self.model)  # they are made once an iteration, and the update needs their room

    def predict(self, batch: Sequence[Tokens]) -> Prediction:
        return self.model(batch)


class ShardedReference(ShardedModel):
    def predict(self, batch: Sequence[Tokens]) -> Prediction:
        return self.model(batch)


@dataclass
class InFlight:
    """This rank's share of a batch, whose sampling or scoring may still be under way."""

    version: int
    seconds: Metrics
    scored: futures.Future[tuple[list[Transcript], list[Score]]]


@dataclass
class Collector:
    sampler: Sampler
    reference: Reference | None
    rewards: Sequence[Reward]
    chat: ChatFormat
    world: World
    token_budget: int
    poll: Callable[[], None] = lambda: None
    keeps_reference_logprobs: bool = field(default=False, kw_only=True)
    trainer_state: TrainerState = field(default_factory=TrainerState, kw_only=True)  # for rewards to read
    kl_under: Distribution | None = field(default=None, kw_only=True)  # if not the sampler's
    interaction: Interaction | None = field(default=None, kw_only=True)
    executors: dict[str, Executor] = field(
        default_factory=dict, kw_only=True
    )  # `generate` and `score`, if in the background
    seconds: Metrics = field(default_factory=dict)  # of the latest collection, by phase

    def collect(
        self, policy: Policy, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator], version: int = 0
    ) -> list[Episode]:
        return self.finish(policy, self.start(policy, prompts, generators, version), version)

    def start(
        self, policy: Policy, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator], version: int
    ) -> InFlight:
        """The episodes are sampled by the weights that `policy` has now, whenever that happens."""
        prompts, generators, state = self.world.share(prompts), self.world.share(generators), self.trainer_state
        sampling, scoring = (
            self.executors.get(name, Executor(self.world, self.poll)) for name in ("generate", "score")
        )
        seconds: Metrics = {}
        if self.sampler.settings.server_weights == "nccl":  # they arrive at once, so nothing may be sampling
            sampling.drain()
        with _timed(seconds if self.sampler.is_remote else {}, "weights"):
            self.sampler.load_weights(policy.language_model, version)
        pinned = self.sampler.pinned()

        def sample(world: World, poll: Callable[[], None]) -> list[Transcript]:
            seconds.update({"sampler_waits": sampling.idle_seconds} if "generate" in self.executors else {})
            with _timed(seconds if self.sampler.is_remote else {}, "weights"):
                sampler = pinned(world, poll)
            with _timed(seconds, "generate"):
                transcripts, idle = world.locally(lambda: self._sample(sampler, prompts, generators, poll))
            seconds.update({"tools": idle} if self.interaction else {})
            return transcripts

        def give_scores(world: World, poll: Callable[[], None]) -> tuple[list[Transcript], list[Score]]:
            transcripts = world.locally(sampled.result)
            for transcript in transcripts:
                transcript.sample = replace(transcript.sample, trainer_state=state)
            with _timed(seconds, "score"):
                scores = score(self.rewards, [each.sample for each in transcripts], self.chat, world)
            if self.interaction:
                self.interaction.pool.release(
                    [each.sample.turns.environment for each in transcripts if each.sample.turns]
                )
            return transcripts, scores

        sampled = sampling.submit(sample)
        return InFlight(version, seconds, scoring.submit(give_scores))

    def finish(self, policy: Policy, batch: InFlight, version: int) -> list[Episode]:
        """`version` is that of `policy`, which may have been trained since the start."""
        with _timed(batch.seconds if self.executors else {}, "trainer_waits"):
            transcripts, scores = self.world.locally(lambda: result_of(batch.scored, self.poll))
        is_own = batch.version == version and not self.sampler.is_remote
        with _timed(batch.seconds, "reference"):
            assessed = self.world.locally(lambda: self._assess(policy, transcripts, is_own))
        episodes = []
        for each, earned, (logprobs, *arrays) in zip(transcripts, scores, assessed, strict=True):
            episode = Episode(each.tokens, each.logprobs, each.versions, each.sample, earned, *arrays)
            episodes.append(episode if is_own else replace(episode, logprobs=logprobs, sampler_logprobs=each.logprobs))
        self.seconds = batch.seconds
        return self.world.collect(episodes)

    def drop_work(self, seconds: float | None = None) -> None:
        for stage in self.executors.values():
            stage.drop_work(seconds)
        if self.interaction:
            self.interaction.pool.release()

    def _sample(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        generators: Sequence[np.random.Generator],
        poll: Callable[[], None],
    ) -> tuple[list[Transcript], float]:
        transcripts, idle = roll_out(sampler, self.interaction, prompts, generators, poll)
        if not all(np.isfinite(transcript.logprobs).all() for transcript in transcripts):
            raise Diverged("the policy's log-probs are not finite")
        return transcripts, idle

    def _assess(self, policy: Policy, transcripts: list[Transcript], is_own: bool) -> list[Floats]:
        """For each the policy's log-probs, the values, KL penalty, KL and the reference's log-probs, as [5, tokens]."""
        groups = by_token_budget([len(transcript.tokens) for transcript in transcripts], self.token_budget)
        in_step, tables = gathers_weights(policy) or isinstance(self.reference, ShardedReference), []
        with torch.no_grad(), self.reference.in_use() if self.reference else nullcontext():
            for _ in range(self.world.padding_passes(len(groups)) if in_step else 0):
                self._table(policy, [Tokens.of([0], [0])], [])
            batches = ([transcripts[index] for index in indices] for indices in groups)
            for group in batches:
                if not in_step:  # where a rank that stopped would leave the others waiting
                    self.poll()
                turns = [turn for transcript in group for turn in transcript.turns if is_own]
                try:
                    tables.append(self._table(policy, [transcript.tokens for transcript in group], turns))
                except ToolkitError:  # of a served reference, while the other ranks count on the policy's passes
                    for _ in batches if in_step else ():
                        replace(self, reference=None)._table(policy, [Tokens.of([0], [0])], [])
                    raise
        found: dict[int, Floats] = {}
        for indices, table in zip(groups, tables, strict=True):
            parts = table.cpu().double().split([len(transcripts[index].tokens.targets) for index in indices], 1)
            found.update(zip(indices, (part.numpy() for part in parts), strict=True))
        return [found[index] for index in range(len(transcripts))]

    def _table(self, policy: Policy, batch: list[Tokens], turns: list[Response]) -> Tensor:
        """`turns` are given if these very weights sampled them in this process, so that what they hold can be used."""
        model, distribution, truncates = (
            policy.language_model,
            self.sampler.distribution,
            self.sampler.settings.truncates,
        )
        if turns:
            logprobs = to_device([p for turn in turns for p in turn.logprobs], self.world.device, torch.float32)
            hidden = kept_states(turns)
            if hidden is None and (policy.critic is not None or (self.reference and truncates)):
                hidden = model(batch).hidden
        else:
            hidden, logprobs = (own := model(batch)).hidden, own.logprobs(distribution)
        zeros = torch.zeros_like(logprobs)
        first = [logprobs, zeros if hidden is None else policy.values(batch, hidden)]
        if not self.reference:
            return torch.stack([*first, zeros, zeros, zeros])
        reference = self.reference.predict(batch)
        if self.kl_under:
            kl = exact_kl(model(batch, hidden), reference, self.kl_under)
            return torch.stack([*first, kl, kl, zeros])
        if not truncates:
            penalty, kl = sampled_kl(reference, distribution, logprobs)
            return torch.stack([*first, penalty, kl, logprobs - kl])
        if cutoffs := [cutoff for turn in turns for cutoff in turn.cutoffs]:
            penalty, kl = truncated_kl(model(batch, hidden), reference, distribution, cutoffs)
        else:
            penalty = kl = exact_kl(model(batch, hidden), reference, distribution)
        theirs = reference.logprobs(distribution) if self.keeps_reference_logprobs else zeros
        return torch.stack([*first, penalty, kl, theirs])


@contextmanager
def _timed(seconds: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = seconds.get(phase, 0.0) + time.perf_counter() - start
