"""One optimizer step, the same on any number of ranks. Subclasses supply PyTorch's or DeepSpeed's machinery."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.algorithms.base import Loss, Term
from rlhf.config.schema import Config
from rlhf.data.batching import micro_batches
from rlhf.models.layers.linear import drop_compute_copies, refresh_compute_copies
from rlhf.models.vision.training import TrainedTower, trained_towers
from rlhf.models.weights.gathered import GatheredCopy
from rlhf.training.optimizers import moment_names
from rlhf.types import Metrics
from rlhf.world import World

WEIGHT = "weight"

# Takes the kind of tensor (the weight or a moment), the parameter's name and its shape. Every rank must call it.
TensorReader = Callable[[str, str, torch.Size], Tensor]
LossArguments = tuple[Loss, list[Any], float, dict[str, Tensor]]  # the arguments of `LossModule.forward`


@dataclass
class StepResult:
    metrics: Metrics
    skipped: bool
    loss_is_finite: bool
    loss_scale: float | None
    scale_fell: bool


class Piece(NamedTuple):
    """A contiguous slice of a flattened weight or moment, or the full tensor."""

    name: str
    shape: torch.Size
    start: int
    values: Tensor


class LossModule(nn.Module):
    """DDP and DeepSpeed hook into one forward call, so the entire loss is computed inside one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Loss, micro_batch: list[Any], weight: float, statistics: dict[str, Tensor]) -> Tensor:
        total, found = loss(micro_batch)
        statistics.update({name: value.detach() for name, value in found.items()})
        # Zero times a non-finite loss is NaN. That reaches the gradient, so every rank skips the step.
        return total * (weight + 0 * total.detach())


class Engine(ABC):
    optimizer: Any
    lag = 0  # how many steps it takes for bad weights to show in a step's result
    _copy: GatheredCopy | None = None  # set if the model's weights are sharded

    def __init__(self, model: nn.Module, config: Config, world: World) -> None:
        self.model, self.world, self.settings = model, world, config.optimizer
        self.token_budget = config.memory.micro_batch_tokens
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self.updates = 0  # the steps that were not skipped, which Adam's bias correction counts
        self.replica, self.replicas = world.rank, world.size  # the ranks of a replica work on the same examples

    def step(self, terms: list[Term], lr_factor: float) -> StepResult:
        sums = self._accumulate(terms)
        return self._apply_gradients(sums, lr_factor)

    def _accumulate(self, terms: list[Term]) -> dict[str, Tensor]:
        """Runs each micro-batch forward and backward. Returns this rank's part of each statistic, on the device."""
        work = [(term, *micro) for term in terms for micro in self._micro_batches(term)]
        sums: dict[str, Any] = defaultdict(float)
        for index, (term, micro_batch, is_real) in enumerate(work):
            statistics: dict[str, Tensor] = {}
            # Gradients are averaged over the replicas, but the loss must be a mean over the global batch.
            weight = is_real * self.replicas / term.count  # 0 for a dummy
            self._backward((term.loss, micro_batch, weight, statistics), last=index == len(work) - 1)
            for name, value in statistics.items():
                sums[name] += value.float() * (is_real / term.count / (self.world.size // self.replicas))
        return sums

    def _micro_batches(self, term: Term) -> list[tuple[list[Any], bool]]:
        """Returns this rank's micro-batches, and which are real. Dummy ones give all ranks the same number."""
        plans = micro_batches([len(example) for example in term.examples], self.replicas, self.token_budget)
        mine = [([term.examples[index] for index in group], True) for group in plans[self.replica]]
        return mine + [([min(term.examples, key=len)], False)] * (max(map(len, plans)) - len(mine))

    @abstractmethod
    def _backward(self, arguments: LossArguments, last: bool) -> None:
        """Calls `LossModule.forward` with `arguments`, which computes the loss, and runs the backward pass."""

    def _apply_gradients(self, sums: dict[str, Tensor], lr_factor: float) -> StepResult:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        metrics = dict(zip(sums, self._read(self.world.sum_(torch.stack(list(sums.values())))), strict=True))
        scale = self.loss_scale
        norm = self._update()
        self._renew_compute_copies()
        self.updates += norm is not None
        finite = all(map(math.isfinite, metrics.values()))
        fell = scale is not None and (self.loss_scale or 0) < scale
        return StepResult(metrics | {"grad_norm": norm or 0.0}, norm is None, finite, self.loss_scale, fell)

    @abstractmethod
    def _update(self) -> float | None:
        """Clips and steps. Returns the gradient's norm, or None if it was not finite and the step was skipped."""

    def settle(self) -> None:  # noqa: B027
        """Finishes any step that is still in flight. Every rank must call this before the weights are read."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the unsharded fp32 weights and moments, one at a time. Every rank must consume all of them."""
        for kind in self._kinds():
            for name, parameter in self.parameters.items():
                yield f"{kind}/{name}", self._get(parameter, kind)

    def pieces(self) -> Iterator[Piece]:
        """Yields this rank's shard of `tensors`. Every rank must consume all its pieces."""
        loads = [0] * self.world.size
        for name, tensor in self.tensors():
            loads[owner := loads.index(min(loads))] += tensor.numel()
            if owner == self.world.rank:
                yield Piece(name, tensor.shape, 0, tensor)

    @property
    def saved_values(self) -> int:
        """The number of values in all ranks' pieces, once there has been an update."""
        kinds = {*self._kinds(), *moment_names(self.settings)}
        return len(kinds) * sum(shape.numel() for shape in self.shapes.values())

    def weight(self, name: str) -> Tensor:
        """Returns a trained weight, unsharded and in fp32. Every rank must call this."""
        return self._get(self.parameters[name], WEIGHT)

    def load(self, read: TensorReader, state: dict[str, Any]) -> None:
        """`state` comes from `state_dict`. An empty one resets the optimizer."""
        self.updates = state.get("updates", 0)
        self._reset_moments()
        for kind in self._kinds(state):
            for name, parameter in self.parameters.items():
                self._set(parameter, kind, read(kind, name, self.shapes[name]))
        self._load_scaler(state.get("scaler"))
        drop_compute_copies(self.model)
        self._forget_image_features()

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "scaler": self._scaler_state()}

    def unsharded(self) -> AbstractContextManager[Any]:
        """Provides the model with its full parameters on this rank, for use without gradients."""
        return self._copy.filled(layerwise=False) if self._copy else nullcontext(self.model)

    def layerwise(self) -> AbstractContextManager[Any]:
        """Like `unsharded`, but gathers one layer at a time, so all ranks must make their passes in lockstep."""
        return self._copy.filled(layerwise=True) if self._copy else self.unsharded()

    @property
    def shards_weights(self) -> bool:
        return self._copy is not None

    def gathered(self) -> AbstractContextManager[None]:
        """Surrounds the export, unless `shards_weights`, in which case `weight` streams the weights."""
        return nullcontext()

    @property
    def loss_scale(self) -> float | None:
        state = self._scaler_state()
        return state["scale"] if state else None

    def _kinds(self, state: dict[str, Any] | None = None) -> list[str]:
        """Returns the kinds of tensor to save, or to load with `state`."""
        return [WEIGHT, *(moment_names(self.settings) if self.updates else [])]

    def _forget_image_features(self) -> None:
        for tower in self._trained_towers:
            tower.forget()

    @cached_property
    def _trained_towers(self) -> list[TrainedTower]:
        return trained_towers(self.model)

    def _renew_compute_copies(self) -> None:
        self._forget_image_features()
        if self.world.backend.is_launch_bound and not self.shards_weights:
            refresh_compute_copies(self.model)
        else:
            drop_compute_copies(self.model, frozen_too=False)

    def _read(self, statistics: Tensor) -> list[float]:
        """Copies the statistics to the host, which syncs. An engine may read what `_update` needs in the same sync."""
        return statistics.tolist()

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def _get(self, parameter: nn.Parameter, kind: str) -> Tensor: ...

    @abstractmethod
    def _set(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None: ...

    @abstractmethod
    def _scaler_state(self) -> dict[str, Any] | None:
        """Returns fp16's loss scale, and the number of steps since it last overflowed."""

    @abstractmethod
    def _load_scaler(self, state: dict[str, Any] | None) -> None: ...

    def _reset_moments(self) -> None:
        """Zeroes the moments in place, since DeepSpeed holds views of them, and sets the step count."""
        for flat in self._optimized_tensors():
            state = self.optimizer.state[flat]
            for name in moment_names(self.settings):
                state[name] = state[name].zero_() if name in state else torch.zeros_like(flat)
            if self.settings.name != "sgd":
                fused = self.optimizer.defaults.get("fused")
                state["step"] = torch.tensor(float(self.updates), device=flat.device) if fused else self.updates

    def _optimized_tensors(self) -> list[Tensor]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]
