"""Pipeline parallelism for SFT: each rank holds consecutive layers, and micro-batches flow through them.

The schedules are our own. PyTorch's pad every micro-batch to one shape, and its zero-bubble ones run a backward pass
twice, which the fused head cannot.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.algorithms.base import Term
from rlhf.config.schema import Config
from rlhf.models.weights.gathered import GatheredCopy
from rlhf.models.weights.precision import Precision
from rlhf.training.engines.base import Piece, StepResult
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.training.engines.stage import MicroBatch, Stage
from rlhf.training.optimizers import total_norm
from rlhf.world import World

Transfers = list[tuple[Tensor | None, int]]  # each tensor with the offset of the peer stage, +1 or -1


class PipelineEngine(TorchEngine):
    """Runs 1F1B, or ZB-H1 (Qi et al. 2024), which defers the weight gradients to fill pipeline bubbles."""

    _uses_ddp = False

    def __init__(self, model: Any, config: Config, world: World, precision: Precision) -> None:
        self.pipeline, self.index = config.pipeline, world.rank % config.pipeline.stages
        self._copy = GatheredCopy(model, lambda name: self.weight(name), torch.float32, world.device)
        self._full_shapes = {parameter: parameter.shape for parameter in model.parameters()}
        self.stage = Stage(model, self.index, self.pipeline.stages, world.device)
        super().__init__(model, config, world, precision)
        self.shapes = {name: self._full_shapes[parameter] for name, parameter in self.parameters.items()}
        grid, timeout = torch.arange(world.size).view(-1, self.pipeline.stages), config.train.timeout
        self.replica, self.replicas = world.rank // self.pipeline.stages, len(grid)
        self._stages = world.subgroup(grid.tolist(), timeout)
        # The groups that all-reduce a weight's gradient, keyed by how many stages hold the weight.
        self._holding = {
            1: world.subgroup(grid.t().tolist(), timeout),
            2: world.subgroup([grid[:, [0, -1]].flatten().tolist()], timeout),
        }
        dist.barrier(self._stages)  # NCCL wants every rank in a group's first call
        self._times: list[Any] = []
        if self.pipeline.schedule == "zero_bubble":
            self.stage.postpone_weight_gradients()

    def describe(self) -> str:
        name = {"1f1b": "1F1B", "zero_bubble": "zero-bubble", "2bw": "2BW"}[self.pipeline.schedule]
        copies = f", in {self.replicas} replicas" if self.replicas > 1 else ""
        sizes = f"{self.pipeline.stages} stages and {self.pipeline.micro_batches} micro-batches"
        return f"a {name} pipeline of {sizes}{copies}"

    def step(self, terms: list[Term], lr_factor: float) -> StepResult:
        start, self._times = self.world.backend.now(), []
        result = self._step(terms, lr_factor)
        backend = self.world.backend
        busy = sum(backend.seconds_between(*pair) for pair in zip(self._times[::2], self._times[1::2], strict=True))
        shares = self.world.gather(1 - busy / backend.seconds_between(start, backend.now()))
        result.metrics["time/bubble_share"] = sum(shares) / len(shares)
        return result

    def pieces(self) -> Iterator[Piece]:
        for kind in self._kinds():
            for number, (name, parameter) in enumerate(self.parameters.items()):
                if self.stage.holders[parameter][0] == self.index and number % self.replicas == self.replica:
                    yield Piece(f"{kind}/{name}", self.shapes[name], 0, self._local(parameter, kind))

    def _step(self, terms: list[Term], lr_factor: float) -> StepResult:
        work, stage = self.split_micro_batches(terms, self.scale), self.stage
        ahead = self.pipeline.stages - 1 - self.index  # the warm-up: forward passes before the first backward pass
        for micro_batch in work[:ahead]:
            self._exchange([], [(self._input_buffer(micro_batch), -1)])
            self._forward(micro_batch)
            self._exchange([(micro_batch.output, +1)], [])
        self._exchange([], [(self._input_buffer(work[ahead]), -1)])
        for number, micro_batch in enumerate(work):
            coming, next_one = (work[at] if at < len(work) else None for at in (number + ahead, number + ahead + 1))
            if coming:
                self._forward(coming)
            self._exchange([(coming.output if coming else None, +1)], [(self._upstream_buffer(micro_batch), +1)])
            gradient = self._backward_pass(micro_batch)
            requests = self._start_exchange([(gradient, -1)], [(self._input_buffer(next_one), -1)])
            with self._busy():
                stage.run_postponed(leaving=self.index if number + 1 < len(work) else 0)
            for request in requests:
                request.wait()
        return self._apply_gradients(self._all_reduce(work), lr_factor)

    def split_micro_batches(self, terms: list[Term], scale: float) -> list[MicroBatch]:
        """A short last batch leaves some micro-batches empty. Those run a dummy example with weight 0."""
        (term,), count = terms, self.pipeline.micro_batches
        ordered = sorted(term.examples, key=len)
        parts = [ordered[self.replica :: self.replicas][index::count] for index in range(count)]
        return [MicroBatch(term.loss, part or ordered[:1], bool(part) / term.count, scale) for part in parts]

    def _input_buffer(self, micro_batch: MicroBatch | None) -> Tensor | None:
        if micro_batch is None or self.stage.is_first:
            return None
        micro_batch.received = self.stage.empty_states(micro_batch)
        return micro_batch.received

    def _upstream_buffer(self, micro_batch: MicroBatch | None) -> Tensor | None:
        if micro_batch is None or self.stage.is_last:
            return None
        micro_batch.upstream = self.stage.empty_states(micro_batch)
        return micro_batch.upstream

    def _start_exchange(self, sends: Transfers, receives: Transfers) -> list[dist.Work]:
        """Starts all sends and receives as one batch, so that two neighbours cannot deadlock."""
        operations = [
            dist.P2POp(operation, tensor.detach().contiguous(), self.world.rank + side, self._stages)
            for operation, transfers in ((dist.isend, sends), (dist.irecv, receives))
            for tensor, side in transfers
            if tensor is not None and 0 <= self.index + side < self.pipeline.stages
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def _exchange(self, sends: Transfers, receives: Transfers) -> None:
        for request in self._start_exchange(sends, receives):
            request.wait()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._times.append(self.world.backend.now())
        yield
        self._times.append(self.world.backend.now())

    def _forward(self, micro_batch: MicroBatch) -> None:
        with self._busy():
            self.stage.forward(micro_batch)

    def _backward_pass(self, micro_batch: MicroBatch) -> Tensor | None:
        with self._busy():
            return self.stage.backward(micro_batch)

    def _all_reduce(self, work: list[MicroBatch]) -> dict[str, Tensor]:
        """All-reduces each gradient over the ranks that hold its weight. Returns this rank's part of the loss."""
        for parameter, handle in self.handles.items():
            if self.index in (holders := self.stage.holders[parameter]) and len(holders) * self.replicas > 1:
                handle.grad = torch.zeros_like(handle) if handle.grad is None else handle.grad
                dist.all_reduce(handle.grad, group=self._holding[len(holders)])
        total = sum(each.statistics.get("train/loss", 0) * each.weight for each in work)
        return {"train/loss": torch.zeros((), device=self.world.device) + total}

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        own = (handle for p, handle in self.handles.items() if self.stage.holders[p][0] == self.index)
        square = total_norm([handle.grad for handle in own if handle.grad is not None]).to(self.world.device).square()
        return self.world.sum_(square / self.replicas).sqrt()

    def _update(self) -> float | None:
        with self._busy():
            return super()._update()

    def _get(self, parameter: nn.Parameter, kind: str) -> Tensor:
        source, shape = self.stage.holders[parameter][0], self._full_shapes[parameter]
        tensor = self._local(parameter, kind) if self.index == source else torch.empty(shape, device=self.world.device)
        dist.broadcast(tensor, group=self._stages, group_src=source)
        return tensor

    def _set(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        if self.index in self.stage.holders[parameter]:
            super()._set(parameter, kind, value)
