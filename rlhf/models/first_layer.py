"""With rotary positions, part of the first layer sees only the token itself. So it runs once for each distinct one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.models.tuning import layer_stacks
from rlhf.types import Ints

_INPUT_PROJECTIONS = ("query_key_value", "q_proj", "k_proj", "v_proj")  # GPT-2's has another name
_WORTH_SKIPPING = 0.8

Repeats = tuple[Tensor, Tensor]  # one row of each distinct token, and for every row which of those it equals


def repeats_in(ids: Ints, device: torch.device) -> Repeats | None:
    """Only on a CPU: a GPU would add up the gradients of a token's copies in no fixed order."""
    _, rows, which = np.unique(ids, return_index=True, return_inverse=True)
    worthwhile = device.type == "cpu" and len(rows) < _WORTH_SKIPPING * len(ids)
    return (torch.from_numpy(rows), torch.from_numpy(which)) if worthwhile else None


class _DistinctTokens:
    """Hooks, which stay in force when gradient checkpointing runs the layer again."""

    repeats: Repeats | None = None

    def note(self, _: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        hidden = inputs[0] if inputs else options["hidden_states"]
        adds_up_well = hidden.dtype == torch.float32
        self.repeats = getattr(options.get("layout"), "repeats", None) if adds_up_well else None

    def take(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (inputs[0].squeeze(0).index_select(0, self.repeats[0])[None],) if self.repeats else inputs

    def spread(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.squeeze(0).index_select(0, self.repeats[1])[None] if self.repeats else output


def skip_repeated_tokens(model: Any) -> None:
    """Applies to the projections into attention, and to an MLP that runs beside attention, as Pythia's does."""
    layers: Any = layer_stacks(model.base_model)[0]
    if len(layers) == 1 or hasattr(layers[0], "distinct_tokens"):  # the last layer chooses its own rows
        return
    hooks = layers[0].distinct_tokens = _DistinctTokens()
    attention = next(child for child in layers[0].children() if hasattr(child, "layer_idx"))
    attention.register_forward_pre_hook(hooks.note, with_kwargs=True)
    modules = [child for name, child in attention.named_children() if name in _INPUT_PROJECTIONS]
    for module in modules + [layers[0].mlp] * getattr(layers[0], "use_parallel_residual", False):
        module.register_forward_pre_hook(hooks.take)
        module.register_forward_hook(hooks.spread)
