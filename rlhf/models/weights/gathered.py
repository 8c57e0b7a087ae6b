"""Models whose weights are sharded over the ranks, and gathered only while they are used."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlhf.models.layers.linear import drop_compute_copies
from rlhf.models.structure import layer_stacks
from rlhf.world import World, all_gather, full_weight


class GatheredCopy:
    """A copy for inference. `fetch` returns a full weight by name, and every rank must call it in the same order."""

    def __init__(
        self, model: nn.Module, fetch: Callable[[str], Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        empty: dict[int, nn.Parameter] = {}
        for name, weight in model.named_parameters():
            empty[id(weight)] = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
            empty[id(weight)].fetch = partial(lambda name: fetch(name).to(device, dtype), name)  # type: ignore[attr-defined]
        self.model = copy.deepcopy(model, empty).to(device)

    @contextmanager
    def filled(self, layerwise: bool) -> Iterator[nn.Module]:
        """If `layerwise`, each block is gathered only while it runs, so all ranks must make equally many passes."""
        blocks = [block for stack in layer_stacks(self.model) for block in stack] if layerwise else []
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        with ExitStack() as cleanup:
            cleanup.callback(_empty, self.model)
            for block in blocks:
                cleanup.enter_context(block.register_forward_pre_hook(lambda block, _: _fill(block.parameters())))
                cleanup.enter_context(block.register_forward_hook(lambda block, *_: _empty(block)))
            _fill(weight for weight in self.model.parameters() if weight not in in_blocks)
            yield self.model


class ShardedModel:
    """A frozen model of which each rank keeps a shard of every weight, in its stored dtype."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, world: World, offload: bool) -> None:
        self._device, self._slices = world.device, {}
        for name, weight in model.named_parameters():
            size = -(-weight.numel() // world.size)
            own = weight.detach().flatten()[world.rank * size :][:size]
            own = F.pad(own, (0, size - len(own))).clone()
            self._slices[name] = (world.backend.parked(own) if offload else own.to(world.device)), weight.shape
        self._copy = GatheredCopy(model, self._fetch, dtype, world.device)
        self.model = self._copy.model

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with torch.no_grad(), self._copy.filled(layerwise=True):
            yield

    def _fetch(self, name: str) -> Tensor:
        own, shape = self._slices[name]
        return torch.cat(all_gather(own.to(self._device, non_blocking=True)))[: shape.numel()].view(shape)


def _fill(weights: Iterable[nn.Parameter]) -> None:
    for weight in weights:
        weight.data = full_weight(weight)


def _empty(module: nn.Module) -> None:
    drop_compute_copies(module)
    for weight in module.parameters():
        weight.data = weight.data.new_empty(0)
