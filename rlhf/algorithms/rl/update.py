"""From episodes to the loss: shuffle them into batches, cut those into training sequences, and compute the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import Term, joint_loss, with_balancing
from rlhf.algorithms.rl import losses
from rlhf.algorithms.rl.objective_functions import loss_function
from rlhf.algorithms.rl.old_logprobs import needs_recomputing, recomputed
from rlhf.algorithms.supervised.sft import language_model_term
from rlhf.backends import to_device
from rlhf.config.schema import RL, Config
from rlhf.data.examples import Examples
from rlhf.data.order import Seeds
from rlhf.models.policy import Policy
from rlhf.models.prediction import Distribution
from rlhf.rollout.episode import Episode, by_group, importance_weights
from rlhf.types import Floats, Tokens
from rlhf.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingSequence:
    """What an engine puts into a micro-batch: one segment, or all of an episode's if the loss needs them together."""

    episode: Episode
    segments: list[Tokens]
    rows: slice  # its tokens in the episode's arrays
    old_logprobs: Floats  # the denominator of the ratio
    weight: float  # of each of its tokens in the loss; 1 under the default average
    entropy_weight: float
    is_current: bool = False  # no weight has changed since sampling, so its ratios are exactly 1

    def __len__(self) -> int:
        return sum(map(len, self.segments))


class TokenInputs(NamedTuple, Generic[T]):
    """What the loss reads of each chosen token. Each field is [tokens]."""

    old_logprobs: T
    advantages: T
    old_values: T  # this and `returns` are in the units of the critic's output
    returns: T
    reference_logprobs: T
    sequence: T  # its position in the micro-batch
    weight: T
    entropy_weight: T
    importance: T  # corrects for a sampler whose log-probs differ from `old_logprobs`; otherwise 1
    sampled_logprobs: T


def training_sequences(batch: Sequence[Episode], config: Config) -> list[TrainingSequence]:
    """The sequences of one optimizer step. An episode's segments all train on that episode's advantages."""
    settings = config.rl
    lengths = np.array([len(episode.logprobs) for episode in batch], int)
    trained = np.array([episode.sample.finished or not settings.mask_truncated for episode in batch], int)
    if not trained.any():
        return []
    # The engine divides by the number of tokens, so any other average is a weight on each token.
    longest = config.sampling.max_new_tokens * (config.sampling.max_turns if config.has_turns else 1)
    weights = losses.token_weights(lengths, trained, settings.average, longest) * lengths.sum()
    entropy_weights = losses.token_weights(lengths, trained, "token", longest) * lengths.sum()

    sequences = []
    for episode, weight, entropy_weight in zip(batch, weights, entropy_weights, strict=True):
        rows = slice(0, 0)
        for segments in [[each] for each in episode.segments] if settings.loss_is_per_token else [episode.segments]:
            rows = slice(rows.stop, rows.stop + sum(len(segment.targets) for segment in segments))
            sequences.append(TrainingSequence(episode, segments, rows, episode.logprobs[rows], weight, entropy_weight))
    return sequences


class Update:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        distribution: Distribution,
        world: World,
        precision: str,
        pretraining: Examples[Tokens] | None,
    ) -> None:
        self.config, self.policy, self.distribution, self.world = config, policy, distribution, world
        self.pretraining, self.policy_loss = pretraining, loss_function(config.rl)
        self.recomputes_logprobs = needs_recomputing(config, precision)
        self.token_budget = config.memory.micro_batch_tokens  # the engine's

    def batches(
        self, episodes: list[Episode], policy: Policy, iteration: int, seeds: Seeds, learns: bool
    ) -> list[list[TrainingSequence]]:
        """One batch for each optimizer step. They hold no unscored episodes, and are all empty unless `learns`."""
        size, epochs, groups = self.config.train.batch_size, self.config.rl.epochs, list(by_group(episodes).values())

        def shuffled(epoch: int) -> list[list[TrainingSequence]]:
            # Groups stay together, since responses in one micro-batch share the pass over their prompt.
            order = seeds.generator("minibatches", iteration, epoch).permutation(len(groups))
            mixed = [episode for index in order for episode in groups[index]]
            batches = (mixed[start : start + size] for start in range(0, len(mixed), size))
            return [training_sequences([e for e in each if e.is_trained and learns], self.config) for each in batches]

        def with_trainer_logprobs(batch: list[TrainingSequence]) -> list[TrainingSequence]:
            segments, replicas = [each.segments for each in batch], self.world.size // self.config.parallel.tensor
            model = policy.language_model
            found = recomputed(segments, model, self.distribution, replicas, self.token_budget, self.world)
            return [replace(sequence, old_logprobs=old) for sequence, old in zip(batch, found, strict=True)]

        if not self.recomputes_logprobs:
            return [batch for epoch in range(epochs) for batch in shuffled(epoch)]
        # Every epoch has the same batches, since another batch would round differently.
        first, *others = shuffled(0)
        first = with_trainer_logprobs(first) if epochs > 1 else first  # the first step is its own baseline
        batches = [first, *map(with_trainer_logprobs, others)] * epochs
        return [[replace(sequence, is_current=True) for sequence in first], *batches[1:]]

    def terms(self, batch: list[TrainingSequence], kl_coef: float, step: int, seeds: Seeds) -> list[Term]:
        """The loss of one optimizer step, in the form that an engine takes."""
        if not batch:
            return []
        model, settings = self.policy.language_model, self.config.rl.model_copy(update={"kl_coef": kl_coef})
        terms = []
        if self.pretraining:
            size = settings.ptx.batch_size or self.config.train.batch_size
            texts = self.pretraining.take(self.pretraining.draw(seeds, "pretraining", step * size, size))
            terms.append(language_model_term(model, texts, "losses/ptx_loss", settings.ptx.coef))
        # The term that uses every parameter goes last, where the engines expect all gradients.
        term = Term(batch, partial(self.loss, settings), count=sum(len(sequence.old_logprobs) for sequence in batch))
        return [*terms, with_balancing(term, model.model)]

    def loss(self, settings: RL, micro_batch: list[TrainingSequence]) -> tuple[Tensor, dict[str, Tensor]]:
        """The policy loss, the entropy bonus and the value loss, summed over the micro-batch's chosen tokens."""
        segments = [segment for sequence in micro_batch for segment in sequence.segments]
        prediction = self.policy.language_model(segments)
        given = _token_inputs(micro_batch, settings, prediction.hidden.device)

        def token_losses(logprobs: Tensor, rows: slice) -> tuple[Tensor, dict[str, Tensor]]:
            old = logprobs.detach() if micro_batch[0].is_current else given.old_logprobs[rows]
            inputs = losses.LossInputs(logprobs, old, given.advantages[rows], given.sequence[rows].long())
            per_token, statistics = self.policy_loss(inputs, settings)  # by default `losses.policy_loss`
            if settings.kl_in == "loss" and settings.kl_coef > 0:
                per_token = per_token + settings.kl_coef * losses.kl_loss(logprobs, old, given.reference_logprobs[rows])
            return per_token * (given.weight * given.importance)[rows], statistics

        def entropy(logits: Tensor, rows: slice) -> Tensor:
            shaped = self.distribution.ban_(logits / self.distribution.temperature, prediction.steps[rows])
            return losses.entropies(shaped) @ given.entropy_weight[rows]

        # The output head computes its logits in chunks, and calls back with the log-probs of each chunk's `rows`.
        through_head = prediction.loss if settings.loss_is_per_token else partial(joint_loss, prediction)
        total, logprobs = through_head(self.distribution, lambda logprobs, rows: token_losses(logprobs, rows)[0].sum())
        statistics = {
            "losses/policy_loss": total,
            **{f"policy/{name}": values.sum() for name, values in token_losses(logprobs, slice(None))[1].items()},
            "policy/approx_kl": losses.approximate_kl(logprobs, given.old_logprobs).sum(),
            "policy/sampler_drift": (logprobs - given.sampled_logprobs).abs().sum(),
        }
        if prediction.rerouted is not None:
            statistics["policy/rerouted"] = prediction.rerouted.sum(dtype=torch.float32)
        if settings.entropy_coef:
            statistics["losses/entropy"] = prediction.loss_of_logits(entropy)
            total = total - settings.entropy_coef * statistics["losses/entropy"]
        if self.policy.critic is not None:
            answers = [sequence.episode.answer for sequence in micro_batch for _ in sequence.segments]
            values = self.policy.values(segments, prediction.hidden, answers)
            clip = settings.value_clip_range and settings.value_clip_range / micro_batch[0].episode.value_scale.std
            errors = losses.clipped_value_loss(values, given.old_values, given.returns, clip)
            statistics["losses/value_loss"] = (errors * given.weight).sum()
            total = total + settings.value_coef * statistics["losses/value_loss"]
        return total, statistics | {"losses/total_loss": total}


def _token_inputs(micro_batch: list[TrainingSequence], settings: RL, device: torch.device) -> TokenInputs[Tensor]:
    """Stacks all the fields, so that they reach the device in one transfer."""
    stacked = []
    for position, sequence in enumerate(micro_batch):
        episode, rows, old = sequence.episode, sequence.rows, sequence.old_logprobs
        mean, std = episode.value_scale
        inputs = TokenInputs[Floats | float](
            sequence=position,
            old_logprobs=old,
            sampled_logprobs=episode.sampled_logprobs[rows],
            reference_logprobs=episode.reference_logprobs[rows],
            importance=importance_weights(old, episode.sampled_logprobs[rows], settings.importance_cap),
            advantages=episode.advantages[rows],
            old_values=(episode.values[rows] - mean) / std,
            returns=(episode.returns[rows] - mean) / std,
            weight=sequence.weight,
            entropy_weight=sequence.entropy_weight,
        )
        stacked.append(np.broadcast_arrays(*inputs))
    return TokenInputs(*to_device(np.concatenate(stacked, 1), device, torch.float32))
