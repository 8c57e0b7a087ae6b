"""The Triton kernel with no GPU: in Triton's interpreter, and through its compiler."""

import re
import sys

import kit
import pytest
import torch

from rlhf.backends.cuda.paged_cache import PAGE, addresses_of, attend_by_gathering, attend_by_kernel

pytest.importorskip("triton", reason="Triton is published only for Linux")


def compare_with_the_twin():
    """The interpreter has no bf16."""
    from rlhf.backends.cuda import paged_attention

    torch.manual_seed(0)
    for dtype, heads, size, window, splits in [
        (torch.float32, (6, 2), 20, None, 1),
        (torch.float32, (2, 1), 128, None, 4),
        (torch.float16, (2, 2), 128, 70, 2),
    ]:
        paged_attention.splits = lambda _, splits=splits: splits
        positions, table = torch.tensor([0, 15, 16, 150]), torch.randperm(40).view(4, 10).int()
        table[3, 0] = table[2, 0]
        inputs = torch.randn(4, heads[0] + 2 * heads[1], size).to(dtype).split([*heads, heads[1]], 1)
        pool = torch.randn(2, 40 * PAGE, heads[1], size).to(dtype)
        addresses = torch.tensor(addresses_of(pool_after := pool.clone()))
        for sinks in (None, 2 * torch.randn(heads[0])):
            found = attend_by_kernel(*inputs, addresses, table, positions, 0.2, window, sinks)
            expected = attend_by_gathering(*inputs, pool, table, positions, 0.2, window, sinks)
            torch.testing.assert_close(found, expected, atol=max(4e-6, 8 * torch.finfo(dtype).eps), rtol=0)
        assert torch.equal(pool_after, pool)


def test_the_kernel_equals_its_twin_in_the_interpreter():
    pytest.importorskip("triton", "3.7", "older interpreters do not run with today's NumPy")
    kit.run([sys.executable, __file__], TRITON_INTERPRET=1, PYTHONPATH=":".join(sys.path))  # read as Triton is imported


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("kind", "size"),
    [("bf16", 128), *(pytest.param(*case, marks=pytest.mark.long) for case in [("fp16", 256), ("fp32", 80)])],
)
def test_the_kernel_compiles(capability, kind, size):
    import triton
    from triton.backends.compiler import GPUTarget

    from rlhf.backends.cuda.paged_attention import OPTIONS, attend, constants

    sizes = constants(32, 8, size, 4 if kind == "fp32" else 2, PAGE)
    others = {"addresses": "*i64", "table": "*i32", "positions": "*i64", "log_totals": "*fp32", "scale": "fp32"}
    others |= dict.fromkeys(["query_stride", "key_stride", "value_stride", "width", "window"], "i32")
    signature = {name: "constexpr" if name in sizes else others.get(name, f"*{kind}") for name in attend.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index in (*range(8), 9, 10, 11)}
    source = triton.compiler.ASTSource(attend, signature, sizes, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), OPTIONS)
    assert kernel.asm["cubin"] and kernel.metadata.shared <= 99 << 10  # what an RTX 3090 has
    assert ("mma" in kernel.asm["ptx"]) == (kind != "fp32")
    assert re.search(r"cp\.async\.cg|ld\.global\.v4", kernel.asm["ptx"])  # it reads the cache 16 bytes at a time


if __name__ == "__main__":
    compare_with_the_twin()
