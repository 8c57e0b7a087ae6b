"""The policy with its critic: sequences in, per-response-token log-probs and values out."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from rlhf.models.language_model import LanguageModel
from rlhf.models.scalar import Fp32Linear, ScalarModel
from rlhf.types import Tokens


class ValueHead(nn.Module):
    """A critic that shares the policy's body. It starts at zero, so at first it does not disturb that body."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.score = Fp32Linear(size, 1)
        nn.init.zeros_(self.score.weight)
        nn.init.zeros_(self.score.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        # Normalised, so that one learning rate suits models whose hidden states differ tenfold in size.
        return self.score(F.layer_norm(hidden.float(), hidden.shape[-1:]))[:, 0]


class Policy(nn.Module):
    def __init__(self, language_model: LanguageModel, critic: ValueHead | ScalarModel | None) -> None:
        super().__init__()
        self.language_model, self.critic = language_model, critic

    def values(self, batch: Sequence[Tokens], hidden: Tensor) -> Tensor:
        """`hidden` holds the language model's hidden states for the same batch."""
        if self.critic is None:
            return hidden.new_zeros(len(hidden)).float()
        return self.critic(hidden) if isinstance(self.critic, ValueHead) else self.critic.values(batch)
