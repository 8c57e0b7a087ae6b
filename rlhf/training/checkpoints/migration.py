"""Reads release 0.1's critic, which was one linear layer, into the value head."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from rlhf.algorithms.rl.controls import Moments, reward_divisor
from rlhf.config.schema import RL
from rlhf.models.io.checkpoint import Checkpoint
from rlhf.models.value_head import ValueHead, linear_gain


def tensor_reader(checkpoint: Checkpoint, shapes: Mapping[str, torch.Size]) -> Callable[[str], Tensor]:
    """Returns `checkpoint.tensor`, but for an old critic. `shapes` are those of the parameters that train now."""
    if not checkpoint.has_linear_critic:
        return checkpoint.tensor
    stored, state = checkpoint.state["tensors"], checkpoint.state["algorithm"]
    hidden_size, vocabulary = shapes["critic.score.weight"][1], shapes["critic.token.weight"][0]
    fresh = dict(ValueHead(hidden_size, vocabulary).named_parameters("critic"))
    # The old layer gave the return itself. It becomes the new one's linear part, in deviations from the mean score.
    moments, config = Moments(**state["moments"]), checkpoint.stored_config
    divisor = reward_divisor(config.rl if config else RL(), moments, state.get("first_std"))
    deviation = reward_divisor(RL(scale_reward="running"), moments, None)  # 1 if all scores were equal
    mean, unit = moments.mean / divisor, deviation / divisor * linear_gain(hidden_size)

    def read(key: str) -> Tensor:
        kind, _, name = key.partition("/")
        if name not in fresh:
            return checkpoint.tensor(key)
        if kind != "weight":  # the old moments are those of another loss
            return torch.zeros_like(fresh[name])
        if key not in stored:
            return fresh[name].detach()
        return (checkpoint.tensor(key) - (mean if name.endswith("bias") else 0)) / unit

    return read
