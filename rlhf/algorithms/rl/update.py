"""The loss of one optimizer step in RL: the objective's, the critic's, and the KL and entropy terms."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.base import joint_loss
from rlhf.algorithms.rl import losses
from rlhf.algorithms.rl.objectives import Objective
from rlhf.backends import to_device
from rlhf.config.schema import RL
from rlhf.models.policy import Policy
from rlhf.models.prediction import Distribution
from rlhf.rollout.episode import Episode


@dataclass
class Update:
    policy: Policy
    objective: Objective
    distribution: Distribution
    settings: RL
    max_new_tokens: int

    def weighted(self, batch: list[Episode]) -> list[Episode]:
        """The engine divides by the number of tokens, so any other average is a weight on each."""
        lengths = np.array([len(episode.logprobs) for episode in batch])
        trained = np.array([episode.sample.finished or not self.settings.mask_truncated for episode in batch], int)
        weights = [
            losses.token_weights(lengths, trained, average, self.max_new_tokens) * lengths.sum()
            for average in (self.settings.average, "token")
        ]
        return [replace(episode, weights=pair) for episode, pair in zip(batch, zip(*weights, strict=True), strict=True)]

    def loss(self, episodes: list[Episode]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, batch = self.settings, [episode.tokens for episode in episodes]
        prediction = self.policy.language_model(batch)
        has_kl = settings.kl_in == "loss" and settings.kl_coef > 0
        columns = [
            np.broadcast_arrays(
                e.logprobs,
                e.advantages,
                e.values,
                e.returns,
                e.reference_logprobs if has_kl else 0,
                i,
                *e.weights,
                e.importance(settings.importance_cap),
                e.logprobs if e.sampler_logprobs is None else e.sampler_logprobs,
            )
            for i, e in enumerate(episodes)
        ]
        table = to_device(np.concatenate(columns, 1), prediction.hidden.device, torch.float32)
        old_logprobs, advantages, old_values, returns, reference, episode, weight, entropy_weight = table[:-2]
        importance, sampled = table[-2:]

        def token_losses(logprobs: Tensor, rows: slice) -> tuple[Tensor, dict[str, Tensor]]:
            old = logprobs.detach() if episodes[0].is_current else old_logprobs[rows]
            inputs = losses.LossInputs(logprobs, old, advantages[rows], episode[rows].long())
            values, statistics = self.objective.token_losses(inputs, settings)
            if has_kl:
                values = values + settings.kl_coef * losses.kl_loss(logprobs, old, reference[rows])
            return values * (weight * importance)[rows], statistics

        def entropy(logits: Tensor, rows: slice) -> Tensor:
            shaped = self.distribution.ban_(logits / self.distribution.temperature, prediction.steps[rows])
            return losses.entropies(shaped) @ entropy_weight[rows]

        through_head = prediction.loss if self.objective.by_token else partial(joint_loss, prediction)
        total, logprobs = through_head(self.distribution, lambda *at: token_losses(*at)[0].sum())
        statistics = {
            "losses/policy_loss": total,
            **{f"policy/{name}": values.sum() for name, values in token_losses(logprobs, slice(None))[1].items()},
            "policy/approx_kl": losses.approximate_kl(logprobs, old_logprobs).sum(),
            "policy/sampler_drift": (logprobs - sampled).abs().sum(),
        }
        if settings.entropy_coef:
            statistics["losses/entropy"] = prediction.loss_of_logits(entropy)
            total = total - settings.entropy_coef * statistics["losses/entropy"]
        if self.policy.critic is not None:
            values = self.policy.values(batch, prediction.hidden)
            errors = losses.clipped_value_loss(values, old_values, returns, settings.value_clip_range)
            statistics["losses/value_loss"] = (errors * weight).sum()
            total = total + settings.value_coef * statistics["losses/value_loss"]
        return total, statistics | {"losses/total_loss": total}
