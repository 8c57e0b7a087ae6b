"""The one suite for every backend, the plain one included: each operation against its definition in fp64."""

import numpy as np
import pytest
import torch
from kit import matrix, plain
from torch.nn import functional as F
from torch.testing import assert_close

from rlhf import backends
from rlhf.backends import backend_for
from rlhf.backends.cpu import attention
from rlhf.models.layers.head import OwnLogits
from rlhf.models.layers.layout import shared_rows
from rlhf.models.prediction import Distribution, Prediction
from rlhf.rollout.divergence import truncated_kl
from rlhf.rollout.draws import truncate_

ACCELERATOR = backends.default_device()


@pytest.fixture(params=["no_backend", "no_cpp", "avx2", "avx512", *{ACCELERATOR.type} - {"cpu"}], autouse=True)
def backend(request):
    if request.param == ACCELERATOR.type:
        with ACCELERATOR:
            yield backend_for(ACCELERATOR)
    else:
        request.getfixturevalue(request.param)
        yield backend_for(torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "int16"), [(3, False), (130, False), (17, True)])
def test_matmuls(backend, dtype, rows, int16):
    random = np.random.default_rng(0)
    left, right, start = matrix(random, rows, 33).to(dtype), matrix(random, 33, 70).to(dtype), matrix(random, rows, 70)
    found = [
        backend.matmul(left, right, int16),
        backend.wide_matmul(left, right, int16),
        backend.set_matmul(start.clone(), left, right, int16),
        backend.add_matmul(start.clone(), left, right, int16) - start,
        backend.affine(left, right.t(), start[0], torch.float32, int16) - start[0],
    ]
    if packed := backend.prepack(right.t(), int16):
        found.append(packed.apply(left, torch.float32, start[0]) - start[0])
    tolerance = 0.1 if dtype == torch.bfloat16 else 5e-3 if int16 and backend.has_int16() else 2e-5
    for result in found:
        assert_close(result.double(), left.double() @ right.double(), atol=tolerance, rtol=0)


def in_window(length, window):
    return torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))


@pytest.mark.parametrize("seed", range(30))
def test_attention_equals_one_sequence_at_a_time(backend, seed, monkeypatch):
    random, window = np.random.default_rng(seed), [None, None, 1, 5, 37][seed % 5]
    monkeypatch.setattr(attention, "TILE", [64, 3, 8][seed % 3])  # which decides between tiles and padding
    size, longest = int(random.choice([4, 8, 20, 64, 80])), random.choice([3, 30, 150])
    rows = shared_rows([random.choice(2, random.integers(1, longest), p=[0.95, 0.05]) for _ in range(6)])
    firsts = [int(random.integers(len(own))) * (seed % 2) for own in rows]
    count = max(own[-1] for own in rows) + 1
    inputs = [matrix(random, count, heads * size).unflatten(1, (heads, size)).requires_grad_() for heads in (4, 2, 2)]

    def alone(own):
        parts = (tensor[own].transpose(0, 1).double() for tensor in inputs)
        mask = in_window(len(own), window)
        return F.scaled_dot_product_attention(*parts, mask, scale=0.4, enable_gqa=True).transpose(0, 1)

    def with_gradients(outputs):
        read = torch.cat([output[first:] for output, first in zip(outputs, firsts, strict=True)]).float()
        return read, *torch.autograd.grad(read.sin().sum(), inputs)

    def ours():
        output = backend.attention(rows, firsts)(*inputs, 0.4, window)
        return with_gradients(output[own] for own in rows)

    assert_close(ours(), with_gradients(map(alone, rows)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_a_new_token_joins_the_cache_and_reads_only_its_own_past(backend, seed):
    random, window = np.random.default_rng(seed), [None, None, 1, 12][seed % 4]
    size, room = int(random.choice([4, 8, 20, 64, 80, 128])), int(random.choice([1, 17, 300]))
    cache, lengths = backend.kv_cache(12, room + 1), [0, room - 1, *map(int, random.integers(room, size=8))]
    pasts = [torch.tensor(random.normal(size=(2, length, 2, size))).float() for length in lengths]
    cache.lengths += lengths
    for slot, past in enumerate(pasts):
        cache.write(0, backend.upload([slot] * lengths[slot]), torch.arange(lengths[slot]), *past)
    for kept in (range(10), [9, 1, 8, 3]):  # the second step reads what the first wrote, after rows have moved
        cache.keep(kept)
        pasts = [pasts[row] for row in kept]
        query, key, value = (matrix(random, len(kept), n * size).unflatten(1, (n, size)) for n in (6, 2, 2))
        (output,) = cache.step(lambda *new: (cache.attend(0, *new, 0.4, window),), query, key, value)
        for slot in range(len(kept)):
            pasts[slot] = torch.cat([pasts[slot], torch.stack([key[slot], value[slot]])[:, None]], 1)
            seen = pasts[slot][:, -(window or 0) :].transpose(1, 2).double()
            alone = F.scaled_dot_product_attention(query[slot, :, None].double(), *seen, scale=0.4, enable_gqa=True)
            assert_close(output[slot], alone[:, 0].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # which takes PyTorch's way
@pytest.mark.parametrize("direction", [1.0, -1.0])
@pytest.mark.parametrize(("size", "pairs"), [(2, 1), (8, 1), (64, 8), (80, 10), (70, 35), (256, 32)])
def test_rotation_is_a_product_of_complex_numbers(backend, size, pairs, direction, dtype):
    random = np.random.default_rng(0)
    parts, copies = ([matrix(random, 90, 3 * size).to(dtype).unflatten(1, (3, size)) for _ in "qkv"] for _ in "ab")
    angles = matrix(random, 90, pairs)[:, None].to(dtype)
    expected = torch.stack(parts)
    first, second = expected[:2, ..., : 2 * pairs].chunk(2, -1)
    turned = torch.complex(first, second) * torch.exp(1j * direction * angles)
    first[:], second[:] = turned.real, turned.imag
    backend.copy_rotated(parts, copies, angles.cos(), angles.sin(), direction)
    assert_close(torch.stack(copies), expected)
    assert all(copy._base.isfinite().sum() == copy.numel() for copy in copies)


def prediction(random, width, spread, offset=0):
    logits = (torch.tensor(random.normal(size=(9, width))).float() * spread + offset).requires_grad_()
    return Prediction(logits, logits, torch.arange(9) % (width - 3) + 1, torch.arange(9), OwnLogits(width))


def slack(backend, offset):
    """Unlike the C++, PyTorch divides by the temperature while the logits are still large, and rounds there."""
    return 0 if backend.has_int16() else 2 * offset / 0.7 * torch.finfo().eps


def exact_logprobs(logits, distribution):
    return distribution.ban_(logits.double() / distribution.temperature, torch.arange(9)).log_softmax(-1)


@pytest.mark.parametrize("width", [5, 263, 50_304])
@pytest.mark.parametrize(("spread", "offset"), [(0, 0), (3, 1000), (40, 0)])
def test_the_softmax_and_its_gradient(backend, width, spread, offset):
    ours, distribution = (
        prediction(np.random.default_rng(0), width, spread, offset),
        Distribution(width - 2, 0.7, (0,), 4),
    )
    loss, logprobs = ours.loss(distribution, lambda picked, _: picked.sum())
    expected = ours.pick(exact_logprobs(ours.features, distribution), slice(None))
    bounds = {"atol": 1e-5 + slack(backend, offset), "rtol": 1.3e-6}
    assert_close(logprobs, expected.float(), **bounds)
    assert_close(torch.autograd.grad(loss, ours.features), torch.autograd.grad(expected.sum(), ours.features), **bounds)


@torch.no_grad()
@pytest.mark.parametrize("width", [5, 263, 50_304])
@pytest.mark.parametrize("top_p", [0.01, 0.7, 0.999])
def test_the_kl_and_the_penalty_under_top_p(backend, width, top_p):
    random, distribution = np.random.default_rng(1), Distribution(width - 2, 0.7, (0,), 4)
    policy, reference = prediction(random, width, 2, 1000), prediction(random, width, 1)
    own, other = (exact_logprobs(side.features, distribution) for side in (policy, reference))
    ratios, cutoffs = (own - other).nan_to_num(0), truncate_(own.exp().float(), 0, top_p)
    kl, drawn = (own.exp() * ratios).sum(-1), own.exp() * (own.exp() >= 0.999 * cutoffs[:, None])
    penalty = policy.pick(ratios, slice(None)) - (drawn * ratios).sum(-1) / drawn.sum(-1) + kl
    found = truncated_kl(policy, reference, distribution, cutoffs.tolist())
    assert_close(found, (penalty.float(), kl.float()), atol=1e-4 + slack(backend, 1000), rtol=0)


def test_ties_at_the_edge_of_the_nucleus_stay():
    probabilities = torch.tensor([[0.125, 0.5, 0.125, 0.0625, 0.125, 0.0625], [0, 0, 1, 0, 0, 0]])
    assert truncate_(probabilities, 0, 0.6).tolist() == [0.125, 1]
    assert probabilities.count_nonzero(1).tolist() == [4, 1]


@pytest.mark.parametrize("factors", [[1, 2, 3, 4], [0, 2, 0, 4], [1, 0, 0, 0], [0, 0, 0, 0]])
def test_only_rows_that_count_for_nothing_are_dropped(backend, factors):
    gradient, factors = torch.arange(1.0, 13).view(4, 3), torch.tensor(factors).float()
    rest, which = backend.live_rows_(gradient.clone(), factors)
    assert torch.equal(
        torch.zeros(4, 3).index_put_((torch.arange(4)[which],), factors[which, None] * rest),
        factors[:, None] * gradient,
    )


def test_repeats_lead_back_to_the_tokens(backend):
    ids = np.array([5, 3, 5, 5, 9, 3, 5])
    rows, which = backend.repeats_in(ids) or (slice(None), slice(None))
    assert backend.upload(ids)[rows][which].tolist() == ids.tolist()


def test_blocks_cover_every_row_once(backend):
    rows = list(range(700))
    assert [
        row for block in backend.cache_blocks(backend.empty((700, 4000), torch.int8)) for row in rows[block]
    ] == rows


@pytest.mark.parametrize("shape", [(), (7,), (300, 37), (2, 3, 5)])
def test_norms(backend, shape):
    gradient = torch.tensor(np.random.default_rng(0).normal(size=shape))
    assert_close(backend.with_same_norm(gradient.float()).norm(), gradient.norm().float())


def test_installed_modules_and_adamw_train_as_pytorch_does(backend, tiny):
    ours, theirs = (plain(tiny()).to(backend.device) for _ in range(2))
    backend.install(ours)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    optimizers = [
        backend.adamw([{"params": list(ours.parameters())}], lr=0.01, eps=1e-3),
        torch.optim.AdamW(theirs.parameters(), lr=0.01, eps=1e-3),
    ]
    backend.allow_sparse_gradients(ours, optimizers[0], True)
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        for ids in torch.arange(16).view(2, 1, 8):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
