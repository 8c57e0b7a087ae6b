"""The gated delta rule by the Triton kernels of flash-linear-attention, which is an optional dependency."""

import importlib
import importlib.util
from types import ModuleType

from torch import Tensor

from rlhf.backends.delta_rule import DeltaInputs


def is_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def kernels() -> ModuleType:
    return importlib.import_module("fla.ops.gated_delta_rule")


def scan(inputs: DeltaInputs, bounds: Tensor, on_host: Tensor) -> tuple[Tensor, Tensor]:
    """`bounds` are where the sequences start and end. With their copy `on_host`, the library need not wait for them."""
    query, key, value, log_decay, beta = (part[None] for part in inputs)
    output, states = kernels().chunk_gated_delta_rule(
        *(query, key, value),
        g=log_decay,
        beta=beta,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
        cu_seqlens_cpu=on_host,
    )
    return output[0], states


def step_(states: Tensor, inputs: DeltaInputs) -> Tensor:
    query, key, value, log_decay, beta = (part[:, None] for part in inputs)
    output, advanced = kernels().fused_recurrent_gated_delta_rule(
        *(query, key, value),
        g=log_decay,
        beta=beta,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    states.copy_(advanced)
    return output[:, 0]
