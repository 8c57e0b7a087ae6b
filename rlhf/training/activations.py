"""Estimates the bytes of a layer's activations for each token."""

from dataclasses import dataclass

from rlhf.backends.delta_rule import CHUNK
from rlhf.config.schema import Model
from rlhf.models.weights.precision import Precision
from rlhf.training.model_size import Block, Size

_CPU_VECTORS = 24  # hidden-size vectors that a dense layer keeps for each token


@dataclass(frozen=True)
class Activations:
    settings: Model
    size: Size
    precision: Precision
    on_gpu: bool
    has_linear_kernels: bool
    tokens: int  # in the longest sequence

    @property
    def stream(self) -> int:
        """The bytes of a number in the residual stream."""
        return self.precision.weight_dtype.itemsize

    @property
    def matmul(self) -> int:
        return 2 if self.precision.name in ("bf16", "fp16") else 4

    @property
    def attention(self) -> int:
        return (self.precision.attention_dtype or self.precision.weight_dtype).itemsize

    def saved(self) -> float:
        """Returns what the average layer saves for the backward pass."""
        return sum(map(self._saved, self.size.each)) / self.size.layers

    def transient(self) -> float:
        """Returns what the backward pass of experts, or of a recurrent layer, needs for a moment beyond that."""
        return max(max(self._expert_transient(block), self._scan(block)) for block in self.size.each)

    def inference(self) -> float:
        """With no backward pass, attention's tensors and the norms' inputs are gone by the time of the MLP."""
        return max(self.saved() - (4 * self.attention + 2 * self.stream) * self.size.width, self.transient())

    def _saved(self, block: Block) -> float:
        size, stream = self.size, self.stream
        # A recurrent layer keeps its projections' outputs, and fp32 values around its gated norm.
        extra = self._experts(block) + self.attention * (block.channels + 2 * block.recurrent) + 18 * block.recurrent
        if not self.on_gpu:
            return extra + stream * _CPU_VECTORS * size.width + 4 * size.heads * self.tokens
        return extra + (self._fused(block) if size.is_fused else self._unfused(block))

    def _fused(self, block: Block) -> float:
        width, stream = self.size.width, self.stream
        # The residual stream twice; its two norms; attention's inputs before and after RoPE, and its output.
        vectors = 2 * width + 3 * block.queries + 5 * block.keys + 3 * block.gates
        mlp = self._unfused_mlp(block) if block.routed else self.attention * 3 * block.mlp
        # Beside quantized weights, peft's adapters keep their inputs in fp32.
        widened = (stream - self.attention) * (2 * width + block.recurrent + block.mlp) + stream * block.queries
        copies = widened if self.settings.quantize else 0
        return 2 * stream * width + self.attention * vectors + mlp + copies

    def _unfused(self, block: Block) -> float:
        size, stream, matmul = self.size, self.stream, self.matmul
        around = self.attention * 4 * size.width + self._unfused_mlp(block)
        if self.settings.lora:  # the norms' inputs, and the adapters'
            return around + stream * 5 * size.width
        inputs = matmul * (6 if size.gated and matmul < stream else 3)  # each matmul casts its own
        return around + (stream * (4 if size.gated else 2) + inputs) * size.width

    def _unfused_mlp(self, block: Block) -> float:
        return (self.stream if self.settings.lora else self.matmul) * (4 if self.size.gated else 2) * block.mlp

    def _experts(self, block: Block) -> float:
        """A token has a row at each of its experts: the input, the gate's input and output, and that output weighed."""
        inner = 4 if self.settings.lora else self.matmul
        return block.routed * (self.matmul * (self.size.width + block.expert) + 3 * inner * block.expert)

    def _expert_transient(self, block: Block) -> float:
        return block.routed * self.size.width * (3 if self.settings.lora else 2) * self.matmul

    def _scan(self, block: Block) -> float:
        """The convolution and the scan are recomputed. The reference keeps fp32 values, and each chunk's state."""
        convolution = (2 * self.stream + 2 * self.attention) * block.channels
        if self.has_linear_kernels or not block.recurrent:
            return convolution
        return convolution + 4 * (16 * block.recurrent + self.size.state / self.size.layers / CHUNK)
