"""Each C++ kernel against plain PyTorch in fp64, in each build that this CPU can run."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from rlhf.models.fused_attention import FusedAttention, attend_to_cache
from rlhf.models.gelu import FastGELU
from rlhf.models.head import OwnLogits
from rlhf.models.neox import copy_rotated
from rlhf.models.own_products import OwnPrepacked, own_product
from rlhf.models.layout import shared_rows
from rlhf.models.prediction import Distribution, Prediction
from rlhf.rollout.divergence import truncated_kl
from rlhf.rollout.draws import truncate_

pytestmark = pytest.mark.usefixtures("each_build")
SIZES = [1, 2, 5, 6, 7, 16, 17, 63, 64, 65, 97, 130, 641, 1027, 1300]  # around every tile and block


def matrix(random, rows, columns, transposed=False):
    """A view into NaNs, so that reading or writing outside it shows."""
    if transposed:
        return matrix(random, columns, rows).t()
    view = torch.full((rows + 2, columns + 3), torch.nan)[1:-1, 1:-2]
    return view.copy_(torch.tensor(random.normal(size=(rows, columns))))


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_products_of_any_shape_and_layout(seed, int16):
    random = np.random.default_rng(seed)
    rows, depth, columns = map(int, random.choice(SIZES, 3))
    left, right = matrix(random, rows, depth, seed % 2), matrix(random, depth, columns, seed // 2 % 2)
    result, bias, add = matrix(random, rows, columns), matrix(random, 1, columns)[0], bool(seed // 4 % 2)
    expected = left.double() @ right.double() + bias + add * result
    own_product(result, left, right, bias, add=add, int16=int16)
    lengths = left.norm(dim=1)[:, None] * right.norm(dim=0)
    assert ((result - expected).abs() < lengths * (5e-5 if int16 else 1e-6) + 1e-6).all()
    assert result._base.isfinite().sum() == result.numel()
    direct = own_product(torch.empty(rows, columns), left, right, bias, int16=int16)
    assert torch.equal(OwnPrepacked(right.t(), int16).apply(left, torch.float32, bias), direct)


@pytest.mark.parametrize("int16", [False, True])
def test_a_rows_product_does_not_depend_on_the_other_rows(int16):
    random = np.random.default_rng(0)
    left, right = matrix(random, 200, 700) * torch.logspace(-20, 10, 200)[:, None], matrix(random, 700, 90)
    whole = own_product(torch.empty(200, 90), left, right, int16=int16)
    assert torch.equal(own_product(torch.empty(3, 90), left[100:103], right, int16=int16), whole[100:103])
    expected = left.double() @ right.double()
    assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < 4e-4


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("rows", [200, 1300])
def test_a_product_does_not_depend_on_the_other_columns_or_on_the_threads(int16, add, rows):
    random = np.random.default_rng(0)
    left, right = matrix(random, rows, 1701), matrix(random, 1701, 130)
    bias, start, usual = matrix(random, 1, 130)[0], matrix(random, rows, 130), torch.get_num_threads()

    def product(columns, threads):
        torch.set_num_threads(threads)
        try:
            return own_product(start[:, columns].clone(), left, right[:, columns], bias[columns], add=add, int16=int16)
        finally:
            torch.set_num_threads(usual)

    whole = product(slice(None), 1)
    assert torch.equal(product(slice(None), 5), whole)
    assert torch.equal(product(slice(3, 66), 2), whole[:, 3:66])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3, 4, 512, 640, 2000])
def test_the_largest_sums_of_integers_do_not_overflow(depth, transposed):
    left = matrix(np.random.default_rng(0), 66, depth, transposed).copy_(torch.arange(66)[:, None] % 3 - 1)
    assert_close(own_product(torch.empty(66, 66), left, left.t(), int16=True), left @ left.t(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_rounding_does_not_hide_a_number_that_is_not_finite(broken):
    left, right = torch.ones(8, 30), torch.ones(30, 70)
    left[5, 3] = right[29, 17] = broken
    assert torch.equal(own_product(torch.empty(8, 70), left, right, int16=True).isfinite(), (left @ right).isfinite())


def test_what_the_kernel_cannot_take_goes_to_pytorch():
    assert not own_product(torch.ones(2, 3), torch.ones(2, 0), torch.ones(0, 3)).any()
    scattered = torch.arange(48.0).view(6, 8)[::2, ::2]
    assert torch.equal(own_product(torch.empty(3, 3).t(), scattered, scattered.t()), scattered @ scattered.t())
    assert torch.equal(own_product(torch.empty(3, 3), scattered, scattered.t()), scattered @ scattered.t())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        own_product(torch.empty(2, 3), torch.ones(2, 4), torch.ones(5, 3))


@pytest.mark.parametrize("seed", range(30))
def test_attention_equals_one_sequence_at_a_time(seed):
    random = np.random.default_rng(seed)
    size, longest = int(random.choice([4, 8, 20, 64, 80])), random.choice([3, 30, 150])
    rows = shared_rows([random.choice(2, random.integers(1, longest), p=[0.95, 0.05]) for _ in range(6)])
    firsts = [int(random.integers(len(own))) * (seed % 2) for own in rows]
    count = max(own[-1] for own in rows) + 1
    inputs = [matrix(random, count, heads * size).unflatten(1, (heads, size)).requires_grad_() for heads in (4, 2, 2)]

    def alone(own):
        parts = (tensor[own].transpose(0, 1).double() for tensor in inputs)
        return F.scaled_dot_product_attention(*parts, is_causal=True, scale=0.4, enable_gqa=True).transpose(0, 1)

    def with_gradients(outputs):
        read = torch.cat([output[first:] for output, first in zip(outputs, firsts, strict=True)]).float()
        return read, *torch.autograd.grad(read.sin().sum(), inputs)

    def fused():
        output = FusedAttention(rows, firsts)(*inputs, 0.4)
        return with_gradients(output[own] for own in rows)

    assert_close(fused(), with_gradients(map(alone, rows)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_a_new_token_joins_the_cache_and_reads_only_its_own_past(seed):
    random = np.random.default_rng(seed)
    size, room = int(random.choice([4, 8, 20, 64, 80, 128])), int(random.choice([1, 17, 300]))
    positions = torch.tensor([0, room - 1, *random.integers(room, size=3)])
    query, key, value = (matrix(random, 5, heads * size).unflatten(1, (heads, size)) for heads in (6, 2, 2))
    cache = torch.full((2, 7, 2, room, size), torch.nan)
    for slot, position in enumerate(positions):
        cache[:, slot, :, :position] = torch.tensor(random.normal(size=(2, 2, position, size)))
    expected = cache.clone()
    output = attend_to_cache(query, key, value, cache, positions, 0.4)
    for slot, position in enumerate(positions):
        expected[:, slot, :, position] = torch.stack([key[slot], value[slot]])
        past = expected[:, slot, :, : position + 1].double()
        alone = F.scaled_dot_product_attention(query[slot, :, None].double(), *past, scale=0.4, enable_gqa=True)
        assert_close(output[slot], alone[:, 0].float())
    assert_close(cache, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # which takes PyTorch's way
@pytest.mark.parametrize("direction", [1.0, -1.0])
@pytest.mark.parametrize(("size", "pairs"), [(2, 1), (8, 1), (64, 8), (80, 10), (70, 35), (256, 32)])
def test_rotation_is_a_product_of_complex_numbers(size, pairs, direction, dtype):
    random = np.random.default_rng(0)
    parts, copies = ([matrix(random, 90, 3 * size).to(dtype).unflatten(1, (3, size)) for _ in "qkv"] for _ in "ab")
    angles = matrix(random, 90, pairs)[:, None].to(dtype)
    expected = torch.stack(parts)
    first, second = expected[:2, ..., : 2 * pairs].chunk(2, -1)
    turned = torch.complex(first, second) * torch.exp(1j * direction * angles)
    first[:], second[:] = turned.real, turned.imag
    copy_rotated(parts, copies, angles.cos(), angles.sin(), direction)
    assert_close(torch.stack(copies), expected)
    assert all(copy._base.isfinite().sum() == copy.numel() for copy in copies)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("count", [1, 13, 50_001])
def test_gelu_and_its_slope(dtype, tolerance, count):
    values = torch.cat([torch.linspace(-12, 12, count), torch.tensor([0, 1e4, -1e4, torch.nan])]).to(dtype)

    def with_slope(gelu, inputs):
        outputs = gelu(inputs.requires_grad_())
        return outputs.double(), torch.autograd.grad(2 * outputs.sum(), inputs)[0].double()

    expected = with_slope(F.gelu, values.double())
    assert_close(with_slope(FastGELU(), values), expected, atol=2e-6, rtol=tolerance, equal_nan=True)


def prediction(random, width, spread, offset=0):
    logits = (torch.tensor(random.normal(size=(9, width))).float() * spread + offset).requires_grad_()
    return Prediction(logits, logits, torch.arange(9) % (width - 3) + 1, torch.arange(9), OwnLogits(width))


def exact_logprobs(logits, distribution):
    return distribution.ban_(logits.double() / distribution.temperature, torch.arange(9)).log_softmax(-1)


@pytest.mark.parametrize("width", [5, 263, 50_304])
@pytest.mark.parametrize(("spread", "offset"), [(0, 0), (3, 1000), (40, 0)])
def test_the_softmax_and_its_gradient(width, spread, offset):
    ours, distribution = (
        prediction(np.random.default_rng(0), width, spread, offset),
        Distribution(width - 2, 0.7, (0,), 4),
    )
    loss, logprobs = ours.loss(distribution, lambda picked, _: picked.sum())
    expected = ours.pick(exact_logprobs(ours.features, distribution), slice(None))
    assert_close(logprobs, expected.float())
    assert_close(torch.autograd.grad(loss, ours.features), torch.autograd.grad(expected.sum(), ours.features))


@torch.no_grad()
@pytest.mark.parametrize("width", [5, 263, 50_304])
@pytest.mark.parametrize("top_p", [0.01, 0.7, 0.999])
def test_the_kl_and_the_penalty_under_top_p(width, top_p):
    random, distribution = np.random.default_rng(1), Distribution(width - 2, 0.7, (0,), 4)
    policy, reference = prediction(random, width, 2, 1000), prediction(random, width, 1)
    own, other = (exact_logprobs(side.features, distribution) for side in (policy, reference))
    ratios, cutoffs = (own - other).nan_to_num(0), truncate_(own.exp().float(), 0, top_p)
    kl, drawn = (own.exp() * ratios).sum(-1), own.exp() * (own.exp() >= 0.999 * cutoffs[:, None])
    penalty = policy.pick(ratios, slice(None)) - (drawn * ratios).sum(-1) / drawn.sum(-1) + kl
    found = truncated_kl(policy, reference, distribution, cutoffs.tolist())
    assert_close(found, (penalty.float(), kl.float()), atol=1e-4, rtol=0)


def test_ties_at_the_edge_of_the_nucleus_stay():
    probabilities = torch.tensor([[0.125, 0.5, 0.125, 0.0625, 0.125, 0.0625], [0, 0, 1, 0, 0, 0]])
    assert truncate_(probabilities, 0, 0.6).tolist() == [0.125, 1]
    assert probabilities.count_nonzero(1).tolist() == [4, 1]
