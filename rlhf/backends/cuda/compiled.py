"""Runs a pure function through `torch.compile`, once for each model shape and for any number of tokens."""

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

_OPTIONS = {
    # Timing a kernel's variants would stall the device, and would make the rounding differ between runs.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "triton.mix_order_reduction": False,  # its kernels take only large inputs
    "compile_threads": 1,  # a function has too few kernels to pay for a pool of processes
}


class _Variant:
    """Its kernels are tuned for `rows`, or without them for the first input.

    Dynamo's checks take longer than a small model's kernels. Every layer passes the same shapes, so only the first
    goes through Dynamo, and the others call what it called.
    """

    def __init__(self, function: Callable[..., Any], rows: int | None) -> None:
        # Dynamo compiles at most eight variants of one code object, so each variant gets its own.
        own = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
        self.checked, self.rows = torch.compile(own, fullgraph=True, dynamic=False, backend=self._compile), rows
        self._calls: list[tuple[Callable[..., Any], Sequence[object], Sequence[Tensor]]] = []
        self._shortcut: dict[int, Callable[[Sequence[object]], Any]] = {}  # for the last number of rows

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        if shortcut := self._shortcut.get(rows := len(arguments[0])):
            return shortcut(arguments)
        given = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        for each in given:
            if isinstance(each, Tensor) and each.ndim > 1:
                torch._dynamo.mark_dynamic(each, 0, hint_override=self.rows)
        result = self.checked(*given)
        if self._calls:
            self._shortcut = {rows: _shortcut(*self._calls.pop(), given, result)}
        return result

    def _compile(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        kernels: Any = torch._inductor.compile(graph, examples, dict(_OPTIONS))

        def noted(*inputs: object) -> Sequence[Tensor]:
            self._calls.append((kernels, inputs, outputs := kernels(*inputs)))
            return outputs

        return noted


def _shortcut(
    kernels: Callable[..., Any], inputs: Sequence[object], outputs: Sequence[Tensor], given: list[Any], result: Any
) -> Callable[[Sequence[object]], Any]:
    """The kernels take the sizes and the tensors in an order of their own, and return no `None`."""
    sizes = [each for each in inputs if not isinstance(each, Tensor)]
    sources, is_tuple = _places(inputs, [*given, *sizes]), isinstance(result, tuple)
    targets = _places(result if is_tuple else [result], [*outputs, None])

    def call(arguments: Sequence[object]) -> Any:
        known = *arguments, *sizes
        found = *kernels(*(known[place] for place in sources)), None
        return tuple(found[place] for place in targets) if is_tuple else found[targets[0]]

    return call


def _places(items: Sequence[object], among: Sequence[object]) -> list[int]:
    places = {id(each): place for place, each in enumerate(among)}
    return [places[id(item)] for item in items]


_variants: dict[Hashable, _Variant] = {}


@torch.no_grad()
def run_compiled(function: Callable[..., Any], arguments: tuple[Any, ...], usual_rows: int) -> Any:
    """The first dimension of each matrix may vary. The kernels are tuned for `usual_rows`, whatever comes first."""
    if len(arguments[0]) < 2:  # the compiler treats a size of 1 as a case of its own
        return function(*arguments)
    if (key := (function, *map(_signature, arguments))) not in _variants:
        _variants[key] = _Variant(function, usual_rows)
    try:
        return _variants[key](arguments)
    except AssertionError:  # Dynamo found that the tuned kernels exclude this size, as past 2**31 elements
        _variants[key] = _Variant(function, None)
        return _variants[key](arguments)


def _signature(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[argument.ndim > 1 :], argument.stride()
    return argument
