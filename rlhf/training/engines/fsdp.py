"""The engine for FSDP2 and for tensor parallelism, alone or together."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from rlhf.config.schema import Config
from rlhf.models.layers.linear import copy_holders
from rlhf.models.structure import layer_stacks
from rlhf.models.weights.gathered import GatheredCopy
from rlhf.models.weights.precision import Precision
from rlhf.training.engines.base import LossArguments, LossModule, Piece
from rlhf.training.engines.pytorch import TorchEngine
from rlhf.training.engines.tensor_parallel import Split, split_layers
from rlhf.training.optimizers import total_norm
from rlhf.world import World, all_gather


class _Root(nn.Module):
    """FSDP2 would copy the lists and dicts among its arguments, so they are passed inside a closure."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.losses = LossModule(model)

    def forward(self, work: "partial[Tensor]") -> Tensor:
        return work()


class FsdpEngine(TorchEngine):
    """Neighbouring ranks form a tensor-parallel group, and FSDP2 shards each rank's part over the replicas."""

    _uses_ddp = False

    def __init__(self, model: nn.Module, config: Config, world: World, precision: Precision) -> None:
        self.world, self._precision, width = world, precision, config.parallel.tensor
        grid, timeout = torch.arange(world.size).view(-1, width), config.train.timeout
        self._dp_group, self._tp_group = (world.subgroup(each.tolist(), timeout) for each in (grid.t(), grid))
        (self._replica, self._part), (self._replicas, self._parts) = divmod(world.rank, width), grid.shape
        self._copy = GatheredCopy(model, self._fetch, precision.weight_dtype, world.device)
        splits: dict[Tensor, Split] = {}
        partial_sums: set[Tensor] = set()
        if width > 1:
            policy = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
            splits, partial_sums = split_layers(policy, self._tp_group)
        before = dict(model.named_parameters())
        shapes = {name: weight.shape for name, weight in before.items()}
        self._root = self._sharded(_Root(model), splits)
        self._all = dict(model.named_parameters())  # FSDP2 has replaced the parameters
        self._splits = {self._all[name]: splits[old] for name, old in before.items() if old in splits}
        self._partial_sums = {self._all[name] for name, old in before.items() if old in partial_sums}
        super().__init__(model, config, world, precision)
        self.shapes = {name: shapes[name] for name in self.parameters}
        self.replica, self.replicas = self._replica, self._replicas

    def describe(self) -> str:
        degrees = {"FSDP2": self.replicas, "tensor parallelism": self._parts}
        ways = [f"{way} over {ranks} ranks" for way, ranks in degrees.items() if ranks > 1]
        return f"{' and '.join(ways)}, with {type(self.optimizer).__name__}"

    def pieces(self) -> Iterator[Piece]:
        if self._parts > 1:  # a tensor-parallel shard is not contiguous in the flattened tensor
            yield from super().pieces()
            return
        for kind in self._kinds():
            for name, parameter in self.parameters.items():
                start = self._rows(len(parameter)).start * parameter.shape[1:].numel()
                yield Piece(f"{kind}/{name}", parameter.shape, start, self._local(parameter, kind))

    def _sharded(self, root: _Root, splits: dict[Tensor, Split]) -> _Root:
        """Shards one block at a time. Only this rank's rows of a memory-mapped weight are read."""
        device, dtype, done = self.world.device, self._precision.weight_dtype, set[Tensor]()
        mesh = DeviceMesh.from_group(self._dp_group, self.world.backend.name) if self._replicas > 1 else None
        policy = MixedPrecisionPolicy(dtype if self._precision.half_weights else None, torch.float32, None, False)
        for buffer in root.buffers():
            buffer.data = buffer.data.to(device)
        for module in (*(block for stack in layer_stacks(root) for block in stack), root):
            for weight in (weight for weight in module.parameters() if weight not in done):
                source = splits[weight].part(weight.data, self._part, self._parts) if weight in splits else weight.data
                weight.data = torch.empty(
                    source.shape, dtype=torch.float32 if weight.requires_grad else dtype, device=device
                )
                weight.data[self._rows(len(source))] = source[self._rows(len(source))].to(device)
            if mesh:
                for layer in copy_holders(module) if module is not root else ():
                    layer.compute_copy.keeps = False
                fully_shard(module, mesh=mesh, mp_policy=policy)
            done.update(module.parameters())
        return root

    def _rows(self, count: int) -> slice:
        size = -(-count // self._replicas)
        return slice(min(count, self._replica * size), min(count, (self._replica + 1) * size))

    def _handle(self, parameter: nn.Parameter) -> nn.Parameter:
        """Returns a plain tensor, since fused optimizers fail on a mix of plain tensors and DTensors."""
        return nn.Parameter(_local_tensor(parameter))

    def _backward(self, arguments: LossArguments, last: bool) -> None:
        (self._root(partial(self.module, *arguments)) * self.scale).backward()
        for parameter, handle in self.handles.items() if last else ():
            handle.data, gradient, parameter.grad = _local_tensor(parameter), parameter.grad, None
            handle.grad = _local_tensor(gradient) if gradient is not None and handle.numel() else None
            if handle.grad is not None and self._parts > 1 and parameter not in self._splits:
                # Replicated gradients are averaged too, or a GPU's rounding would let the copies drift apart.
                dist.all_reduce(handle.grad, group=self._tp_group)
                handle.grad /= 1 if parameter in self._partial_sums else self._parts

    def _gradient_norm(self, gradients: list[Tensor]) -> Tensor:
        counted = (handle for p, handle in self.handles.items() if p in self._splits or not self._part)
        norm = total_norm([handle.grad for handle in counted if handle.grad is not None])
        return self.world.sum_(norm.to(self.world.device).square()).sqrt()

    def _fetch(self, name: str) -> Tensor:
        return self._unshard(self._all[name], _local_tensor(self._all[name]).to(self._precision.weight_dtype))

    def _get(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return self._unshard(parameter, self._local(parameter, kind))

    def _set(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        part = split.part(value, self._part, self._parts) if (split := self._splits.get(parameter)) else value
        self._local(parameter, kind).copy_(part[self._rows(len(part))])

    def _unshard(self, parameter: nn.Parameter, own: Tensor) -> Tensor:
        if self._replicas > 1:
            padded = own.new_zeros(-(-len(parameter) // self._replicas), *own.shape[1:])
            padded[: len(own)] = own
            own = torch.cat(all_gather(padded, self._dp_group))[: len(parameter)]
        return split.merge(all_gather(own, self._tp_group)) if (split := self._splits.get(parameter)) else own


def _local_tensor(tensor: Tensor) -> Tensor:
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor.detach()
