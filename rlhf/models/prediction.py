"""A language model's prediction for a batch's target tokens, and the distribution that scores it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.backends import backend_for
from rlhf.backends.logits import logprobs_
from rlhf.models.layers.head import FusedHead, OwnLogits, chunks
from rlhf.models.layers.routing import Routing

# Takes the log-probs of some target tokens, and their slice of all targets. Returns their summed loss.
TokenLoss = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. The sampler, the trainer and the reference all use the same one."""

    vocabulary: int
    temperature: float = 1.0
    end_ids: tuple[int, ...] = ()
    min_new_tokens: int = 0

    def logprobs_(self, logits: Tensor, steps: Tensor) -> Tensor:
        """Overwrites logits [n, head width] with log-probs. `steps` [n] is each token's index in its response."""
        return logprobs_(self.ban_(logits, steps), self.temperature)

    def probabilities_(self, logits: Tensor, steps: Tensor) -> Tensor:
        """Like `logprobs_`, but gives probabilities. A banned token gets exactly 0."""
        scaled = logits if self.temperature == 1 else logits.div_(self.temperature)
        return torch.softmax(self.ban_(scaled, steps), -1, out=logits)

    def ban_(self, logits: Tensor, steps: Tensor) -> Tensor:
        """Sets the logits of tokens that cannot come next to minus infinity."""
        logits[:, self.vocabulary :] = -torch.inf
        for end_id in self.end_ids if self.min_new_tokens else ():
            logits[:, end_id].masked_fill_(steps < self.min_new_tokens, -torch.inf)
        return logits


@dataclass
class Prediction:
    """One row per target token, sequence after sequence. Row i comes from the position before token i."""

    hidden: Tensor
    features: Tensor
    targets: Tensor
    steps: Tensor
    head: FusedHead | OwnLogits
    routing: Routing | None = None  # of a mixture of experts on the fast path
    rerouted: Tensor | None = None  # if routes were replayed, whether that overruled a router at each row

    def chunks(self) -> Iterator[slice]:
        return chunks(len(self.targets), self.head.width)

    @torch.no_grad()
    def all_logprobs(self, distribution: Distribution, rows: slice) -> Tensor:
        return distribution.logprobs_(self.head(self.features[rows]).float(), self.steps[rows])

    @torch.no_grad()
    def logprobs(self, distribution: Distribution) -> Tensor:
        """Returns the targets' log-probs, with no gradient."""
        return self.head(self.features, read=lambda logits, rows: self._score_(distribution, logits, rows)[0])

    def pick(self, all_logprobs: Tensor, rows: slice) -> Tensor:
        return all_logprobs.gather(1, self.targets[rows, None])[:, 0]

    def loss(self, distribution: Distribution, token_loss: TokenLoss) -> tuple[Tensor, Tensor]:
        """Returns the differentiable sum of `token_loss`, and the targets' log-probs."""
        seen = []

        def objective(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            picked, multiples = self._score_(distribution, logits, rows, leave_gradient=True)
            seen.append(picked)
            with torch.enable_grad():
                logprobs = picked.detach().requires_grad_()
                loss = token_loss(logprobs, rows)
                (slopes,) = torch.autograd.grad(loss, logprobs)
            return loss.detach(), logits, slopes / (multiples * -distribution.temperature)

        return self.head(self.features, objective), torch.cat(seen)

    def loss_of_logits(self, chunk_loss: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Like `loss`, for a loss that needs every logit. It is slower, but still holds only one chunk of logits."""

        def objective(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            logits = logits.float().requires_grad_()
            with torch.enable_grad():
                loss = chunk_loss(logits, rows)
                (gradient,) = torch.autograd.grad(loss, logits)
            return loss.detach(), gradient, gradient.new_ones(len(gradient))

        return self.head(self.features, objective)

    def _score_(
        self, distribution: Distribution, logits: Tensor, rows: slice, leave_gradient: bool = False
    ) -> tuple[Tensor, Tensor | float]:
        banned, targets = distribution.ban_(logits, self.steps[rows]), self.targets[rows, None]
        return backend_for(logits.device).score_(banned, targets, distribution.temperature, leave_gradient)
