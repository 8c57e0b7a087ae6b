"""Runs a pure function through `torch.compile`, once for each model shape and for any number of tokens."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_OPTIONS = {
    # Timing a kernel's variants would stall the device, and would make the rounding differ between runs.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "compile_threads": 1,  # a function has too few kernels to pay for a pool of processes
}
_variants: dict[Hashable, Callable[..., Any]] = {}


def run_compiled(function: Callable[..., Any], arguments: tuple[Any, ...], usual_rows: int) -> Any:
    """The first dimension of each matrix may vary. The kernels are tuned for `usual_rows`, whatever comes first."""
    arguments = tuple(each.detach() if isinstance(each, Tensor) else each for each in arguments)
    matrices = [each for each in arguments if isinstance(each, Tensor) and each.ndim > 1]
    with torch.no_grad():
        if len(matrices[0]) < 2:  # the compiler treats a size of 1 as a case of its own
            return function(*arguments)
        for matrix in matrices:
            torch._dynamo.mark_dynamic(matrix, 0, hint_override=usual_rows)
        if (key := (function, *map(_signature, arguments))) not in _variants:
            _variants[key] = torch.compile(_copy(function), fullgraph=True, dynamic=False, options=dict(_OPTIONS))
        return _variants[key](*arguments)


def _signature(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[argument.ndim > 1 :], argument.stride()
    return argument


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo compiles at most eight variants of one code object, so each variant gets its own."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
