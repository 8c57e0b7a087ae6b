"""Chooses a precision by measuring its error on the real model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.backends import backend_for
from rlhf.config.schema import Model
from rlhf.errors import InputError
from rlhf.models.language_model import LanguageModel, with_routes_of
from rlhf.models.layers.linear import drop_compute_copies
from rlhf.models.prediction import Distribution
from rlhf.models.weights.offload import converted_per_module
from rlhf.types import Tokens

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int16": torch.int16}
TOLERANCE = 0.05  # nats per token


@dataclass(frozen=True)
class Precision:
    name: str  # the matmuls' dtype
    half_weights: bool = False  # 16-bit weights and activations too, with fp32 master weights in the engine
    half_attention: bool = False  # 16-bit attention and KV cache with fp32 weights, as a GPU's flash kernel needs

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.name]

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.dtype if self.half_weights else torch.float32

    @property
    def attention_dtype(self) -> torch.dtype | None:
        return self.dtype if self.half_attention else None

    def __str__(self) -> str:
        if self.half_attention:
            return f"{self.name} matmuls and attention"
        return self.name if self.name == "fp32" else f"{self.name} {'weights' if self.half_weights else 'matmuls'}"


FP32 = Precision("fp32")
Wrapped = TypeVar("Wrapped", bound=nn.Module)
Wrap = Callable[[PreTrainedModel, Precision], Wrapped]


def candidates(settings: Model, device: torch.device, has_masters: bool) -> list[Precision]:
    """Returns the allowed precisions, fastest first. `has_masters` means that the engine keeps fp32 master weights."""
    name, weights, backend = settings.precision, settings.weights, backend_for(device)
    if weights == "half" and (not has_masters or name in ("fp32", "int16")):
        raise InputError(
            "`model.weights: half` needs bf16 or fp16 as `model.precision`, and DeepSpeed or FSDP2 to keep fp32 "
            "masters. Launch with configs/accelerate_config.yaml, or set `model.weights: auto`."
        )
    if name == "fp16" and has_masters and (not backend.prefers_half or weights == "fp32"):
        raise InputError(
            "DeepSpeed runs fp16 only on a GPU and with 16-bit weights. Set `model.precision` to auto or bf16, "
            "or add the `small` config."
        )
    if name == "int16" and not backend.has_int16():
        raise InputError(
            "`model.precision: int16` needs the CPU kernels: Linux on x86-64 with AVX2, a C++ compiler, no GPU, and "
            "RLHF_NO_CPP unset. Set `model.precision: auto`."
        )
    if name != "auto":
        if name in ("bf16", "fp16"):
            return (
                [Precision(name, True)] if has_masters and weights != "fp32" else _mixed([name], backend.prefers_half)
            )
        return [Precision(name)]
    fast = backend.fast_precisions()
    half = [Precision(name, True) for name in (fast if backend.prefers_half else ["bf16"])]
    if weights == "half":
        return half
    mixed = _mixed([name for name in fast if not (has_masters and name == "fp16")], backend.prefers_half)
    tries_half = has_masters and backend.prefers_half and weights == "auto"
    return [*(half if tries_half else []), *mixed, FP32]


def _mixed(names: Sequence[str], half_attention: bool) -> list[Precision]:
    halves = [True, False] if half_attention else [False]
    return [Precision(name, half_attention=half) for half in halves for name in names]


def error_of(
    precision: Precision, model: PreTrainedModel, wrap: Wrap[Wrapped], read: Callable[[Wrapped], Tensor]
) -> float:
    """Returns the mean absolute difference from fp32 of what `read` computes from the wrapped model.

    Each layer is cast, and brought to the embeddings' device, only while it runs. So this costs two forward passes and
    no second copy of the model.
    """
    device = model.get_input_embeddings().weight.device

    def run(choice: Precision) -> Tensor:
        wrapped = wrap(model, choice)
        with (
            torch.no_grad(),
            converted_per_module(wrapped.modules(), lambda weight: weight.to(device, choice.weight_dtype)),
        ):
            result = read(wrapped)
        drop_compute_copies(wrapped)
        return result

    return float((run(precision) - run(FP32)).abs().mean().nan_to_num(torch.inf, torch.inf))


def logprobs_reader(batch: list[Tokens]) -> Callable[[LanguageModel], Tensor]:
    """Later passes replay the first one's routing, as a run does, so that a near tie does not count as an error."""

    def read(model: LanguageModel) -> Tensor:
        prediction = model(batch)
        batch[:] = with_routes_of(batch, prediction)
        return prediction.logprobs(Distribution(model.vocabulary))

    return read


def choose(options: Sequence[Precision], error: Callable[[Precision], float], unit: str) -> Precision:
    """Returns the first option that is accurate enough, or else the last one, with a warning."""
    for option in options:
        if option == FP32:
            return option
        gap = error(option)
        if gap <= TOLERANCE:
            log.info("Precision: %s are within %.3f %s of fp32.", option, gap, unit)
            return option
        if option != options[-1]:
            log.info("Precision: %s are off by %.3f %s, so they are not used.", option, gap, unit)
    log.warning(
        "With %s this model is off by %.3f %s against fp32, where up to %s counts as accurate. Training may suffer: "
        "try `model.precision: auto` or `model.weights: fp32`.",
        *(options[-1], gap, unit, TOLERANCE),
    )
    return options[-1]
