"""Our AdamW kernel against PyTorch's in fp64, with whole gradients and with only an embedding's used rows."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from rlhf.backends.cpu.adamw import CpuAdamW
from rlhf.training.optimizers import total_norm

pytestmark = pytest.mark.usefixtures("each_build")


def trained(kind, dtype, sparse_steps, decay, between=lambda optimizer, step: None):
    """The norms, weights and moments after eight steps, each of two micro-batches."""
    random = torch.Generator().manual_seed(0)
    shapes = [(1000, 37), (37,), (), (2, 3, 5), (0, 4)]
    table, *others = weights = [nn.Parameter(torch.randn(shape, generator=random).to(dtype)) for shape in shapes]
    optimizer, norms = kind(weights, lr=0.01, betas=(0.8, 0.95), eps=1e-6, weight_decay=decay), []
    for step in range(8):
        between(optimizer, step)
        for _ in range(2):
            rows = F.embedding(torch.randint(60, (12,), generator=random), table, sparse=step in sparse_steps)
            sum((part**2).sum() for part in (rows, *others[step % 2 :])).backward()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norms.append(total_norm(gradients))
        if kind is CpuAdamW:
            optimizer.grad_scale = 1.0 + step
        else:
            torch._foreach_div_(gradients, 1.0 + step)
        optimizer.step()
        optimizer.zero_grad()
    moments = [optimizer.state[weight][name] for weight in weights[:-1] for name in ("exp_avg", "exp_avg_sq")]
    return [tensor.detach().float() for tensor in (*norms, *weights, *moments)]


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize("sparse_steps", [(), range(8), (0, 1, 4, 5, 7)])
def test_it_equals_pytorchs_adamw(sparse_steps, decay):
    expected = trained(torch.optim.AdamW, torch.float64, (), decay)
    assert_close(trained(CpuAdamW, torch.float32, sparse_steps, decay), expected, rtol=1e-5, atol=2e-6)


def test_a_resting_row_moves_once_it_is_given_moments():
    def restore(optimizer, step):
        if step == 3:
            state = optimizer.state_dict()
            state["state"][0]["exp_avg"][900] = 1e-6
            optimizer.load_state_dict(state)

    expected = trained(torch.optim.AdamW, torch.float64, (), 0, restore)
    assert_close(trained(CpuAdamW, torch.float32, range(8), 0, restore), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("option", ["amsgrad", "maximize"])
def test_it_refuses_what_it_cannot_do(option):
    with pytest.raises(ValueError, match=option):
        CpuAdamW([nn.Parameter(torch.zeros(3))], **{option: True})


def test_an_unused_moment_decays_to_zero_and_other_code_keeps_its_denormals():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = CpuAdamW([weight])
    for step in range(100):
        weight.grad = torch.full((3,), 1e-34 * (step == 0))
        optimizer.step()
    assert not optimizer.state[weight]["exp_avg"].any()
    assert torch.tensor(1e-38) / 100 > 0


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, 1e30])
def test_the_norm_shows_a_gradient_that_is_not_finite(broken):
    gradient = torch.ones(5, 21)
    gradient[3, 20] = broken
    assert not total_norm([gradient]).isfinite() and not total_norm([gradient.to_sparse(1)]).isfinite()
