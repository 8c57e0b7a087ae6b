"""Qwen3.5's linear attention on packed sequences: a short causal convolution, and then the gated delta rule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from rlhf.backends import backend_for
from rlhf.backends.attention import KVCache
from rlhf.backends.delta_rule import DeltaInputs
from rlhf.models.layers.layout import Packed
from rlhf.models.layers.projections import project


class PackedDeltaNet(nn.Module):
    """A sequence's state is the convolution's last inputs, and the delta rule's matrices."""

    projections = (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("out_proj",))
    layer_idx: int
    activation: str
    conv_kernel_size: int
    conv_dim: int
    key_dim: int
    value_dim: int
    head_k_dim: int
    head_v_dim: int
    num_v_heads: int
    attention_dtype: torch.dtype | None
    conv1d: nn.Module
    norm: nn.Module
    A_log: Tensor
    dt_bias: Tensor

    def forward(
        self, hidden_states: Tensor, *args: object, layout: Packed | KVCache | None = None, **options: Any
    ) -> Tensor:
        if layout is None:
            return super().forward(hidden_states, *args, **options)
        sizes = [self.conv_dim, self.value_dim, self.num_v_heads, self.num_v_heads]
        inputs, gates, betas, rates = self._project(0, hidden_states.squeeze(0)).split(sizes, 1)
        log_decay = -self.A_log.float().exp() * F.softplus(rates.float() + self.dt_bias)
        arguments = inputs, log_decay, betas.float().sigmoid()
        if isinstance(layout, KVCache):
            mixed = self._step(layout, *arguments)
        elif torch.is_grad_enabled():  # its intermediate values are several times the size of its inputs
            mixed = checkpoint(self._scan, layout, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            mixed = self._scan(layout, *arguments)
        gated = self.norm(mixed.flatten(0, 1), gates.reshape(-1, self.head_v_dim))
        return self._project(1, gated.view(len(inputs), -1).to(inputs.dtype))[None]

    def _scan(self, layout: Packed, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Each sequence gets its own copy of a shared prefix, and zeros before it for the convolution to read."""
        apart = layout.apart(self.conv_kernel_size - 1)
        spaced = F.pad(inputs, (0, 0, 0, 1)).index_select(0, apart.spaced)
        convolved = self._convolve(spaced[None])[0].index_select(0, apart.unspaced)
        rule = self._rule_inputs(convolved, *(part.index_select(0, apart.rows) for part in (log_decay, beta)))
        mixed, matrices = backend_for(inputs.device).delta_rule(rule, apart.lengths)
        layout.keep_states(self.layer_idx, lambda: (spaced[apart.tails], matrices))
        return mixed.index_select(0, apart.places)

    def _step(self, cache: KVCache, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        shapes = (self.conv_kernel_size - 1, self.conv_dim), (self.num_v_heads, self.head_k_dim, self.head_v_dim)
        stored = cache.states_for(self.layer_idx, shapes, (inputs.dtype, torch.float32))
        (recent, matrices), is_live = (state[: len(inputs)] for state in stored), cache.is_live[:, None]
        window = torch.cat([recent, inputs[:, None]], 1)
        recent.copy_(window[:, 1:].where(is_live[..., None], recent))
        convolved = self._convolve(window)[:, self.conv_kernel_size - 1]
        rule = self._rule_inputs(convolved, log_decay * is_live, beta * is_live)
        return backend_for(inputs.device).delta_rule_step_(matrices, rule)

    def _convolve(self, rows: Tensor) -> Tensor:
        """`rows` is [sequences, tokens, channels]."""
        return self.conv1d(rows.mT.to(self.A_log.dtype)).mT.to(self.attention_dtype or rows.dtype)

    def _rule_inputs(self, convolved: Tensor, log_decay: Tensor, beta: Tensor) -> DeltaInputs:
        query, key, value = ACT2FN[self.activation](convolved).split([self.key_dim, self.key_dim, self.value_dim], 1)
        query, key = (part.unflatten(1, (-1, self.head_k_dim)) for part in (query, key))
        return DeltaInputs(query, key, value.unflatten(1, (-1, self.head_v_dim)), log_decay, beta)

    def _project(self, group: int, rows: Tensor) -> Tensor:
        layers = [self.get_submodule(name) for name in self.projections[group]]
        if backend_for(rows.device).is_launch_bound:
            return project(layers, rows)
        return torch.cat([layer(rows) for layer in layers], 1)
