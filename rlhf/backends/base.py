"""The backend interface, with a reference implementation in plain PyTorch. Overrides must give the same results."""

import functools
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rlhf.backends import delta_rule
from rlhf.backends import logits as plain
from rlhf.backends.attention import Attend, AttendWithSinks, KVCache, PaddedAttention
from rlhf.backends.delta_rule import DeltaInputs
from rlhf.backends.groups import Groups
from rlhf.backends.modules import PackedWeight, Repeats
from rlhf.types import Ints

CHUNK_LOGITS = 1 << 25  # on a CPU
GPU_BYTES_PER_CHUNK_LOGIT = 256  # of all its memory
BYTES_PER_SAMPLED_LOGIT = 16  # at the peak of a decoding step

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., object])


@dataclass
class _Switches:
    off: set[str] = field(default_factory=set)
    only: tuple[str, ...] | None = None
    asked: set[str] | None = None


switches: dict[str, _Switches] = defaultdict(_Switches)  # keyed by device type, so `cuda` and `cuda:0` agree


def fast_path(name: str) -> Callable[[Method], Method]:
    """Marks an override as a fast path. While that path is off, `Backend`'s reference implementation runs instead."""

    def mark(fast: Method) -> Method:
        reference = getattr(Backend, fast.__name__)

        @functools.wraps(fast)
        def dispatch(self: Backend, *arguments: object, **options: object) -> object:
            return (fast if self.uses(name) else reference)(self, *arguments, **options)

        return cast(Method, dispatch)

    return mark


class Backend:
    """A method whose name ends in `_` overwrites its first tensor.

    Only attention, `delta_rule` and `install` involve autograd.
    """

    is_gpu = False  # sets the defaults of the traits below
    sync_interval = 1  # decoding steps between reading the sampled tokens back to the host
    paths: tuple[str, ...] = ()  # the names of all its fast paths

    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, device.type

    # Code outside this package asks for one of these traits, and never for the kind of device.
    @property
    def has_own_memory(self) -> bool:
        """Whether the device's memory is separate from the host's."""
        return self.is_gpu

    @property
    def prefers_half(self) -> bool:
        """Whether 16-bit weights and attention are faster than fp32 ones, and not just 16-bit matmuls."""
        return self.is_gpu

    @property
    def is_launch_bound(self) -> bool:
        """Whether kernel launches cost so much that fewer, larger operations are faster."""
        return self.is_gpu

    @property
    def has_nccl(self) -> bool:
        return torch.distributed.Backend.default_device_backend_map.get(self.name) == "nccl"

    def fast_paths(self) -> list[str]:
        """Returns the names of the fast paths that are on."""
        return [name for name in self.paths if self.uses(name)]

    def uses(self, name: str) -> bool:
        state = switches[self.name]
        if not torch.compiler.is_compiling() and state.asked is not None:
            state.asked.add(name)
        return name not in state.off if state.only is None else name in state.only

    def switch_off(self, name: str) -> None:
        """Turns a path off for the rest of the process. An existing optimizer or decoder keeps using it."""
        switches[self.name].off.update(self._known(name))

    @contextmanager
    def only(self, *names: str) -> Iterator[None]:
        """Turns on only these paths inside the block, even if they were switched off."""
        state = switches[self.name]
        before, state.only = state.only, self._known(*names)
        try:
            yield
        finally:
            state.only = before

    @contextmanager
    def without(self, names: Sequence[str]) -> Iterator[None]:
        """Turns off these paths inside the block. It skips those of other devices."""
        off = switches[self.name].off
        added = set(names).intersection(self.paths) - off
        off |= added
        try:
            yield
        finally:
            off -= added

    def switch_state(self) -> Hashable:
        """Returns a value that changes whenever a path is switched on or off."""
        return frozenset(switches[self.name].off), switches[self.name].only

    @contextmanager
    def noting(self, asked: set[str]) -> Iterator[None]:
        """Records in `asked` each path that the code inside the block reaches."""
        switches[self.name].asked = asked
        try:
            yield
        finally:
            switches[self.name].asked = None

    def _known(self, *names: str) -> tuple[str, ...]:
        if unknown := set(names) - set(self.paths):
            raise ValueError(f"{self.name} has no fast path {min(unknown)!r}. It has: {', '.join(self.paths)}.")
        return names

    def device_count(self) -> int:
        return torch.accelerator.device_count() if self.is_gpu else 1

    def adopt_thread(self) -> None:
        """Selects this rank's GPU in the calling thread, since a new thread starts on the host's first GPU."""
        if self.is_gpu and self.device.index is not None:
            torch.accelerator.set_device_index(self.device.index)

    def now(self) -> Any:
        """Returns a timestamp for `seconds_between`: the moment when the device finishes the work queued so far."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        return end - start

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def spare_memory(self) -> int:
        """Returns how many bytes an offloaded model may load onto the device, leaving room for activations."""
        return 0

    def free_memory(self) -> int | None:
        """Returns the bytes that a KV cache may grow into, or None if nothing should depend on that."""
        return None

    def logits_per_chunk(self) -> int:
        """Returns how many logits the output head computes at once."""
        return CHUNK_LOGITS

    def parked(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to host memory, pinned if that makes copies to the device faster."""
        return tensor.cpu()

    def matmul_name(self) -> str:
        return f"{platform.machine()}, {torch.get_num_threads()} threads"

    def fast_precisions(self) -> list[str]:
        """Returns the precisions whose matmuls are faster than fp32, best first."""
        return []

    def has_int16(self) -> bool:
        """Whether the matmuls support `int16`, which lets them round fp32 operands to 16-bit integers."""
        return False

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(np.asarray(values)).to(self.device, dtype)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. The result waits for that copy alone, and not for work that is queued later."""
        return tensor.cpu

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Like `torch.empty`, for a large tensor that is allocated repeatedly. A backend may recycle the memory."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else self.empty(tensor.shape, dtype).copy_(tensor)

    def release_buffers(self) -> None:
        """Frees the memory that `empty` keeps for reuse."""

    def cache_blocks(self, matrix: Tensor) -> Iterator[slice]:
        """Yields blocks of rows that fit in the CPU cache, so that several passes cost little more than one."""
        yield slice(0, len(matrix))

    def install(self, model: nn.Module) -> None:
        """Replaces modules of a Hugging Face model by faster ones. The model may still be on the host."""

    def matmul(self, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        return left @ right

    def set_matmul(self, result: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        """`result[:] = left @ right`"""
        return torch.mm(left, right, out=result) if left.dtype == result.dtype else result.copy_(left @ right)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        """Computes `total + left @ right` in fp32, in place."""
        return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)

    def wide_matmul(self, left: Tensor, right: Tensor, int16: bool = False) -> Tensor:
        """Like `matmul`, for a result as large as the logits."""
        return self.set_matmul(self.empty((len(left), right.shape[1]), left.dtype), left, right, int16)

    def affine(
        self, rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int16: bool = False
    ) -> Tensor:
        """Returns `rows @ weight.T + bias`, with the addition done in `dtype`."""
        result = self.matmul(rows, weight.t(), int16).to(dtype)
        return result if bias is None else result.add_(bias)

    def grouped_matmul(self, rows: Tensor, weights: Tensor, groups: Groups, int16: bool = False) -> Tensor:
        """Multiplies each group's rows by its own matrix of `weights` [groups, in, out]."""
        result = self.empty((len(rows), weights.shape[2]), rows.dtype)
        for group, span in groups.spans:
            self.set_matmul(result[span], rows[span], weights[group], int16)
        return result

    def grouped_outer(self, left: Tensor, right: Tensor, groups: Groups, int16: bool = False) -> Tensor:
        """Returns `left.T @ right` over the rows of each group, which is the gradient of its matrix."""
        result = self.empty((groups.count, left.shape[1], right.shape[1]), left.dtype).zero_()
        for group, span in groups.spans:
            self.set_matmul(result[group], left[span].t(), right[span], int16)
        return result

    def prepack(self, weight: Tensor, int16: bool = False) -> PackedWeight | None:
        """Packs a weight [out, in] for repeated matmuls with few rows. Returns None if that would not help."""
        return None

    def attention(self, rows: Sequence[Ints], first_read: Sequence[int] | None = None) -> Attend:
        """Plans attention for packed sequences. Outputs before position `first_read[i]` of sequence i may be wrong."""
        return PaddedAttention(rows, self.device)

    def attention_with_sinks(self, rows: Sequence[Ints]) -> AttendWithSinks:
        return PaddedAttention(rows, self.device)

    def delta_rule(self, inputs: DeltaInputs, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Runs linear attention on sequences that lie end to end. Returns the outputs, and each one's last state."""
        return delta_rule.scan(inputs, lengths)

    def delta_rule_step_(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        return delta_rule.step_(states, inputs)

    def kv_cache(self, slots: int, max_tokens: int) -> KVCache:
        return KVCache(self.device, slots, max_tokens)

    def decode_rows(self, vocabulary: int, state_bytes: int = 0) -> int:
        """Returns `memory.decode_rows: auto` on the fast path. `state_bytes` is a row's recurrent state."""
        return 64

    def micro_batch_tokens(self) -> int:
        """Returns the value of `memory.micro_batch_tokens: auto`, if the model leaves room for it."""
        return 2048

    def fused(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls a function of `layer_math`, which a backend may compile."""
        return function(*arguments)

    def repeats_in(self, ids: Ints) -> Repeats | None:
        """Finds the repeated tokens, if it pays to run token-wise modules once for each distinct token."""
        return None

    def copy_rotated(
        self, parts: Sequence[Tensor], copies: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: float
    ) -> None:
        """Copies queries, keys and values, applying RoPE to the leading dimensions of each query and key head."""
        for part, copy in zip(parts, copies, strict=True):
            copy.copy_(part)
        for pair in zip(parts[:2], copies[:2], strict=True):
            (first, second), (new_first, new_second) = (heads[..., : 2 * cos.shape[2]].chunk(2, -1) for heads in pair)
            new_first.mul_(cos).addcmul_(second, sin, value=-direction)
            new_second.mul_(cos).addcmul_(first, sin, value=direction)

    def score_(
        self, logits: Tensor, targets: Tensor, temperature: float, leave_gradient: bool
    ) -> tuple[Tensor, Tensor | float]:
        """Returns the log-probs of `targets` [n, 1], and a scale.

        With `leave_gradient`, `logits` is overwritten with scale * (probabilities - one-hot).
        """
        picked = []
        for block in self.cache_blocks(logits):
            logprobs = plain.logprobs_(logits[block], temperature)
            picked.append(logprobs.gather(1, targets[block]))
            if leave_gradient:
                logits[block] = plain.probabilities_(logprobs).scatter_(1, targets[block], picked[-1].expm1())
        return torch.cat(picked)[:, 0], 1.0

    def draw(self, logits: Tensor, noise: Tensor, temperature: float, block: int) -> tuple[Tensor, Tensor] | None:
        """May return the tokens that `rollout.draws.draw` gives, and their log-probs, straight from the logits."""
        return None

    def live_rows_(self, gradient: Tensor, factors: Tensor) -> tuple[Tensor, Tensor | slice]:
        """May drop rows whose factor is 0. Returns the remaining rows and their indices."""
        return gradient, slice(None)

    def divergences_(
        self, logits: Sequence[Tensor], vocabulary: int, targets: Tensor, floors: Tensor, temperature: float
    ) -> Tensor:
        """Returns [n, 3]: the target's log-ratio, the KL, and the mean log-ratio of the tokens above the floor."""
        own, other = (plain.logprobs_(side, temperature)[:, :vocabulary] for side in logits)
        ratios = torch.sub(own, other, out=other).nan_to_num_(0, 0, 0)  # a banned token is -inf in both
        sampled, probabilities = ratios.gather(1, targets[:, None])[:, 0], plain.probabilities_(own)
        exact = ratios.mul_(probabilities).sum(-1)
        kept = plain.at_least(probabilities, torch.minimum(floors[:, None], probabilities.amax(-1, keepdim=True)))
        return torch.stack([sampled, exact, ratios.mul_(kept).sum(-1) / probabilities.mul_(kept).sum(-1)], 1)

    def keep_nucleus_(self, probabilities: Tensor, top_p: float) -> Tensor:
        """Zeroes the tokens outside top-p, keeping ties. Returns each row's smallest kept probability, [n]."""
        return self.keep_from_(probabilities, plain.nucleus_by_histograms(probabilities, top_p))

    def keep_from_(self, probabilities: Tensor, cutoffs: Tensor) -> Tensor:
        for rows in self.cache_blocks(probabilities):
            probabilities[rows].mul_(plain.at_least(probabilities[rows], cutoffs[rows]))
        return cutoffs[:, 0]

    def with_same_norm(self, gradient: Tensor) -> Tensor:
        """Returns a tensor with the same norm as `gradient`, for which PyTorch computes the norm accurately."""
        return gradient

    def adamw(self, groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, fused=True, **options)

    def allow_sparse_gradients(self, model: nn.Module, optimizer: torch.optim.Optimizer, allowed: bool) -> None:
        """Lets embeddings have sparse gradients, if the optimizer supports them."""
