"""One rank's stage of a pipeline, and the forward and backward pass of a micro-batch through it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.algorithms.base import Loss
from rlhf.models.language_model import inputs_of
from rlhf.models.layers.layout import Packed, run_body, shared_rows
from rlhf.models.layers.linear import copy_holders
from rlhf.models.structure import layer_stacks
from rlhf.training.engines.base import LossModule
from rlhf.types import Tokens


@dataclass
class MicroBatch:
    """Every rank has the examples, so only hidden states and their gradients are sent."""

    loss: Loss
    examples: list[Tokens]
    weight: float
    scale: float
    version: int = 0  # which of 2BW's two weight versions it runs on
    statistics: dict[str, Tensor] = field(default_factory=dict)
    received: Tensor | None = None
    output: Tensor | None = None
    upstream: Tensor | None = None  # the output's gradient


class Stage:
    """Runs the entire Hugging Face body, with the other stages' modules replaced by pass-throughs."""

    def __init__(self, model: Any, index: int, count: int, device: torch.device) -> None:
        self.model, self.device, self.is_first, self.is_last = model, device, index == 0, index == count - 1
        self.holders: dict[nn.Parameter, list[int]] = {}  # each parameter's stages; a tied embedding has two
        self.postponed: deque[list[tuple[Tensor, Callable[[], Tensor]]]] = deque()  # weight gradients by micro-batch
        self._losses, body = LossModule(model), model.model
        layers = layer_stacks(body)[0]
        places = {layer: number * count // len(layers) for number, layer in enumerate(layers)}
        for child in body.base_model.children():
            if child is not layers and next(child.parameters(), None) is not None:
                places[child] = 0 if isinstance(child, nn.Embedding) else count - 1
        places[body.get_output_embeddings()] = count - 1
        for module, place in places.items():
            for parameter in module.parameters():
                self.holders[parameter] = sorted({*self.holders.get(parameter, []), place})
            if place != index:
                module.forward = self._pass_through(module, module is body.get_input_embeddings())
        for parameter, holders in self.holders.items():
            kept = parameter.data if index in holders else parameter.data.new_empty(0)
            parameter.data = kept.to(device, torch.float32, copy=True)
        model.to(device)

    def postpone_weight_gradients(self) -> None:
        for layer in copy_holders(self.model.model):
            layer.uses_compute_copy, layer.postpone = True, lambda *work: self.postponed[-1].append(work)

    def empty_states(self, micro_batch: MicroBatch) -> Tensor:
        rows = shared_rows([inputs_of(tokens) for tokens in micro_batch.examples])
        return torch.empty(max(own[-1] for own in rows) + 1, self.model.model.config.hidden_size, device=self.device)

    def forward(self, micro_batch: MicroBatch) -> None:
        self._received = None if micro_batch.received is None else micro_batch.received.requires_grad_()
        if self.is_last:
            arguments = micro_batch.loss, micro_batch.examples, micro_batch.weight, micro_batch.statistics
            micro_batch.output = self._losses(*arguments) * micro_batch.scale
        else:
            layout = Packed([inputs_of(tokens) for tokens in micro_batch.examples], self.device)
            micro_batch.output = run_body(self.model.model, layout.ids, layout)

    def backward(self, micro_batch: MicroBatch) -> Tensor | None:
        """Returns the gradient to send to the previous stage."""
        assert micro_batch.output is not None
        self.postponed.append([])
        micro_batch.output.backward(micro_batch.upstream)
        received = micro_batch.received
        micro_batch.received = micro_batch.output = micro_batch.upstream = None
        return None if received is None else received.grad

    @torch.no_grad()
    def run_postponed(self, leaving: int = 0) -> None:
        """Computes the postponed weight gradients of all micro-batches but the last `leaving`."""
        while len(self.postponed) > leaving:
            for weight, gradient in self.postponed.popleft():
                # A matmul's result may be transposed, and fused Adam needs a gradient in its weight's memory layout.
                weight.grad = gradient().contiguous() if weight.grad is None else weight.grad.add_(gradient())

    def _pass_through(self, module: nn.Module, reads_tokens: bool) -> Callable[..., Tensor]:
        if reads_tokens:
            return lambda ids: self._received[None]  # type: ignore[index]
        if isinstance(module, nn.Embedding):  # GPT-2's positions, which the first stage has already added
            return lambda ids: ids.new_zeros((), dtype=torch.float32)
        return lambda hidden, *_, **__: hidden
