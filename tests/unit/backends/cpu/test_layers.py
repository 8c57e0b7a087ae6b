"""The modules that a CPU puts in, against PyTorch's."""

import pytest
import torch
from kit import compare_with_plain, load, plain
from torch.nn import functional as F
from torch.testing import assert_close

from rlhf.backends.cpu.layers import FastGELU
from rlhf.types import Tokens


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("count", [1, 13, 50_001])
def test_gelu_and_its_slope(each_build, dtype, tolerance, count):
    values = torch.cat([torch.linspace(-12, 12, count), torch.tensor([0, 1e4, -1e4, torch.nan])]).to(dtype)

    def with_slope(gelu, inputs):
        outputs = gelu(inputs.requires_grad_())
        return outputs.double(), torch.autograd.grad(2 * outputs.sum(), inputs)[0].double()

    expected = with_slope(F.gelu, values.double())
    assert_close(with_slope(FastGELU(), values), expected, atol=2e-6, rtol=tolerance, equal_nan=True)


def test_the_padding_row_of_an_embedding_gets_no_gradient(tiny):
    ours, theirs, batch = load(tiny("llama")), plain(tiny("llama")), [Tokens.of([5, 1, 6, 1], [7, 8])]
    assert max(compare_with_plain(ours, theirs, batch)) < 1e-4
    assert ours.model.get_input_embeddings().weight.grad.any(1).nonzero()[:, 0].tolist() == [5, 6, 7]
