"""Samples, scores and compares with the reference. Each rank does its share, and every rank gets the whole."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from reward_models.contract import Reward, TrainerState
from reward_models.reward_set import score
from rlhf.backends import to_device
from rlhf.data.batching import by_token_budget
from rlhf.data.chat import ChatFormat
from rlhf.errors import Diverged
from rlhf.models.language_model import LanguageModel
from rlhf.models.linear import drop_compute_copies
from rlhf.models.offload import FrozenModel
from rlhf.models.policy import Policy
from rlhf.models.prediction import Distribution, Prediction
from rlhf.rollout.divergence import Reference, exact_kl, sampled_kl, truncated_kl
from rlhf.rollout.episode import Episode
from rlhf.rollout.interaction import Interaction, roll_out
from rlhf.rollout.sampling import Sampler, kept_states
from rlhf.rollout.transcript import Transcript
from rlhf.types import Floats, Metrics, Prompt, Tokens
from rlhf.world import World


class LocalReference(FrozenModel):
    model: LanguageModel

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with super().in_use():
            yield
        drop_compute_copies(self.model)  # they are made once an iteration, and the update needs their room

    def predict(self, batch: Sequence[Tokens]) -> Prediction:
        return self.model(batch)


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
    seconds: Metrics = field(default_factory=dict)  # of the latest collection, by phase

    def collect(
        self, policy: Policy, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator], version: int = 0
    ) -> list[Episode]:
        prompts, generators = self.world.share(prompts), self.world.share(generators)
        self.sampler.load_weights(policy.language_model, version)
        with self._timed("generate"):
            transcripts = self.world.locally(lambda: self._sample(prompts, generators))
        samples = [replace(transcript.sample, trainer_state=self.trainer_state) for transcript in transcripts]
        with self._timed("score"):
            scores = score(self.rewards, samples, self.chat, self.world)
        with self._timed("reference"):
            assessed = self.world.locally(lambda: self._assess(policy, transcripts))
        episodes = [
            Episode(each.tokens, each.logprobs, each.versions, sample, earned, *arrays)
            for each, sample, earned, arrays in zip(transcripts, samples, scores, assessed, strict=True)
        ]
        return self.world.collect(episodes)

    def _sample(self, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator]) -> list[Transcript]:
        transcripts, idle = roll_out(self.sampler, self.interaction, prompts, generators, self.poll)
        if not all(np.isfinite(transcript.logprobs).all() for transcript in transcripts):
            raise Diverged("the policy's log-probs are not finite")
        self.seconds |= {"tools": idle} if self.interaction else {}
        return transcripts

    def _assess(self, policy: Policy, transcripts: list[Transcript]) -> list[Floats]:
        """For each its values, KL penalty, KL and the reference's log-probs, as [4, tokens]."""
        groups = by_token_budget([len(transcript.tokens) for transcript in transcripts], self.token_budget)
        with torch.no_grad(), self.reference.in_use() if self.reference else nullcontext():
            tables = [self._table(policy, [transcripts[index] for index in group]) for group in groups]
        found: dict[int, Floats] = {}
        for group, table in zip(groups, tables, strict=True):
            parts = table.cpu().double().split([len(transcripts[index].tokens.targets) for index in group], 1)
            found.update(zip(group, (part.numpy() for part in parts), strict=True))
        return [found[index] for index in range(len(transcripts))]

    def _table(self, policy: Policy, transcripts: list[Transcript]) -> torch.Tensor:
        self.poll()
        responses = [turn for transcript in transcripts for turn in transcript.turns]
        batch, hidden = [transcript.tokens for transcript in transcripts], kept_states(responses)
        if hidden is None and (policy.critic is not None or (self.reference and self.sampler.settings.truncates)):
            hidden = policy.language_model(batch).hidden
        logprobs = [p for response in responses for p in response.logprobs]
        values = to_device(np.zeros(len(logprobs)), self.world.device, torch.float32)
        values = values if hidden is None else policy.values(batch, hidden)
        if not self.reference:
            return torch.stack([values, *[torch.zeros_like(values)] * 3])
        reference, distribution = self.reference.predict(batch), self.sampler.distribution
        if self.kl_under:
            kl = exact_kl(policy.language_model(batch, hidden), reference, self.kl_under)
            return torch.stack([values, kl, kl, torch.zeros_like(kl)])
        if not self.sampler.settings.truncates:
            penalty, kl = sampled_kl(reference, distribution, logprobs)
            return torch.stack([values, penalty, kl, to_device(logprobs, kl.device, torch.float32) - kl])
        if cutoffs := [cutoff for response in responses for cutoff in response.cutoffs]:
            penalty, kl = truncated_kl(policy.language_model(batch, hidden), reference, distribution, cutoffs)
        else:
            penalty = kl = exact_kl(policy.language_model(batch, hidden), reference, distribution)
        theirs = reference.logprobs(distribution) if self.keeps_reference_logprobs else torch.zeros_like(kl)
        return torch.stack([values, penalty, kl, theirs])

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] = time.perf_counter() - start
