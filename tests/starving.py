"""Plants out-of-memory errors in the middle of a run's work."""

import contextlib
import itertools
import pkgutil
from unittest import mock

import torch

# A function, and which of its calls fails. By then, each kind of work has partial results to throw away.
PLACES = {
    "decoding": ("rlhf.models.forward.packed_model.CachedDecoder.step_and_choose", 10),
    "rewards": ("rlhf.models.scalar.ScalarModel.forward", 1),
    "scoring": ("rlhf.rollout.collector.Collector._forward", 1),
    "backward": ("rlhf.models.layers.fused_layers.Gate.backward", 2),
}


@contextlib.contextmanager
def running_out(*places, again=False):
    """With `again`, every later call fails too."""
    with contextlib.ExitStack() as stack:
        for name, first in map(PLACES.get, places):
            stack.enter_context(mock.patch(name, _failing(pkgutil.resolve_name(name), first, again)))
        yield


def _failing(function, first, again):
    calls = itertools.count(1)

    def call(*arguments, **options):
        if (count := next(calls)) == first or (again and count > first):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return function(*arguments, **options)

    return call
