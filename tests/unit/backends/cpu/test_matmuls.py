"""Our matmuls against fp64 in each build that this CPU can run, and the choice between ours, oneDNN's and MKL's."""

import kit
import numpy as np
import pytest
import torch
from kit import load, matrix
from torch.testing import assert_close

from rlhf.backends import backend_for
from rlhf.backends.cpu import matmuls
from rlhf.backends.cpu.matmuls import OwnPrepacked, own_matmul
from rlhf.backends.cpu.native import library

SIZES = [1, 2, 5, 6, 7, 16, 17, 63, 64, 65, 97, 130, 641, 1027, 1300]  # around every tile and block


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_products_of_any_shape_and_layout(each_build, seed, int16):
    random = np.random.default_rng(seed)
    rows, depth, columns = map(int, random.choice(SIZES, 3))
    left, right = matrix(random, rows, depth, seed % 2), matrix(random, depth, columns, seed // 2 % 2)
    result, bias, add = matrix(random, rows, columns), matrix(random, 1, columns)[0], bool(seed // 4 % 2)
    expected = left.double() @ right.double() + bias + add * result
    own_matmul(result, left, right, bias, add=add, int16=int16)
    lengths = left.norm(dim=1)[:, None] * right.norm(dim=0)
    assert ((result - expected).abs() < lengths * (5e-5 if int16 else 1e-6) + 1e-6).all()
    assert result._base.isfinite().sum() == result.numel()
    direct = own_matmul(torch.empty(rows, columns), left, right, bias, int16=int16)
    assert torch.equal(OwnPrepacked(right.t(), int16).apply(left, torch.float32, bias), direct)


@pytest.mark.parametrize("int16", [False, True])
def test_a_rows_product_does_not_depend_on_the_other_rows(each_build, int16):
    random = np.random.default_rng(0)
    left, right = matrix(random, 200, 700) * torch.logspace(-20, 10, 200)[:, None], matrix(random, 700, 90)
    whole = own_matmul(torch.empty(200, 90), left, right, int16=int16)
    assert torch.equal(own_matmul(torch.empty(3, 90), left[100:103], right, int16=int16), whole[100:103])
    expected = left.double() @ right.double()
    assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < 4e-4


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("rows", [200, 1300])
def test_a_product_does_not_depend_on_the_other_columns_or_on_the_threads(each_build, int16, add, rows):
    random = np.random.default_rng(0)
    left, right = matrix(random, rows, 1701), matrix(random, 1701, 130)
    bias, start, usual = matrix(random, 1, 130)[0], matrix(random, rows, 130), torch.get_num_threads()

    def matmul(columns, threads):
        torch.set_num_threads(threads)
        try:
            return own_matmul(start[:, columns].clone(), left, right[:, columns], bias[columns], add=add, int16=int16)
        finally:
            torch.set_num_threads(usual)

    whole = matmul(slice(None), 1)
    assert torch.equal(matmul(slice(None), 5), whole)
    assert torch.equal(matmul(slice(3, 66), 2), whole[:, 3:66])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3, 4, 512, 640, 2000])
def test_the_largest_sums_of_integers_do_not_overflow(each_build, depth, transposed):
    left = matrix(np.random.default_rng(0), 66, depth, transposed).copy_(torch.arange(66)[:, None] % 3 - 1)
    assert_close(own_matmul(torch.empty(66, 66), left, left.t(), int16=True), left @ left.t(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_rounding_does_not_hide_a_number_that_is_not_finite(each_build, broken):
    left, right = torch.ones(8, 30), torch.ones(30, 70)
    left[5, 3] = right[29, 17] = broken
    assert torch.equal(own_matmul(torch.empty(8, 70), left, right, int16=True).isfinite(), (left @ right).isfinite())


def test_what_the_kernel_cannot_take_goes_to_pytorch(
    each_build,
):
    assert not own_matmul(torch.ones(2, 3), torch.ones(2, 0), torch.ones(0, 3)).any()
    scattered = torch.arange(48.0).view(6, 8)[::2, ::2]
    assert torch.equal(own_matmul(torch.empty(3, 3).t(), scattered, scattered.t()), scattered @ scattered.t())
    assert torch.equal(own_matmul(torch.empty(3, 3), scattered, scattered.t()), scattered @ scattered.t())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        own_matmul(torch.empty(2, 3), torch.ones(2, 4), torch.ones(5, 3))


@pytest.mark.parametrize("onednn", [False, True])
def test_mkl_and_onednn_give_the_same_gradient(tiny, monkeypatch, onednn, no_cpp):
    monkeypatch.setattr(matmuls, "_prefers_onednn", lambda left: onednn)
    monkeypatch.setattr("rlhf.backends.base.CHUNK_LOGITS", 1)
    assert max(kit.comparison_for(tiny(), 3, 30)(load(tiny()))) < 1e-4


@pytest.mark.parametrize("vnni", [False, True])
def test_an_intel_cpu_takes_our_products_only_with_vnni(cpu, cpp, monkeypatch, vnni):
    call = library.call
    monkeypatch.setattr(library, "call", lambda kernel, *rest: kernel != "is_zen3_or_later" and call(kernel, *rest))
    monkeypatch.setattr(matmuls, "_cpu", lambda: {"cpu_name": "Intel Xeon", "avx512_f": True, "avx512_vnni": vnni})
    assert ("int16" in backend_for(cpu).fast_precisions()) is vnni
    assert isinstance(backend_for(cpu).prepack(torch.ones(8, 8)), OwnPrepacked) is vnni


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("by_rows", [True, False])
def test_onednn_is_never_given_a_slice_with_gaps(monkeypatch, no_cpp, by_rows, cpu):
    weights, linear = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(matmuls, "_prefers_onednn", lambda _: True)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *given: weights.append(given[1]) or linear(*given)
    )
    left, whole = torch.randn(5, 16), torch.randn(40, 40)
    right = (whole if by_rows else whole.t())[:16, :24]
    torch.testing.assert_close(backend_for(cpu).matmul(left, right), left @ right)
    (weight,) = weights
    assert weight.is_contiguous() or weight.t().is_contiguous()


@pytest.mark.parametrize(("amx", "expected"), [(False, ["int16", "bf16"]), (True, ["bf16", "int16"])])
def test_int16_comes_before_bf16_unless_there_is_a_matrix_unit(cpu, cpp, monkeypatch, amx, expected):
    monkeypatch.setattr(matmuls, "_cpu", lambda: {"avx512_vnni": True, "avx512_bf16": True, "amx_bf16": amx})
    assert backend_for(cpu).fast_precisions() == expected
