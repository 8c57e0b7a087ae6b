"""The reference for the gated delta rule (Yang et al. 2024), which is Qwen3.5's linear attention.

Each head keeps a matrix S of [key size, value size]. A token first decays it, then moves the value that S holds for its
key a share `beta` of the way to its own value, and then reads S with its query.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf import backends
from rlhf.backends.attention import by_similar_length

CHUNK = 64


class DeltaInputs(NamedTuple):
    """Tokens come first. Several value heads may share a query and key head."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor  # [tokens, value heads], as is `beta`
    beta: Tensor

    def normalised(self) -> "DeltaInputs":
        """Returns them in fp32, with unit keys and scaled unit queries for each value head."""
        sharing, scale = self.value.shape[1] // self.key.shape[1], self.key.shape[2] ** -0.5
        query, key = (_unit(part.float()).repeat_interleave(sharing, 1) for part in (self.query, self.key))
        return DeltaInputs(query * scale, key, *(part.float() for part in self[2:]))


def step_(states: Tensor, inputs: DeltaInputs) -> Tensor:
    """Advances `states` [tokens, heads, key size, value size] by one token each, and returns what the queries read."""
    query, key, value, log_decay, beta = inputs.normalised()
    states.mul_(log_decay.exp()[..., None, None])
    change = (value[:, :, None] - key[:, :, None] @ states) * beta[..., None, None]
    return (query[:, :, None] @ states.addcmul_(key[..., None], change)).squeeze(2).to(inputs.value.dtype)


def scan(inputs: DeltaInputs, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Runs sequences that lie end to end, each from a state of zeros. Returns the outputs, and the last states."""
    starts, device = np.cumsum([0, *lengths]), inputs.value.device
    # The padding points at a last row of zeros, which leaves a state as it is.
    parts = [torch.cat([part, torch.zeros_like(part[:1])]) for part in inputs.normalised()]
    groups, places, used = by_similar_length(lengths), np.empty(starts[-1], np.int64), 0
    outputs, states = [], []
    for group in groups:
        chunk = min(CHUNK, lengths[group[0]])
        rows = np.full((len(group), -(-lengths[group[0]] // chunk) * chunk), starts[-1])
        for own, index in zip(rows, group, strict=True):
            own[: lengths[index]] = np.arange(starts[index], starts[index + 1])
            places[own[: lengths[index]]] = used + np.arange(lengths[index])
            used += len(own)
        gather, shape = backends.to_device(rows.ravel(), device), (len(group), -1, chunk)
        output, state = _by_chunks(*(p.index_select(0, gather).unflatten(0, shape).transpose(2, 3) for p in parts))
        outputs.append(output.transpose(2, 3).flatten(0, 2))
        states.append(state)
    found = torch.cat(outputs).index_select(0, backends.to_device(places, device)).to(inputs.value.dtype)
    return found, torch.cat(states).index_select(0, backends.to_device(np.argsort(np.concatenate(groups)), device))


def _by_chunks(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """All are [sequences, chunks, heads, tokens, ...]. One triangular solve gives all the changes within a chunk."""
    so_far, size = log_decay.cumsum(-1)[..., None], log_decay.shape[-1]
    is_later = torch.ones(size, size, dtype=torch.bool, device=key.device).triu_(1)
    between = (so_far - so_far.mT).masked_fill(is_later, -torch.inf).exp()
    overlaps, scores = key @ key.mT * between * beta[..., None], query @ key.mT * between
    wanted = torch.cat([value, key * so_far.exp()], -1) * beta[..., None]
    solved = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    total = so_far[..., -1:, :]
    by_chunk = (*solved.split([value.shape[-1], key.shape[-1]], -1), query * so_far.exp(), scores)
    by_chunk += (key * (total - so_far).exp(), total.exp())
    state, outputs = value.new_zeros(len(key), key.shape[2], key.shape[-1], value.shape[-1]), []
    for written, erased, queries, weights, keys, decay in zip(*(part.unbind(1) for part in by_chunk), strict=True):
        changes = written - erased @ state
        outputs.append(queries @ state + weights @ changes)
        state = state * decay + keys.mT @ changes
    return torch.stack(outputs, 1), state


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
