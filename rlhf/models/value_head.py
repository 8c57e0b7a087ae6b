"""The default critic: a small network that reads the policy's hidden states, and never changes the policy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlhf.backends import to_device
from rlhf.models.scalar import Fp32Linear
from rlhf.types import Ints, Tokens

_WIDTH = 64
_TOKEN_ROWS, _ANSWER_ROWS = 16_384, 2048  # the tokens of a larger vocabulary share rows
_LOG_POSITIONS = np.linspace(0, 11, 22)  # the centres of the position features, up to 60,000 tokens
# Each pooling head starts with weights of position to this power, so some see the first tokens and some the latest.
_POWERS = np.array([-8, -4, -3, -2, -1, 0, 2, 4])
# Adam moves every weight at one rate, so these multipliers set how fast each part learns.
_FAST, _MEDIUM = 10, 3


class ValueHead(nn.Module):
    """A policy's last state forgets how its response began, so this pools over all of the response so far.

    It predicts the return in standard deviations from the iteration's mean, and starts at 0.
    """

    def __init__(self, hidden_size: int, vocabulary: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # every rank and every rollback must start from the same weights
            torch.default_generator.manual_seed(0)
            self.state = Fp32Linear(hidden_size, _WIDTH)
            self.token = nn.Embedding(min(vocabulary, _TOKEN_ROWS), _WIDTH)
            self.answer = nn.Embedding(min(vocabulary, _ANSWER_ROWS), _WIDTH)
            self.in_answer = Fp32Linear(1, _WIDTH, bias=False)
            self.position = Fp32Linear(len(_LOG_POSITIONS), _WIDTH)
            self.attention = Fp32Linear(_WIDTH + len(_LOG_POSITIONS), len(_POWERS), bias=False)
            self.mix = Fp32Linear(2 * _WIDTH, 2 * _WIDTH)
            self.output = Fp32Linear(2 * _WIDTH, 1, bias=False)
            self.score = Fp32Linear(hidden_size, 1)
        for module in (self.token, self.answer, self.attention, self.output, self.score):
            for weight in module.parameters():
                nn.init.zeros_(weight)
        self.rows = self.token.num_embeddings, self.answer.num_embeddings

    def forward(self, batch: Sequence[Tokens], hidden: Tensor, answers: Sequence[Ints]) -> Tensor:
        """[tokens, hidden size] -> [tokens]. `answers` holds the ids of each sequence's reference answer."""
        device, lengths = hidden.device, [len(tokens.targets) for tokens in batch]
        previous = [tokens.ids[tokens.targets - 1] for tokens in batch]
        steps = np.concatenate([np.arange(1, length + 1) for length in lengths])[:, None]
        position = to_device(np.exp(-2 * (np.log(steps) - _LOG_POSITIONS) ** 2), device, torch.float32)
        in_answer = np.concatenate(list(map(np.isin, previous, answers)))[:, None]

        hidden = F.layer_norm(hidden.detach().float(), hidden.shape[-1:])
        gain = linear_gain(hidden.shape[-1])
        features = F.gelu(
            self.state(hidden) * 0.4 * gain**0.5
            + self.position(position)
            + self.token(to_device(np.concatenate(previous) % self.rows[0], device)).float() * _FAST
            + self._answers(answers, lengths, device) * _FAST
            + self.in_answer(to_device(in_answer, device, torch.float32)) * _MEDIUM
        )
        scores = self.attention(torch.cat([features, position * _FAST], 1)).clamp(-10, 10)
        weights = (scores + to_device(np.log(steps + 3) * _POWERS, device, torch.float32)).exp()
        pooled = running_means(features.unflatten(1, (len(_POWERS), -1)), weights, lengths).flatten(1)
        mixed = F.gelu(self.mix(torch.cat([features, pooled * _MEDIUM], 1)))
        return (self.output(mixed) + self.score(hidden) * gain)[:, 0]

    def _answers(self, answers: Sequence[Ints], lengths: Sequence[int], device: torch.device) -> Tensor:
        """The mean embedding of each sequence's answer, repeated for each of its tokens."""
        shares = np.zeros((len(answers), max(1, *map(len, answers))))
        ids = np.zeros(shares.shape, int)
        for row, answer in enumerate(answers):
            ids[row, : len(answer)], shares[row, : len(answer)] = answer % self.rows[1], 1 / max(1, len(answer))
        embedded = self.answer(to_device(ids, device)).float() * to_device(shares, device, torch.float32)[..., None]
        return embedded.sum(1).index_select(0, to_device(np.repeat(np.arange(len(lengths)), lengths), device))


def linear_gain(hidden_size: int) -> float:
    """One step of Adam moves a linear layer's output in proportion to its input's width. This undoes that."""
    return min(1.0, _WIDTH / hidden_size)


def running_means(values: Tensor, weights: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each token's weighted mean over its sequence so far: [tokens, heads, size], [tokens, heads] -> as `values`."""
    terms = torch.cat([values, torch.ones_like(values[..., :1])], -1) * weights[..., None]
    sums = torch.cat([sequence.cumsum(0) for sequence in terms.split(list(lengths))])
    return sums[..., :-1] / sums[..., -1:]
