"""PipeDream-2BW (Narayanan et al. 2021): a pipeline that is never flushed.

Batch t runs on the weights from before the update of batch t - 1, so W(t + 1) = W(t) - step(gradient at W(t - 1)). At
each tick a stage makes one forward and one backward pass, so all stages reach the end of a step together.
"""

import copy
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from rlhf.algorithms.base import Term
from rlhf.config.schema import Config
from rlhf.models.layers.linear import copy_holders
from rlhf.models.weights.precision import Precision
from rlhf.training.engines.base import StepResult, TensorReader
from rlhf.training.engines.pipeline import PipelineEngine
from rlhf.training.engines.stage import MicroBatch
from rlhf.world import World

PREVIOUS = "previous"  # the weights before the latest update


@dataclass
class _Batch:
    work: list[MicroBatch]
    lr_factor: float


class DoubleBufferedEngine(PipelineEngine):
    """Each step reports the previous batch's result. The optimizer's handles point at the newer weights."""

    lag = 2

    def __init__(self, model: Any, config: Config, world: World, precision: Precision) -> None:
        super().__init__(model, config, world, precision)
        own = list(self.handles)
        self._versions = [dict(zip(own, own, strict=True)), {p: nn.Parameter(p.detach().clone()) for p in own}]
        self._places = [
            (module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)
        ]
        self._copies = [{layer: copy.copy(layer.compute_copy) for layer in copy_holders(model)} for _ in range(2)]
        self._newer, self._scales = 0, [self.scale] * 2
        self._in_flight: _Batch | None = None  # the batch whose last passes have yet to run
        self._unreported: StepResult | None = None

    def settle(self) -> None:
        """Drains the pipeline, which changes no result."""
        if batch := self._in_flight:
            self._ticks([*batch.work, *[None] * len(batch.work)])
            self._in_flight, self._unreported = None, self._apply(batch)

    def state_dict(self) -> dict[str, Any]:
        older = {"scale": self._scales[1 - self._newer], "unreported": self._unreported and asdict(self._unreported)}
        return super().state_dict() | {PREVIOUS: older}

    def load(self, read: TensorReader, state: dict[str, Any]) -> None:
        """From another engine's checkpoint, both weight versions start out equal, as at the start of a run."""
        self._in_flight = None
        super().load(read, state)
        older = state.get(PREVIOUS, {})
        self._scales[self._newer], self._scales[1 - self._newer] = self.scale, older.get("scale", self.scale)
        self._unreported = StepResult(**older["unreported"]) if older.get("unreported") else None
        for parameter, handle in self.handles.items():
            self._versions[0][parameter].grad = self._versions[1][parameter].grad = None
            if not older:
                self._local(parameter, PREVIOUS).copy_(handle.detach())
        for compute_copy in (each for copies in self._copies for each in copies.values()):
            compute_copy.tensor = None

    def _step(self, terms: list[Term], lr_factor: float) -> StepResult:
        # While the previous batch is in flight its update is pending, so the newer weights are one update behind.
        version = self._newer if self._in_flight else 1 - self._newer
        work = self.split_micro_batches(terms, self._scales[version])
        earlier, self._in_flight = self._in_flight, _Batch(work, lr_factor)
        for micro_batch in work:
            micro_batch.version = version
        self._ticks([*(earlier.work if earlier else [None] * len(work)), *work])
        result, self._unreported = self._apply(earlier) if earlier else self._unreported, None
        return result or StepResult({}, False, True, self.loss_scale, False)

    def _ticks(self, line: list[MicroBatch | None]) -> None:
        """`line` holds the previous batch and this one. A micro-batch advances by one stage at each tick."""
        forward_lag, backward_lag = self.index, 2 * (self.pipeline.stages - 1) - self.index
        for tick in range(len(line) // 2, len(line)):
            forward, backward, gradient = line[tick - forward_lag], line[tick - backward_lag], None
            if forward:
                self._use(forward.version)
                self._forward(forward)
            output = forward.output if forward else None
            if backward:
                self._use(backward.version)
                gradient = self._backward_pass(backward)
                self.stage.run_postponed()
            next_forward = None if self.stage.is_first else line[tick + 1 - forward_lag]
            next_backward = None if self.stage.is_last else line[tick + 1 - backward_lag]
            receives = [(self._input_buffer(next_forward), -1), (self._upstream_buffer(next_backward), +1)]
            self._exchange([(output, +1), (gradient, -1)], receives)

    def _apply(self, batch: _Batch) -> StepResult:
        """Applies a batch's update. It ran on the older weights, whose buffer is now free to hold the newest."""
        self._newer, self._scale_of_batch = batch.work[0].version, batch.work[0].scale
        for parameter, handle in self.handles.items():
            weight = self._versions[self._newer][parameter]
            handle.data, handle.grad, weight.grad = weight.data.copy_(handle.data), weight.grad, None
        self._use(self._newer)
        result = self._apply_gradients(self._all_reduce(batch.work), batch.lr_factor)
        self._scales[self._newer] = self.scale
        return result

    def _use(self, version: int) -> None:
        for module, name, parameter in self._places:
            module._parameters[name] = self._versions[version][parameter]
        for layer, compute_copy in self._copies[version].items():
            layer.compute_copy = compute_copy

    def _handle(self, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(parameter.detach())

    def _kinds(self, state: dict[str, Any] | None = None) -> list[str]:
        return [*super()._kinds(), PREVIOUS] if state is None or PREVIOUS in state else super()._kinds()

    def _local(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return self._versions[1 - self._newer][parameter].data if kind == PREVIOUS else super()._local(parameter, kind)
