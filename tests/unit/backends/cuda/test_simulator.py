"""The simulated device catches what CUDA would, and accepts what CUDA accepts."""

import kit
import pytest
import torch
from simulated_cuda import DeviceFault, counting

from rlhf.backends import backend_for
from rlhf.world import World


class _HostInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(3)


FAULTS = {
    "add": lambda x: x + torch.ones(3),
    "cat": lambda x: torch.cat([x, torch.ones(3)]),
    "arange": lambda x: x * torch.arange(3),
    "numpy": lambda x: x.numpy(),
    "host[gpu]": lambda x: torch.ones(3)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "host+=": lambda x: torch.zeros(()).add_(x.sum()),
    "linear": lambda x: torch.nn.Linear(3, 3)(x),
    "custom backward": lambda x: _HostInBackward.apply(x.requires_grad_()).sum().backward(),
}
SYNCS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "cpu": lambda x: x.cpu(),
    "to": lambda x: torch.ones(3).to(x.device),
    "tensor": lambda x: torch.tensor([1.0], device=x.device),
    "list index": lambda x: x[[0, 1]],
    "float": lambda x: float(x.sum()),
}


@pytest.mark.parametrize("name", FAULTS)
def test_mixed_devices_raise(gpu, name):
    with pytest.raises(DeviceFault):
        FAULTS[name](torch.ones(3, device=gpu))


@pytest.mark.parametrize("name", SYNCS)
def test_each_wait_is_counted(gpu, name):
    ones = torch.ones(3, device=gpu)
    with counting() as tally:
        SYNCS[name](ones)
    assert tally.syncs.total() == 1


def test_there_is_no_false_alarm(gpu):
    ones, layer = torch.ones(3, device=gpu), torch.nn.Linear(3, 3).to(gpu)
    with counting() as tally:
        layer(ones * torch.tensor(2.0))[1:].sum().backward()
        backend_for().upload([1, 2])
        ones[1:] = 0
    assert not tally.syncs and layer.weight.grad.is_cuda and World.join().device == gpu


def test_a_run_equals_one_on_the_cpu(train, request):
    train(output="cpu", rl__iterations=1)
    request.getfixturevalue("gpu")
    with counting() as tally:
        train(output="gpu", rl__iterations=1)
    assert tally.launches and kit.largest_gap("cpu", "gpu") < 2e-3
