"""The policy with its critic: sequences in, per-response-token log-probs and values out."""

from collections.abc import Sequence

from torch import Tensor, nn

from rlhf.models.language_model import LanguageModel
from rlhf.models.scalar import ScalarModel
from rlhf.models.value_head import ValueHead
from rlhf.types import Ints, Tokens


class Policy(nn.Module):
    def __init__(self, language_model: LanguageModel, critic: ValueHead | ScalarModel | None) -> None:
        super().__init__()
        self.language_model, self.critic = language_model, critic

    @property
    def has_value_head(self) -> bool:
        return isinstance(self.critic, ValueHead)

    def values(self, batch: Sequence[Tokens], hidden: Tensor, answers: Sequence[Ints]) -> Tensor:
        """The critic's outputs. `hidden` holds the language model's hidden states for the same batch."""
        if self.critic is None:
            return hidden.new_zeros(len(hidden)).float()
        return self.critic(batch, hidden, answers) if isinstance(self.critic, ValueHead) else self.critic.values(batch)
