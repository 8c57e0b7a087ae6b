"""Pipeline parallelism for SFT: each rank holds a run of layers, and micro-batches flow through them (1F1B)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from rlhf.algorithms.base import Term
from rlhf.config.schema import Config
from rlhf.models.language_model import inputs_of
from rlhf.models.layout import Packed, run_body
from rlhf.models.linear import drop_compute_copies
from rlhf.models.precision import Precision
from rlhf.models.tuning import frozen_copy, layer_stacks
from rlhf.training.engines.base import LossModule
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.training.optimizers import total_norm
from rlhf.world import World


class _Stage(nn.Module):
    """Runs the whole Hugging Face body, in which other stages' modules only hand their input on.

    Every rank knows the batch, so only hidden states travel, padded to the one shape that the schedule needs.
    """

    def __init__(self, model: Any, tokens: int, world: World) -> None:
        super().__init__()
        self.loss_module, self.tokens = LossModule(model), tokens
        self.is_last = world.rank == world.size - 1
        self.pending: list[tuple[Any, ...]] = []
        self.received: Tensor

    def forward(self, received: Tensor) -> Tensor:
        self.received, arguments = received, self.pending.pop(0)
        if self.is_last:
            return self.loss_module(*arguments)[None]
        model: Any = self.loss_module.model
        layout = Packed([inputs_of(tokens) for tokens in arguments[1]], received.device)
        hidden = run_body(model.model, layout.ids, layout)
        return F.pad(hidden, (0, 0, 0, self.tokens - len(hidden)))[None]


class PipelineEngine(TorchEngine):
    def __init__(self, model: Any, config: Config, world: World, precision: Precision) -> None:
        self._copy = frozen_copy(model, share=False, device=torch.device("meta"))
        self._count = config.pipeline.micro_batches
        tokens = -(-config.train.batch_size // self._count) * config.train.max_tokens
        self._stage = _Stage(model, tokens, world)
        self._holders: dict[nn.Parameter, list[int]] = {}
        self._all_shapes = {parameter: parameter.shape for parameter in model.parameters()}
        super().__init__(model, config, world, precision)
        self._split(model.model)

        def example(*shape: int, grad: bool = True) -> Tensor:
            return torch.zeros(shape, device=world.device, requires_grad=grad)

        hidden = (1, tokens, model.model.config.hidden_size)
        inputs = example(1, grad=False) if world.is_main else example(*hidden)
        outputs = example(1) if self._stage.is_last else example(*hidden)
        stage = PipelineStage(self._stage, world.rank, world.size, world.device, input_args=inputs, output_args=outputs)
        self._schedule = Schedule1F1B(stage, self._count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def describe(self) -> str:
        return f"a 1F1B pipeline of {self.world.size} stages and {self._count} micro-batches"

    @contextmanager
    def unsharded(self) -> Iterator[Any]:
        empty = dict(self._copy.named_parameters(remove_duplicate=False))
        values = {parameter: self._from_holder(parameter, parameter.data) for parameter in self.model.parameters()}
        named = self.model.named_parameters(remove_duplicate=False)
        self._copy.load_state_dict({name: values[parameter] for name, parameter in named}, strict=False, assign=True)
        try:
            yield self._copy
        finally:
            drop_compute_copies(self._copy)
            self._copy.load_state_dict(empty, strict=False, assign=True)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for parameter in self.model.parameters():
            parameter.data = self._from_holder(parameter, parameter.data).cpu()
        yield

    def _split(self, model: Any) -> None:
        layers, rank, last = layer_stacks(model)[0], self.world.rank, self.world.size - 1
        places = {layer: index * self.world.size // len(layers) for index, layer in enumerate(layers)}
        for child in model.base_model.children():
            if child is not layers and next(child.parameters(), None) is not None:
                places[child] = 0 if isinstance(child, nn.Embedding) else last
        places[model.get_output_embeddings()] = last
        for module, place in places.items():
            for parameter in module.parameters():
                self._holders[parameter] = sorted({*self._holders.get(parameter, []), place})
            if place != rank:
                module.forward = self._stand_in(module, module is model.get_input_embeddings())
        for parameter, holders in self._holders.items():
            if rank not in holders:
                parameter.data = parameter.data.new_empty(0)

    def _stand_in(self, module: nn.Module, reads_tokens: bool) -> Callable[..., Tensor]:
        if reads_tokens:
            return lambda ids: self._stage.received[:, : ids.shape[1]]
        if isinstance(module, nn.Embedding):  # GPT-2's positions, which the first stage has already added
            return lambda ids: ids.new_zeros((), dtype=torch.float32)
        return lambda hidden, *_, **__: hidden

    def _wrapped(self, module: LossModule) -> nn.Module:
        return module

    def _accumulate(self, terms: list[Term]) -> dict[str, Tensor]:
        (term,) = terms
        ordered = sorted(term.examples, key=len)
        parts = [ordered[index :: self._count] for index in range(self._count)]
        # A short last batch leaves some micro-batches empty. They run a stand-in that counts for nothing.
        work: list[Any] = [(term.loss, part or ordered[:1], bool(part) / term.count, {}) for part in parts]
        self._stage.pending = list(work)
        nothing = torch.zeros(self._count, device=self.world.device)
        self._schedule.step(*[nothing] * self.world.is_main, target=nothing if self._stage.is_last else None)
        for parameter, holders in self._holders.items():
            if (
                len(holders) > 1 and parameter.requires_grad
            ):  # tied embeddings, which the first and last stage both hold
                self.world.sum_(parameter.grad if parameter.grad is not None else self._zeros(parameter))
        total = sum(statistics.get("train/loss", 0) * weight for *_, weight, statistics in work)
        return {"train/loss": nothing[0] + total}

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        own = [p.grad for p, holders in self._holders.items() if holders[0] == self.world.rank and p.grad is not None]
        return self.world.sum_(total_norm(own).to(self.world.device).square()).sqrt()

    def _get(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return self._from_holder(parameter, super()._get(parameter, kind))

    def _set(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        if self.world.rank in self._holders[parameter]:
            super()._get(parameter, kind).copy_(value)

    def _from_holder(self, parameter: nn.Parameter, local: Tensor) -> Tensor:
        source = self._holders[parameter][0]
        tensor = local.to(self.world.device) if self.world.rank == source else self._zeros(parameter)
        dist.broadcast(tensor, source)
        return tensor

    def _zeros(self, parameter: nn.Parameter) -> Tensor:
        return torch.zeros(self._all_shapes[parameter], device=self.world.device)
