"""In the last layer, a token whose output nobody reads needs only its key and value. So prompts skip most of it."""

from typing import Any

from torch import Tensor, nn

from rlhf.models.tuning import layer_stacks

_OUTPUT_PROJECTIONS = ("dense", "c_proj", "o_proj")


class _ReadRows:
    """Hooks, which stay in force when gradient checkpointing runs the layer again."""

    rows: Tensor | None = None
    tokens = 0

    def note(self, _: nn.Module, __: Any, options: dict[str, Any]) -> None:
        if layout := options.get("layout"):
            self.rows, self.tokens = getattr(layout, "read_rows", None), len(layout.positions)
        else:
            self.rows = None

    def take(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return inputs if self.rows is None else (inputs[0].index_select(1, self.rows),)

    def put_back(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self.rows is None:
            return output
        return output.new_zeros(1, self.tokens, output.shape[2]).index_copy_(1, self.rows, output)


def skip_unread_rows(model: Any) -> None:
    """Makes the last layer's MLP and output projection run only on the `read_rows` of a `Layout`."""
    layer: Any = layer_stacks(model.base_model)[-1][-1]
    if hasattr(layer, "read_rows"):
        return
    hooks = layer.read_rows = _ReadRows()
    attention = next(child for child in layer.children() if hasattr(child, "layer_idx"))
    attention.register_forward_pre_hook(hooks.note, with_kwargs=True)
    for module in (layer.mlp, *(child for name, child in attention.named_children() if name in _OUTPUT_PROJECTIONS)):
        module.register_forward_pre_hook(hooks.take)
        module.register_forward_hook(hooks.put_back)
