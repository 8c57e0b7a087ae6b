"""Skips the rows that parts of the first and the last layer need not compute.

Hooks select the rows, since hooks still apply when gradient checkpointing reruns a layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends import backend_for
from rlhf.models.families import family_of
from rlhf.models.structure import layer_kinds, text_body, text_config


class _ReadRows:
    rows: Tensor | None = None

    def record(self, _: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        self.rows = getattr(options.get("layout"), "read_rows", None)
        self.tokens = (inputs[0] if inputs else options["hidden_states"]).shape[1]

    def take(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return inputs if self.rows is None else (inputs[0].squeeze(0).index_select(0, self.rows)[None],)

    def restore(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        if self.rows is None:
            return output
        return output.new_zeros(1, self.tokens, output.shape[2]).index_copy_(1, self.rows, output)


class _DistinctTokens(_ReadRows):
    which: Tensor | None = None

    def record(self, _: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        sums_accurately = (inputs[0] if inputs else options["hidden_states"]).dtype == torch.float32
        self.rows, self.which = (sums_accurately and getattr(options.get("layout"), "repeats", None)) or (None, None)

    def restore(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        return output if self.which is None else output.squeeze(0).index_select(0, self.which)[None]


def skip_rows(model: PreTrainedModel) -> None:
    config, family = text_config(model.config), family_of(model.config)
    layers = list(zip(text_body(model).get_submodule(family.layers), layer_kinds(model.config), strict=False))
    (first, first_kind), (last, last_kind) = layers[0], layers[-1]
    on_gpu = backend_for().is_launch_bound  # there, a hook on a matmul would cost more than it saves
    # The first layer's token-wise modules run once for each distinct token, unless it is also the last layer.
    if first is not last and not on_gpu:
        _attach(_DistinctTokens(), first, family.mixer(first_kind), family.token_wise(config))
    # In the last layer, a token whose output is unused needs only its key and value, so prompts skip the rest.
    # A router must see every token, since the routes and the balancing loss cover them all.
    if last_kind.mlp == "dense" and last_kind.mixer != "linear":
        _attach(_ReadRows(), last, family.attention, [family.mlp] if on_gpu else [family.mlp, family.attention_output])


def skipping_layer(model: PreTrainedModel) -> int:
    """Returns the index of the last layer if it skips unread rows, and otherwise -1."""
    layers = text_body(model).get_submodule(family_of(model.config).layers)
    return len(layers) - 1 if type(getattr(layers[-1], "row_hooks", None)) is _ReadRows else -1


def _attach(hooks: _ReadRows, layer: Any, mixer: str, names: Sequence[str]) -> None:
    if not hasattr(layer, "row_hooks"):
        layer.row_hooks = hooks
        layer.get_submodule(mixer).register_forward_pre_hook(hooks.record, with_kwargs=True)
        for module in map(layer.get_submodule, names):
            module.register_forward_pre_hook(hooks.take)
            module.register_forward_hook(hooks.restore)
