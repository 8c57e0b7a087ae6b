"""The engine for one process, which needs no launcher, and for DDP."""

import math
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlhf.algorithms.base import Term
from rlhf.backends.out_of_memory import attempt, report_retry
from rlhf.config.schema import Config
from rlhf.data.batching import micro_batches
from rlhf.errors import OutOfMemory
from rlhf.models.layers.linear import copy_holders
from rlhf.models.weights.precision import Precision
from rlhf.training.engines.base import WEIGHT, Engine, LossArguments, LossModule
from rlhf.training.optimizers import fastest_optimizer, parameter_groups, total_norm
from rlhf.world import World

_FIRST_SCALE, _MIN_SCALE = 2.0**16, 1.0
_GROWTH_INTERVAL = 1000


class TorchEngine(Engine):
    scale: float
    clean_steps: int
    _scale_of_batch: float | None = None  # set by an engine whose gradients may come from an earlier loss scale
    _uses_ddp = True  # False in a subclass that reduces the gradients itself

    def __init__(self, model: nn.Module, config: Config, world: World, precision: Precision) -> None:
        super().__init__(model, config, world)
        self.module: Any = LossModule(model)
        self._has_buckets = self._uses_ddp and world.size > 1
        # A rank can redo its passes only if it has begun no all-reduce, so on a GPU that comes after them all.
        self._retries = self._uses_ddp and world.backend.has_own_memory
        for layer in copy_holders(model) if self._retries else ():
            layer.accumulates = True
        if self._has_buckets:
            for parameter in self.parameters.values():
                parameter.grad = torch.zeros_like(parameter)  # DDP makes it a view of its bucket, and not a second copy
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 has only the old name
                options: dict[str, Any] = {"broadcast_buffers": False, "gradient_as_bucket_view": True}
                self.module = DistributedDataParallel(self.module, **options)
        # The optimizer updates these handles in place of the parameters, which a subclass may shard or swap.
        self.handles = {parameter: self._handle(parameter) for parameter in self.parameters.values()}
        groups = [
            g | {"params": [self.handles[p] for p in g["params"]]} for g in parameter_groups(model, self.settings)
        ]
        self.optimizer = fastest_optimizer(groups, self.settings)
        world.backend.allow_sparse_gradients(model, self.optimizer, world.size == 1)  # all-reduce needs dense ones
        self.scales = precision.name == "fp16"
        self._load_scaler(None)

    def describe(self) -> str:
        return f"PyTorch{' DDP' if self.world.size > 1 else ''} with {type(self.optimizer).__name__}"

    def _handle(self, parameter: nn.Parameter) -> nn.Parameter:
        return parameter

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        return total_norm(gradients)

    def _gradients(self) -> list[Tensor]:
        return [handle.grad for handle in self.handles.values() if handle.grad is not None]

    def _read(self, statistics: Tensor) -> list[float]:
        norm = self._gradient_norm(self._gradients()).to(statistics.device)
        *values, self._scaled_norm = torch.cat([statistics, norm[None]]).tolist()
        return values

    def _accumulate(self, terms: list[Term]) -> dict[str, Tensor]:
        """If any rank runs out of memory, all start the step again with micro-batches half as large."""
        passes = partial(super()._accumulate, terms)
        if not self._retries:
            return passes()
        while True:
            sums = attempt(passes)
            failures = [each for each in self.world.gather(sums if isinstance(sums, OutOfMemory) else None) if each]
            if not (failures or isinstance(sums, OutOfMemory)):
                break
            self.optimizer.zero_grad(set_to_none=not self._has_buckets)
            if not (largest := self._largest_divisible(terms)):
                raise OutOfMemory.everywhere(str(failures[0]))
            self.token_budget = largest // 2
            report_retry("a training step", f"micro-batches of {self.token_budget:,} tokens", on_all_ranks=True)
        if self._has_buckets:  # a pass that adds 0 to every gradient makes DDP average them
            total = torch.stack([parameter.sum() for parameter in self.parameters.values()]).sum()
            self.module(lambda _: (total, {}), [], 0.0, {}).backward()
        return sums

    def _largest_divisible(self, terms: list[Term]) -> int:
        """Returns the tokens in the largest micro-batch of any rank that has several examples, or 0."""
        sizes = [0]
        for lengths in ([len(example) for example in term.examples] for term in terms):
            groups = (group for plan in micro_batches(lengths, self.replicas, self.token_budget) for group in plan)
            sizes += [sum(lengths[index] for index in group) for group in groups if len(group) > 1]
        return max(sizes)

    def _backward(self, arguments: LossArguments, last: bool) -> None:
        reduces = last and not self._retries
        with nullcontext() if reduces or self.world.size == 1 else self.module.no_sync():
            (self.module(*arguments) * self.scale).backward()

    def _update(self) -> float | None:
        norm = self._scaled_norm / (used := self._scale_of_batch or self.scale)
        finite = math.isfinite(norm)
        if finite:
            divisor = used * max(1.0, (norm + 1e-6) / (self.settings.max_grad_norm or math.inf))
            if self.optimizer.defaults.get("fused"):
                # The fused kernel divides as it reads, which saves a pass over the gradients.
                self.optimizer.grad_scale = torch.full((), divisor, device=self.world.device)
            else:
                torch._foreach_div_(self._gradients(), divisor)
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self._has_buckets)
        if self.scales:
            self.clean_steps = self.clean_steps + 1 if finite else 0
            growth = 0.5 if not finite else 2 if self.clean_steps % _GROWTH_INTERVAL == 0 else 1
            self.scale = max(self.scale * growth, _MIN_SCALE)
        return norm if finite else None

    def _reset_moments(self) -> None:
        super()._reset_moments()
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # clears what it cached about the moments

    def _local(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """Returns this rank's shard of a weight or moment."""
        if kind == WEIGHT:
            return self.handles[parameter].detach()
        state = self.optimizer.state[handle := self.handles[parameter]]
        return state[kind] if kind in state else torch.zeros_like(handle)  # it has never had a gradient

    def _get(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return self._local(parameter, kind)

    def _set(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        self._local(parameter, kind).copy_(value)

    def _scaler_state(self) -> dict[str, Any] | None:
        return {"scale": self.scale, "clean_steps": self.clean_steps} if self.scales else None

    def _load_scaler(self, state: dict[str, Any] | None) -> None:
        self.scale = state["scale"] if state else _FIRST_SCALE if self.scales else 1.0
        self.clean_steps = state["clean_steps"] if state else 0
