"""The trainer's own log-probs of sampled tokens.

Decoding rounds differently from training. So the ratios start from the sampler's log-probs only where that difference
cannot reach the clip range.
"""

from collections.abc import Sequence

import torch

from rlhf.backends.out_of_memory import each_batch
from rlhf.config.schema import Config
from rlhf.data.batching import by_token_budget, micro_batches
from rlhf.models.language_model import LanguageModel
from rlhf.models.prediction import Distribution
from rlhf.rollout.episode import Episode
from rlhf.types import Floats, Tokens
from rlhf.world import World, gathers_weights

_NARROW_CLIP = 0.05


def needs_recomputing(config: Config, precision: str) -> bool:
    settings = config.rl
    is_narrow = min(settings.clip_range, settings.clip_range_high or 1) < _NARROW_CLIP
    from_sampler = not (settings.staleness or config.sampling.server)  # else the trainer has computed them already
    return settings.surrogate == "clipped" and (is_narrow or (from_sampler and precision in ("bf16", "fp16")))


def recomputed(
    batch: Sequence[list[Tokens]],
    model: LanguageModel,
    distribution: Distribution,
    replicas: int,
    budget: int,
    world: World,
) -> list[Floats]:
    """The log-probs of each item's segments, in the micro-batches that its step will use, so both round alike."""
    if not batch:
        return []
    plans = micro_batches(lengths := [sum(map(len, segments)) for segments in batch], replicas, budget)
    mine = world.share([indices for plan in plans for indices in plan])
    for _ in range(world.padding_passes(len(mine))):  # a pass may gather weights, so all ranks make as many
        _logprobs([batch[lengths.index(min(lengths))]], model, distribution)

    def read(indices: Sequence[int]) -> list[Floats]:
        return _logprobs([batch[index] for index in indices], model, distribution)

    def own_share() -> dict[int, Floats]:
        done = each_batch(read, mine, can_split=not gathers_weights(model))
        return {index: logprobs for indices, results in done for index, logprobs in zip(indices, results, strict=True)}

    found = {index: logprobs for share in world.each(own_share) for index, logprobs in share.items()}
    return [found[index] for index in range(len(batch))]


def kl_since(episodes: Sequence[Episode], model: LanguageModel, distribution: Distribution, budget: int) -> float:
    """An estimate of the KL from the policy that sampled the episodes to `model`, in nats a response."""
    segments = [segment for episode in episodes for segment in episode.segments]
    batches = ([segments[index] for index in indices] for indices in by_token_budget(list(map(len, segments)), budget))
    done = each_batch(lambda batch: _logprobs([list(batch)], model, distribution), batches, not gathers_weights(model))
    now = sum(float(logprobs.sum()) for _, (logprobs,) in done)
    return (sum(float(episode.logprobs.sum()) for episode in episodes) - now) / len(episodes)


@torch.no_grad()
def _logprobs(batch: Sequence[list[Tokens]], model: LanguageModel, distribution: Distribution) -> list[Floats]:
    logprobs = model([segment for segments in batch for segment in segments]).logprobs(distribution).cpu().double()
    return [part.numpy() for part in logprobs.split([sum(len(each.targets) for each in item) for item in batch])]
