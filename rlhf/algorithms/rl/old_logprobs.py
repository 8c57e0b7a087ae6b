"""The log-probs that an iteration's ratios start from, and a later policy's distance from them.

The sampler's own serve, unless its rounding could reach the clip range. Decoding rounds otherwise than training does.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rlhf.config.schema import Config
from rlhf.data.batching import by_token_budget, micro_batches
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.rollout.episode import Episode
from rlhf.types import Floats
from rlhf.world import World

_NARROW_CLIP = 0.05


def needs_recomputing(config: Config, precision: str) -> bool:
    settings = config.rl
    is_narrow = min(settings.clip_range, settings.clip_range_high or 1) < _NARROW_CLIP
    is_own = not (settings.staleness or config.sampling.server)  # else the trainer has computed them already
    return settings.surrogate == "clipped" and (is_narrow or (is_own and precision in ("bf16", "fp16")))


def recomputed(
    batch: list[Episode], model: LanguageModel, distribution: Distribution, config: Config, world: World
) -> list[Episode]:
    """With the trainer's log-probs, from the micro-batches that its step will have, so that both round alike."""
    replicas = world.size // config.parallel.tensor
    plans = micro_batches([len(episode) for episode in batch], replicas, config.memory.micro_batch_tokens)
    mine = world.share([group for plan in plans for group in plan])
    for _ in range(world.padding_passes(len(mine))):  # a pass may gather weights, so all ranks make as many
        _logprobs([min(batch, key=len)], model, distribution)
    found = [
        zip(group, _logprobs([batch[index] for index in group], model, distribution), strict=True) for group in mine
    ]
    logprobs = dict(pair for own in world.gather([pair for pairs in found for pair in pairs]) for pair in own)
    return [
        replace(
            e,
            logprobs=logprobs[index],
            sampler_logprobs=e.logprobs if e.sampler_logprobs is None else e.sampler_logprobs,
        )
        for index, e in enumerate(batch)
    ]


def kl_since(episodes: Sequence[Episode], model: LanguageModel, distribution: Distribution, budget: int) -> float:
    """An estimate of the KL from the policy that sampled them to `model`, in nats a response."""
    batches = ([episodes[index] for index in group] for group in by_token_budget(list(map(len, episodes)), budget))
    now = sum(float(np.concatenate(_logprobs(batch, model, distribution)).sum()) for batch in batches)
    return (sum(float(episode.logprobs.sum()) for episode in episodes) - now) / len(episodes)


@torch.no_grad()
def _logprobs(episodes: Sequence[Episode], model: LanguageModel, distribution: Distribution) -> list[Floats]:
    logprobs = model([episode.tokens for episode in episodes]).logprobs(distribution).cpu().double()
    return [part.numpy() for part in logprobs.split([len(episode.logprobs) for episode in episodes])]
